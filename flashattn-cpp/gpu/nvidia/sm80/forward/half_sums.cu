// The forward kernels of `precision` fp16.
#include "gpu/nvidia/sm80/forward/kernel.cuh"

namespace flashattn::gpu::nvidia::sm80 {

template <int kShape>
void launch_half_sums(const Queue& queue, const ForwardParams& params, int shape) {
  if constexpr (kShape < kForwardShapeCount) {
    if constexpr (has_half_sums(kForwardShapes[kShape])) {
      if (shape == kShape) return launch_forward<HalfSumsConfig<kShape>>(queue, params);
    }
    launch_half_sums<kShape + 1>(queue, params, shape);
  }
}

template void launch_half_sums<0>(const Queue&, const ForwardParams&, int);

}  // namespace flashattn::gpu::nvidia::sm80
