// The kernels that take any valid call: every type, head size, stride and alignment.
#pragma once

#include "gpu/dispatch/kernel.h"

namespace flashattn::gpu::general {

// Of the forward kernel and of that for probabilities, which both compute scores by Scoring.
inline constexpr Features kForwardFeatures =
    kBasicFeatures + kScoreFeatures + kCacheFeatures +
    Features{Feature::kFp32,  Feature::kEightBitQuery, Feature::kRotaryQuery, Feature::kDropout,
             Feature::kProbs, Feature::kTree,          Feature::kRanges};
inline constexpr Features kBackwardFeatures =
    kBasicFeatures + kScoreFeatures +
    Features{Feature::kFp32, Feature::kDropout, Feature::kDeterministic, Feature::kRanges,
             Feature::kBiasGradient};

AttentionKernel forward();
AttentionKernel listed();  // for a call with indices
BackwardKernel backward();
MatmulKernel softmax_matmul();

}  // namespace flashattn::gpu::general
