// Measures the trunk of a tree of drafts with a whole warp.
#pragma once

#include "common/tree.h"
#include "gpu/device/warp.cuh"

namespace flashattn::gpu {

struct TrunkByWarp {
  FA_DEVICE int operator()(const Tree& tree, int drafts) const {
    const int beyond = drafts - tree.measure_trunk(drafts, lane_index(), kLanes);
    return drafts - static_cast<int>(max_of_lanes(static_cast<uint32_t>(beyond)));
  }
};

}  // namespace flashattn::gpu
