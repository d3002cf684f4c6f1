// The kernels that take any valid call: every type, head size, stride and alignment.
#pragma once

#include "gpu/dispatch/kernel.h"

namespace flashattn::gpu::general {

inline constexpr Features kForwardFeatures =
    kBasicFeatures + kScoreFeatures + kCacheFeatures + kLatentFeatures +
    Features{Feature::kFp32, Feature::kEightBitQuery, Feature::kDropout, Feature::kProbs};

AttentionKernel forward();
BackwardKernel backward();
MatmulKernel softmax_matmul();

}  // namespace flashattn::gpu::general
