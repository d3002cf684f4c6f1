// Thread blocks that divide a sum, and read each other's shared memory. `parts` is the size of
// their cluster, a power of two.
#pragma once

#include <cooperative_groups.h>

#include "common/divisor.h"
#include "common/views.h"
#include "gpu/nvidia/vendor/wave.cuh"

namespace flashattn::gpu::nvidia {

FA_DEVICE int own_part(int parts) { return static_cast<int>(blockIdx.x) & (parts - 1); }

// What a part takes of a range, in whole steps.
FA_DEVICE Range part_of(Range all, int step, int part, const Divisor& parts) {
  const int each = ceil_div(ceil_div(all.size(), step), parts) * step;
  const int begin = all.begin + lesser(part * each, all.size());
  return {begin, lesser(begin + each, all.end)};
}

// A barrier of all their threads.
FA_DEVICE void sync_parts([[maybe_unused]] int parts) {
#if __CUDA_ARCH__ >= 900
  if (kHasClusters && parts > 1) return cooperative_groups::this_cluster().sync();
#endif
  __syncthreads();
}

// A block's shared memory ends with it, so each calls this after its last read of another's.
FA_DEVICE void leave_parts(int parts) {
  if (parts > 1) sync_parts(parts);
}

// The same place in another part's shared memory.
template <class Element>
FA_DEVICE const Element* in_part(const Element* own, [[maybe_unused]] int part,
                                 [[maybe_unused]] int parts) {
#if __CUDA_ARCH__ >= 900
  if (kHasClusters && parts > 1)
    return cooperative_groups::this_cluster().map_shared_rank(own, part);
#endif
  return own;
}

}  // namespace flashattn::gpu::nvidia
