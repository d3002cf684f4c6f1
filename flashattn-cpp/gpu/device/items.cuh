// Distributes work whose size only the device knows over a grid of fixed size.
#pragma once

#include "gpu/device/warp.cuh"

namespace flashattn::gpu {

// Sequence b has count(b) items. They are numbered across the batch and given to the blocks
// round-robin. All threads of a block call use(b, item) for each of its items.
template <class Count, class Use>
FA_DEVICE void for_each_item(int batch, const Count& count, const Use& use) {
  const int64_t blocks = gridDim.x;
  int64_t before = 0;
  for (int first = 0; first < batch; first += kLanes) {
    const int64_t items = first + lane_index() < batch ? count(first + lane_index()) : 0;
    if (!any_lane(items > 0)) continue;
    const int64_t through = before + prefix_sum(items);
    const int64_t start = (blockIdx.x + blocks - (through - items) % blocks) % blocks;
    before = shuffle(through, kLanes - 1);
    for (LaneMask met = ballot(start < items); met != 0; met &= met - 1) {
      const int lane = lowest_one(met);
      const int64_t end = shuffle(items, lane);
      for (int64_t item = shuffle(start, lane); item < end; item += blocks) {
        use(first + lane, item);
      }
    }
  }
}

}  // namespace flashattn::gpu
