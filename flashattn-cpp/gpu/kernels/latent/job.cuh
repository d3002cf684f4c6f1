// The tile scheduler of the latent (MLA) kernels. A job is one split-KV segment. Jobs and the
// search for them live in shared memory, since the kernels have no register to spare.
#pragma once

#include "gpu/kernels/decode/results.cuh"
#include "gpu/kernels/decode/segments.cuh"
#include "gpu/kernels/latent/latent.h"

namespace flashattn::gpu {

// With `indices`, keys are numbered by their position in the list.
struct LatentJob {
  int steps;  // at least 1, or 0 if there are no more jobs
  TileRows rows;
  Sequence sequence;
  Range keys;
  Range unmasked;  // the keys that all rows see
  int k_start;     // of the sequence as it is stored
  int k_len;
  int partial;  // the first row of its partial result, or -1 if it has the whole tile
  bool good;    // false if a key that only other tiles see is on a bad page
};

// One warp of the block runs it.
class JobSearch {
 public:
  FA_DEVICE void start(const LatentParams& params) {
    const Progress first = Search(params.a, params.split, slot(params), column(params)).progress();
    if (lane_index() == 0) {
      progress_ = first;
      if (params.partials.notes != nullptr) params.partials.notes[blockIdx.x].parts.count = 0;
    }
    sync_warp();
  }

  // Lane 0 writes the job. Without kClears, ptxas keeps the segment's registers from one job to the
  // next, and the mma.sync kernel spills; with it, the wgmma kernel does. With kKeyHeads, columns
  // divide the key heads, and not a tile's tokens.
  template <bool kClears = false, bool kKeyHeads = false>
  FA_DEVICE void next(const LatentParams& params, LatentJob& job) {
    Search search(params.a, params.split, slot(params), column(params), progress_);
    Segment segment;
    if constexpr (kClears) segment = {};
    LatentJob found{};
    if (search.next(segment)) found = describe<kKeyHeads>(params, segment);
    sync_warp();
    if (lane_index() == 0) {
      progress_ = search.progress();
      job = found;
    }
    sync_warp();
  }

 private:
  using Search = Segments<Keys::kChunksAndIndices>;

  FA_DEVICE static int slot(const LatentParams& params) {
    return static_cast<int>(blockIdx.x) / params.split.columns;
  }
  FA_DEVICE static int column(const LatentParams& params) {
    return static_cast<int>(blockIdx.x) % params.split.columns;
  }

  template <bool kKeyHeads>
  FA_DEVICE static LatentJob describe(const LatentParams& params, const Segment& s) {
    const Attention& a = params.a;
    const Split& split = params.split;
    const TileRows rows = kKeyHeads ? split.rows(s.batch, s.sequence, s.tile, column(params))
                                    : split.own_rows(s.batch, s.sequence, s.tile, column(params));
    const Range keys = split.keys(s.sequence, s.tile, s.steps);
    const int first_query = rows.first_token - s.sequence.q_start;
    const Sequence stored = a.indices && !a.pages ? read_sequence(a, s.batch) : s.sequence;
    const int part = slot(params) - s.parts.first_slot;
    if (part > 0 && lane_index() == 0) params.partials.notes[blockIdx.x] = {rows, s.parts};
    return {greater(ceil_div(keys.size(), split.step_keys), 1),
            rows,
            s.sequence,
            keys,
            s.sequence.keys_of_all({first_query, first_query + ceil_div(rows.count, rows.heads)}),
            stored.k_start,
            stored.k_len,
            s.parts.count > 1 ? partial_row(params, s.parts, part, column(params)) : -1,
            check_other_pages(a, split, s)};
  }

  FA_DEVICE static bool check_other_pages(const Attention& a, const Split& split,
                                          const Segment& s) {
    if (!a.pages || a.indices || s.sequence.q_len <= split.tile_tokens) return true;
    const Range all = s.sequence.keys_of_any({0, s.sequence.q_len});
    const Range own = s.sequence.keys_of_any(split.queries(s.sequence, s.tile));
    bool good = true;
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const Range keys = side == 0 ? Range{all.begin, own.begin} : Range{own.end, all.end};
      good &= all_lanes(check_pages(a, s.batch, keys, lane_index(), kLanes));
    }
    return good;
  }

  Progress progress_;
};

// Finds a key's cache row in two halves, so that other work hides the page or index load.
class KeyLookup {
 public:
  struct Row {
    const uint4* chunks;  // some valid address if it is not found
    ListedKey::State state;
  };

  FA_DEVICE void start(const Attention& a, const LatentJob& job, int key) {
    if (key >= job.keys.end) return;
    if (a.indices) {
      entry_ = a.indices.at(job.rows.batch, job.rows.first_token, key);
    } else if (a.pages) {
      entry_ = a.pages.table.at(job.rows.batch, key / a.pages.size);
    }
  }

  template <Type kCache>
  FA_DEVICE Row finish(const Attention& a, const LatentJob& job, int key) const {
    const ListedKey found =
        key < job.keys.end ? locate(a, job, key) : ListedKey{ListedKey::kSkipped, {}};
    const int64_t offset =
        found.state == ListedKey::kFound ? a.k.offset(found.slot.page, found.slot.token, 0) : 0;
    return {reinterpret_cast<const uint4*>(static_cast<const uint8_t*>(a.k.data) +
                                           offset * bytes_of(kCache)),
            found.state};
  }

 private:
  FA_DEVICE ListedKey locate(const Attention& a, const LatentJob& job, int key) const {
    const int b = job.rows.batch;
    if (a.indices) return find_listed(a, b, job.k_start, job.k_len, entry_);
    if (!a.pages) return {ListedKey::kFound, {b, job.k_start + key}};
    if (a.pages.exists(entry_)) return {ListedKey::kFound, {entry_, key % a.pages.size}};
    a.faults->raise(Fault::kPageTable, b);
    return {ListedKey::kBad, {}};
  }

  int entry_ = 0;
};

}  // namespace flashattn::gpu
