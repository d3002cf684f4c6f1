// Returned probabilities, with their products in fp32.
#include "gpu/amd/mfma/kernels.h"
#include "gpu/kernels/general/probs.cuh"

namespace flashattn::gpu::amd {
namespace {

void run(const AttentionTask& task, void* /*workspace*/) {
  probs::write(task.queue, task.call, probs::Scalars{});
}

}  // namespace

AttentionKernel probabilities() { return probs::kernel(FLASHATTN_INSTRUCTIONS_VECTOR, run); }

}  // namespace flashattn::gpu::amd
