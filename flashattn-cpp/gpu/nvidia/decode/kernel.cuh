// The decoding kernel. Each file that includes this instantiates launch_decode.
#pragma once

#include "gpu/nvidia/decode/scheduler.cuh"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia {

// Calls without options have their own instantiation: instruction count decides a short call's
// time.
template <class Config, bool kOptions>
__global__ void __maxnreg__(Config::kShape.registers(kOptions))
    decode_kernel(const __grid_constant__ DecodeParams params) {
  const Attention& a = params.a;
  const Split& split = params.split;
  MergeNote* const notes = params.partials.notes;
  auto& shared = dynamic_shared<WorkerShared<Config>>()[warp_index()];
  // Neighbouring warps take the heads of the same tokens, which lie side by side in most caches.
  const int index = static_cast<int>(blockIdx.x) * params.block_warps + warp_index();
  const int slot = index / split.columns;
  const int column = index % split.columns;
  prefetch_plain_parameters(params);
  if (slot >= split.slots) return await_predecessor();

  Scheduler<Config, kOptions> scheduler(params, shared, index, slot, column);
  for (Segment s; scheduler.next(s);) {
    const TileRows rows = split.rows(s.batch, s.sequence, s.tile, column);
    // With block sparsity, split.group may be smaller than the GQA group.
    const int key_head = kOptions ? rows.first_head / a.group() : split.key_head(column);
    Worker<Config, kOptions> worker(params, shared, s, rows, key_head, scheduler.tile_steps());
    if (!scheduler.confirm(worker, s)) continue;
    worker.start(s.sequence);

    const int part = slot - s.parts.first_slot;
    if (part > 0) notes[index] = {rows, s.parts};
    const int partial = s.parts.count > 1 ? partial_row(params, s.parts, part, column) : -1;
    // A bad page that only another tile of the sequence reads empties this one too.
    const bool others_good = s.sequence.q_len <= split.tile_tokens || (kOptions && a.kept) ||
                             all_lanes(check_pages(a, s.batch, s.sequence, lane_index(), kLanes));
    const bool good = worker.attend();
    if (!good) a.faults->raise(Fault::kPageTable, s.batch);
    worker.finish(partial, good && others_good);
  }
}

template <class Config>
void launch_decode(const Queue& queue, const DecodeParams& params) {
  constexpr int kWorkerBytes = Config::kShape.worker_bytes();
  static_assert(kWorkerBytes == sizeof(WorkerShared<Config>) && kWorkerBytes % 128 == 0);
  static_assert(kWorkerBytes <= kLeastSharedKib * 1024);
  const int warps = params.block_warps;
  const Grid grid{ceil_div(params.split.slots * params.split.columns, warps), warps * kLanes,
                  warps * kWorkerBytes};
  const Attention& a = params.a;
  // The plain kernel has only scale, windows and sinks.
  if (a.is_featured() || a.chunk != 0 || a.row_max.data != nullptr) {
    launch<decode_kernel<Config, true>>(queue, grid, params);
  } else {
    launch<decode_kernel<Config, false>>(queue, grid, params);
  }
}

}  // namespace flashattn::gpu::nvidia
