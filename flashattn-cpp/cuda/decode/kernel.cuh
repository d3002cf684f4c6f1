// The decoding kernel. Each file that includes this instantiates launch_decode.
#pragma once

#include "cuda/decode/worker.cuh"
#include "cuda/launch.cuh"
#include "gpu/decode/segments.cuh"

namespace flashattn::cuda {

// Calls without options have a kernel of their own, since a short one's time is its count of
// instructions.
template <class Config, bool kOptions>
__global__ void __launch_bounds__(kDecodeWarps* kLanes, Config::kBlocksPerMultiprocessor)
    decode_kernel(const __grid_constant__ DecodeParams params) {
  extern __shared__ __align__(128) uint8_t memory[];
  const Attention& a = params.a;
  const Split& split = params.split;
  const Partials& partials = params.partials;
  auto& shared = reinterpret_cast<WorkerShared<Config>*>(memory)[warp_index()];
  // Neighbouring warps take the heads of the same tokens, which lie side by side in most caches.
  const int index = static_cast<int>(blockIdx.x) * params.block_warps + warp_index();
  const int slot = index / split.columns;
  const int column = index % split.columns;
  prefetch_plain_parameters(params);
  await_predecessor();
  if (slot >= split.slots) return;

  if (partials.shares != nullptr && lane_index() == 0) partials.shares[index].parts.count = 0;
  Segments<kOptions ? Keys::kChunksAndBlocks : Keys::kBand> segments(a, split, slot, column);
  for (Segment s; segments.next(s);) {
    const TileRows rows = split.rows(s.batch, s.sequence, s.tile, column);
    const int part = slot - s.parts.first_slot;
    if (part > 0 && lane_index() == 0) partials.shares[index] = {rows, s.parts};
    const int64_t partial = s.parts.count > 1 ? partial_row(params, s.parts, part, column) : -1;

    // With blocks, the split's groups may be smaller than the call's.
    const int key_head = kOptions ? rows.first_head / a.group() : split.key_head(column);
    Worker<Config, kOptions> worker(params, shared, s.batch, key_head);
    bool good;
    if constexpr (kOptions) {
      good = worker.attend(s.sequence, rows,
                           KeptWalk<Config>(a, split, s, rows, segments.tile_steps()));
    } else {
      good = worker.attend(s.sequence, rows,
                           StraightWalk<Config>(split.keys(s.sequence, s.tile, s.steps)));
    }
    if (!good) a.faults->raise(Fault::kPageTable, s.batch);
    // A bad page that only another tile of the sequence reads empties this one too.
    if (s.sequence.q_len > split.tile_tokens && !(kOptions && a.kept)) {
      good &= __all_sync(kAllLanes, check_pages(a, s.batch, s.sequence, lane_index(), kLanes));
    }
    worker.finish(rows.count, [&](int row, int channel, float4 x, float log2_sum) {
      if (!good) log2_sum = kSpoiled;
      if (partial < 0) return store_result(a, rows, row, channel, x, log2_sum);
      *reinterpret_cast<float4*>(partials.outputs + (partial + row) * a.value_size + channel) = x;
      if (channel == 0) partials.log2_sums[partial + row] = log2_sum;
    });
    if (kOptions && params.keeps_maxima()) {
      worker.for_each_row(rows.count, [&](int row, float largest, float sum) {
        if (partial < 0) return store_statistics(a, rows, row, largest, sum, good);
        params.partial_maxima[partial + row] = largest;
        if (good) partials.log2_sums[partial + row] = __log2f(sum);
      });
    }
  }
}

template <class Config>
void launch_decode(const Queue& queue, const DecodeParams& params) {
  constexpr int kWorkerBytes = Config::kShape.worker_bytes();
  static_assert(kWorkerBytes == sizeof(WorkerShared<Config>));
  static_assert(kWorkerBytes <= kLeastSharedKib * 1024);
  const int warps = params.block_warps;
  const Grid grid{ceil_div(params.split.slots * params.split.columns, warps), warps * kLanes,
                  warps * kWorkerBytes};
  if (params.has_options()) {
    launch<decode_kernel<Config, true>>(queue, grid, params);
  } else {
    launch<decode_kernel<Config, false>>(queue, grid, params);
  }
}

}  // namespace flashattn::cuda
