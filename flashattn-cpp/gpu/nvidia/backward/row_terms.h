// The last steps before a backward kernel on tensor cores.
#pragma once

#include "gpu/kernels/backward/work.h"
#include "gpu/nvidia/runtime.h"

namespace flashattn::gpu::nvidia {

// Replaces each coarse lse with a SplitLse, and marks its unit with kCoarseUnit.
void refine_rows(const Queue& queue, const BackwardWork& work);

// Fills in work.magnitudes.
void measure_magnitudes(const Queue& queue, const BackwardWork& work);

// Writes d_bias, from the complete row terms.
void sum_bias_gradient(const Queue& queue, const BackwardWork& work);

// For BackwardPlan::start.
inline void complete_row_terms(const Queue& queue, const BackwardWork& work) {
  refine_rows(queue, work);
  if (work.magnitudes != nullptr) measure_magnitudes(queue, work);
  if (work.call.d_bias) sum_bias_gradient(queue, work);
}

}  // namespace flashattn::gpu::nvidia
