// A worker's job: one tile of rows over some blocks of keys, and how it claims one.
#pragma once

#include "gpu/nvidia/chunk/plan.h"

namespace flashattn::gpu::nvidia {

// The blocks that a tile of a span sees. In a tree, a later query may stand as early as the first.
FA_DEVICE Range blocks_of_tile(const ChunkParams& params, const Span& span, int tile) {
  const int rows = params.shape.tile_rows;
  const Range keys = span.sequence.keys_of_any(
      {params.a.parents ? 0 : tile * rows / params.group,
       lesser(ceil_div((tile + 1) * rows, params.group), span.sequence.q_len)});
  return {greater(keys.begin / params.block_keys, span.first_block),
          keys.size() > 0 ? ceil_div(keys.end, params.block_keys) : 0};
}

// A tile's rows past the last repeat that, and are not stored.
struct PackedRow {
  int query;
  int head;
  bool exists;
};

struct ChunkTile {
  Sequence sequence;
  int batch;
  int key_head;
  Range blocks;    // never empty: a tile that sees nothing takes one block, wholly masked
  int first_row;   // among its sequence's
  int rows;        // that exist from there on, even past the tile
  int first_slot;  // that of query 0 in this part, or -1 if the results are final
  int trunk;
  bool is_read_once;  // whether all tiles with the same keys start together

  FA_DEVICE PackedRow row(const ChunkParams& params, int index) const {
    const int own = first_row + lesser(index, rows - 1);
    const int query = own / params.group;
    return {query, (key_head - query) * params.group + own, index < rows};
  }

  // A shared prefix's queries run on through the sequences of a dense q.
  FA_DEVICE const uint16_t* query_row(const ChunkParams& params, int index) const {
    const PackedRow own = row(params, index);
    const int token = sequence.q_start + own.query;
    return params.a.q.row<const uint16_t>(batch + token / params.q_tokens, token % params.q_tokens,
                                          own.head);
  }

  FA_DEVICE bool branches() const { return trunk < sequence.q_len; }

  // The keys that a row sees, or in a tree may see. Both ends are monotonic in the row.
  template <bool kMayBranch>
  FA_DEVICE Range keys_of_row(const ChunkParams& params, int index) const {
    const Range keys = sequence.keys_of(row(params, index).query);
    return {kMayBranch && branches() ? sequence.keys_of(0).begin : keys.begin, keys.end};
  }
};

// One thread takes the worker's next job, from its own queue or else from the other. A worker's
// first needs no atomic. Returns false if there is none.
FA_DEVICE bool claim_tile(const ChunkParams& params, bool is_first, ChunkTile& tile) {
  const ChunkPlan& plan = params.plan;
  JobQueues& queues = *plan.queues;
  const int worker = static_cast<int>(blockIdx.x);
  int queue = worker < queues.starters ? 0 : 1;
  int position = is_first ? worker - queue * queues.starters : atomicAdd(&queues.claimed[queue], 1);
  if (position >= queues.count[queue]) {
    queue ^= 1;
    if (queues.count[queue] == 0) return false;
    position = atomicAdd(&queues.claimed[queue], 1);
    if (position >= queues.count[queue]) return false;
  }
  const SpanItem item = plan.jobs[queues.first_item[queue] + position / params.k_heads];
  const Span span = plan.spans[item.span];
  const int trunk = item.span < params.a.batch ? plan.trunks[item.span] : kMaxTokens;

  // Tiles that read the same keys start together, the longest first.
  const int part = item.index / span.tiles;
  const int index = (part + 1) * span.tiles - 1 - item.index;
  const int q_len = span.sequence.q_len;
  tile.batch = span.batch;
  tile.key_head = position % params.k_heads;
  tile.first_row = index * params.shape.tile_rows;
  tile.rows = q_len * params.group - tile.first_row;
  tile.first_slot = span.first_slot < 0 ? -1 : span.first_slot + part * q_len;
  const bool is_one_wave = queues.count[1] == 0 && queues.count[0] <= queues.starters;
  tile.is_read_once = span.tiles == 1 || item.span >= params.a.batch || is_one_wave;

  const Range all = blocks_of_tile(params, span, index);
  const int each = all.size() / span.parts;
  const int longer = all.size() - each * span.parts;
  const int first = all.begin + part * each + lesser(part, longer);
  const int count = trunk < 0 ? 0 : each + (part < longer ? 1 : 0);
  tile.sequence = count > 0 ? span.sequence : without_keys(span.sequence);
  tile.blocks = count > 0 ? Range{first, first + count} : Range{0, 1};
  tile.trunk = count > 0 ? trunk : q_len;
  return true;
}

}  // namespace flashattn::gpu::nvidia
