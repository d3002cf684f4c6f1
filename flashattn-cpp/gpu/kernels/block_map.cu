#include "gpu/device/launch.cuh"
#include "gpu/kernels/block_map.h"
#include "gpu/kernels/table_tiles.cuh"

namespace flashattn::gpu {
namespace {

constexpr int kWarps = 4;  // each fills in one MapRow

// Which MapRow a warp fills in.
struct RowId {
  int tile;  // in the batch
  int query_head;
  int batch;
  int index;  // in its sequence

  FA_DEVICE bool find(const Attention& a, const Pieces& tiles, const BlockMap& map) {
    const int row = static_cast<int>(blockIdx.x) * kWarps + warp_index();
    tile = row / map.heads;
    query_head = row % map.heads * map.heads_alike;
    if (tile >= tiles.first(a.batch)) return false;
    batch = tiles.sequence_of(tile, a.batch);
    index = tile - tiles.first(batch);
    return true;
  }
};

FA_DEVICE void write_header(MapRow row, int words) {
  sync_warp();
  uint32_t first = UINT32_MAX;
  uint32_t end = 0;
  uint32_t count = 0;
  for (int i = lane_index(); i < words; i += kLanes) {
    const uint32_t bits = load_past_l1(row.bits() + i);
    if (bits == 0) continue;
    first = lesser<uint32_t>(first, 32 * i + lowest_one(bits));
    end = 32 * i + highest_one(bits) + 1;
    count += count_ones(bits);
  }
  first = min_of_lanes(first);
  end = max_of_lanes(end);
  count = sum_of_lanes(count);
  if (lane_index() != 0) return;
  row.words[0] = lesser(first, end);
  row.words[1] = end;
  row.words[2] = count;
}

// The warp sets the bits of the kept blocks, as far as they lie in `keys`. Returns whether the
// entries that this lane read are in order.
FA_DEVICE bool mark(MapRow row, KeptRow kept, int block_keys, Range keys, Divisor tile_keys) {
  bool in_order = true;
  for (int i = lane_index(); i < kept.size; i += kLanes) {
    if (kept.is_list) in_order &= kept.is_in_order(i);
    if (!kept.is_list && !kept.keeps(i)) continue;
    const int64_t first =
        int64_t{kept.is_list ? kept.entry(i) : static_cast<uint32_t>(i)} * block_keys;
    const Range seen{static_cast<int>(clamped<int64_t>(first, keys.begin, INT32_MAX)),
                     static_cast<int>(lesser<int64_t>(first + block_keys, keys.end))};
    if (seen.size() == 0) continue;
    for (int tile = seen.begin / tile_keys; tile * tile_keys < seen.end; ++tile) {
      atomicOr(row.bits() + tile / 32, 1U << (tile % 32));
    }
  }
  return in_order;
}

// The warp fills in a row from the ranges alone. A bad range hides all of its query's keys.
FA_DEVICE void write_runs(MapRow row, const Attention& a, const Sequence& s, const RowId& id,
                          Range queries, Divisor tile_keys) {
  Range span{0, 0};
  for (int i = 0; i < row.run_count; ++i) {
    Range any{INT32_MAX, 0};
    Range all{0, s.k_len};
#pragma unroll 4
    for (int query = queries.begin + lane_index(); query < queries.end; query += kLanes) {
      const RangeRow ranges = a.ranges.row(id.batch, id.query_head, query);
      const Range given = ranges.is_bad() ? Range{0, 0} : ranges.at(i);
      const Range seen = overlap(given, s.keys_of(query));
      if (seen.size() > 0) any = {lesser(any.begin, seen.begin), greater(any.end, seen.end)};
      all = overlap(all, given);
    }
    any = {min_of_lanes(any.begin), max_of_lanes(any.end)};
    all = {max_of_lanes(all.begin), min_of_lanes(all.end)};
    const TileRun run{tiles_touched(any, tile_keys), tiles_covered(all, s.k_len, tile_keys)};
    if (lane_index() == 0) row.runs()[i] = run;
    span = hull_of(span, run.kept);
  }
  if (lane_index() != 0) return;
  row.words[0] = span.begin;
  row.words[1] = span.end;
}

// The warp leaves the tiles that the tables keep: of those that are set, if `has_blocks`.
FA_DEVICE void narrow(MapRow row, int words, const TableTiles& tables, bool has_blocks) {
  const Range touched = tables.words();
  const Range visited = has_blocks ? Range{0, words} : touched;
  sync_warp();
  for (int i = visited.begin; i < visited.end; ++i) {
    const TileWord word = touched.contains(i) ? tables.word(i) : TileWord{};
    if (lane_index() != 0) continue;
    store_past_l1(row.bits() + i, word.kept & (has_blocks ? load_past_l1(row.bits() + i) : ~0U));
    row.plain_bits(i) = word.plain;
  }
}

__global__ void __launch_bounds__(kWarps* kLanes)
    map_queries_kernel(const __grid_constant__ Attention a, const Sequence* sequences,
                       const Pieces tiles, const Divisor tile_keys, const BlockMap map) {
  prefetch_parameters(a);
  await_predecessor();
  RowId id;
  if (!id.find(a, tiles, map)) return;
  const MapRow row = map.row(id.tile, id.query_head);
  const Sequence s = sequences != nullptr ? sequences[id.batch] : read_sequence(a, id.batch);
  // A sequence too long for the map has had its k_len set to 0.
  const Range queries = tiles.tokens(id.index, s.k_len > 0 ? s.q_len : 0);
  if (map.run_count > 0) return write_runs(row, a, s, id, queries, tile_keys);

  const int words = map.bit_words;
  for (int i = lane_index(); i < words; i += kLanes) store_past_l1(row.bits() + i, 0);
  sync_warp();
  for (int first = queries.begin; a.kept && first < queries.end;) {
    const int end =
        first + lesser<int>(a.kept.queries - first % a.kept.queries, queries.end - first);
    if (!mark(row, a.kept.row(id.batch, id.query_head, first), a.kept.keys,
              s.keys_of_any({first, end}), tile_keys)) {
      a.faults->raise(Fault::kBlockLists, id.batch);
    }
    first = end;
  }
  if (a.survey && queries.size() > 0)
    narrow(row, words, TableTiles(a, s, id.batch, id.query_head, queries, tile_keys), !!a.kept);
  write_header(row, words);
}

__global__ void __launch_bounds__(kWarps* kLanes)
    map_keys_kernel(const __grid_constant__ Attention a, const BackwardTiling tiling,
                    const BlockMap of_queries, const BlockMap map) {
  prefetch_parameters(a);
  await_predecessor();
  RowId id;
  if (!id.find(a, tiling.tiles, map)) return;
  const MapRow row = map.row(id.tile, id.query_head);
  const Sequence s = tiling.sequence(a, id.batch);
  const Range keys = tiling.tiles.tokens(id.index, s.k_len);
  const Range blocks =
      tiling.blocks.holding(keys.size() > 0 ? s.queries_of_any(keys) : Range{0, 0});
  const int first_block = tiling.blocks.first(id.batch);
  const int words = map.bit_words;
  for (int i = 0; i < words; i += kLanes / 32) {
    const int block = 32 * i + lane_index();
    uint32_t kept = 0;
    uint32_t plain = 0;
    if (blocks.contains(block)) {
      const MapRow of_block = of_queries.row(first_block + block, id.query_head);
      kept = of_block.bits()[id.index / 32] >> (id.index % 32) & 1;
      if (a.survey) plain = of_block.plain_bits(id.index / 32) >> (id.index % 32) & kept;
    }
    const LaneMask kept_bits = ballot(kept != 0);
    const LaneMask plain_bits = ballot(plain != 0);
    if (const int own = i + lane_index() / 32; lane_index() % 32 == 0 && own < words) {
      store_past_l1(row.bits() + own, static_cast<uint32_t>(kept_bits >> lane_index()));
      if (a.survey) row.plain_bits(own) = static_cast<uint32_t>(plain_bits >> lane_index());
    }
  }
  write_header(row, words);
}

Grid grid_for(const Pieces& tiles, const BlockMap& map) {
  return {greater(ceil_div(tiles.most * map.heads, kWarps), 1), kWarps * kLanes};
}

}  // namespace

void map_queries(const Queue& queue, const Attention& a, const Sequence* sequences,
                 const Pieces& queries, int tile_keys, const BlockMap& map) {
  launch<map_queries_kernel>(queue, grid_for(queries, map), a, sequences, queries,
                             Divisor(tile_keys), map);
}

void map_keys(const Queue& queue, const Attention& a, const BackwardTiling& tiling,
              const BlockMap& of_queries, const BlockMap& map) {
  launch<map_keys_kernel>(queue, grid_for(tiling.tiles, map), a, tiling, of_queries, map);
}

}  // namespace flashattn::gpu
