// The last step of the general backward kernel, in a call with d_bias.
#pragma once

#include "gpu/kernels/backward/work.h"

namespace flashattn::gpu::general {

// `work` has its row terms.
void sum_bias_gradient(const Queue& queue, const BackwardWork& work);

}  // namespace flashattn::gpu::general
