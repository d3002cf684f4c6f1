// Shares out work whose amount only the device knows among a grid of fixed size.
#pragma once

#include "cuda/warp.cuh"

namespace flashattn::cuda {

// Sequence b has count(b) items. Those of all sequences are numbered through and dealt out to the
// grid's blocks, and all threads of a block call use(b, item) for each of its own.
template <class Count, class Use>
FA_DEVICE void for_each_item(int batch, const Count& count, const Use& use) {
  const int64_t blocks = gridDim.x;
  int64_t before = 0;
  for (int first = 0; first < batch; first += kLanes) {
    const int64_t items = first + lane_index() < batch ? count(first + lane_index()) : 0;
    if (!__any_sync(kAllLanes, items > 0)) continue;
    const int64_t through = before + running_sum(items);
    const int64_t start = (blockIdx.x + blocks - (through - items) % blocks) % blocks;
    before = __shfl_sync(kAllLanes, through, kLanes - 1);
    for (unsigned met = __ballot_sync(kAllLanes, start < items); met != 0; met &= met - 1) {
      const int lane = __ffs(static_cast<int>(met)) - 1;
      const int64_t end = __shfl_sync(kAllLanes, items, lane);
      for (int64_t item = __shfl_sync(kAllLanes, start, lane); item < end; item += blocks) {
        use(first + lane, item);
      }
    }
  }
}

}  // namespace flashattn::cuda
