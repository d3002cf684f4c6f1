// Returned probabilities, with their products in fp32.
#include "gpu/kernels/general/probs.cuh"

namespace flashattn::gpu {

void write_probs(const Queue& queue, const Attention& a) {
  probs::write(queue, a, probs::Scalars{});
}

}  // namespace flashattn::gpu
