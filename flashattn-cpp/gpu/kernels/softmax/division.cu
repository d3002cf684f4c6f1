#include "gpu/kernels/softmax/division.h"
#include "gpu/kernels/softmax/numbers.cuh"
#include "gpu/kernels/softmax/team.cuh"

namespace flashattn::gpu::online {
namespace {

constexpr int kLeastThreads = 128;
constexpr int kLeastTeam = 4;
// The rest are in chunks of 16 bytes.
constexpr int kMostPerThread = 16;
constexpr int kLeastPerThread = 8;
// Several blocks with such slices fit a multiprocessor, so that one loads while another stores.
constexpr int kGoodSlice = 4096;
// The least slice that is worth a barrier across a cluster, or across the grid.
constexpr int kLeastClusterSlice = 512;
constexpr int kLeastSliceForGrid = 4096;

struct Spread {
  Scope scope;
  int parts;
};

Spread spread_rows(const Queue& queue, int64_t rows, int64_t chunks) {
  const int processors = queue.multiprocessors;
  const int room = stash_limit(queue) / kChunkBytes;
  const int64_t to_fill_chip = lesser(processors / rows, chunks / kLeastClusterSlice);
  const int parts =
      power_of_two(greater(ceil_div<int64_t>(chunks, kGoodSlice), to_fill_chip), kLargestCluster);
  const int64_t slice = ceil_div<int64_t>(chunks, parts);
  const bool leaves_idle = rows <= processors / (2 * parts) && slice > kLeastSliceForGrid;
  if (!kHasCooperativeLaunch || (slice <= room && !leaves_idle)) {
    return {parts > 1 ? Scope::kCluster : Scope::kBlock, parts};
  }
  const int64_t at_once = clamped<int64_t>(processors / ceil_div<int64_t>(chunks, room), 1, rows);
  return {Scope::kGrid, static_cast<int>(processors / at_once)};
}

}  // namespace

Division divide_rows(const Queue& queue, const RowSoftmax& call) {
  const int64_t rows = call.rows.count;
  const int64_t chunk = chunk_size(call.type);
  const int64_t chunks =
      ceil_div(greater<int64_t>(greater(call.columns, call.old_columns), 1), chunk);
  const auto [scope, parts] = spread_rows(queue, rows, chunks);
  const int64_t slice = ceil_div<int64_t>(chunks, parts);

  // A small call gives each thread less, to keep the GPU busy.
  const int64_t per_thread = clamped<int64_t>(
      rows * chunks / (queue.multiprocessors * kLargestTeam), kLeastPerThread, kMostPerThread);
  const int team = greater(power_of_two(ceil_div(slice, per_thread), kLargestTeam),
                           scope == Scope::kBlock ? kLeastTeam : kLeastThreads);
  const int teams = ceil_div(kLeastThreads, team);
  const int64_t groups = scope == Scope::kGrid
                             ? lesser<int64_t>(queue.multiprocessors / parts, rows)
                             : ceil_div<int64_t>(rows, teams);
  const auto slice_of = [&, parts = parts](int64_t columns) {
    return ceil_div(columns, parts * chunk) * chunk;
  };
  return {scope,
          parts,
          team,
          teams,
          groups,
          slice_of(call.columns),
          slice_of(call.old_columns),
          static_cast<int>(lesser<int64_t>(slice, stash_limit(queue) / kChunkBytes) * chunk)};
}

}  // namespace flashattn::gpu::online
