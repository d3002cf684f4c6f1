// Writes the probabilities of any call, from its lse. A warp takes 16 queries of one head through a
// part of the keys, one key for each lane at a step.
#pragma once

#include "gpu/device/launch.cuh"
#include "gpu/kernels/general/general.h"
#include "gpu/kernels/general/scoring.cuh"
#include "gpu/kernels/trunk.cuh"

namespace flashattn::gpu::probs {

using general::QueryPart;
using general::Score;
using general::Scoring;

inline constexpr int kQueries = 16;  // of a warp
inline constexpr int kWarps = 4;
inline constexpr int kBlocksPerMultiprocessor = 768 / (kWarps * kLanes);
inline constexpr int kMostParts = 64;  // of the keys; limited, as each checks all its pages

// How probs is divided into jobs, one per warp.
struct Cut {
  int64_t jobs;
  int tiles;  // of one head's queries
  int parts;
  int part_keys;
};

// q * k^T for a step. The padding spreads a fragment's rows over the banks.
using Products = float[kQueries][kLanes + 8];

// What a step multiplies. Rows that are not wanted are not read.
struct Operands {
  int batch;
  int first_token;
  int head;
  int queries;
  int key_head;
  Slot slot;    // of this lane's key
  bool wanted;  // likewise
};

// q * k^T in scalar fp32, for any call.
struct Scalars {
  FA_DEVICE void operator()(const Attention& a, const Operands& at, Products& products) const {
    if (!at.wanted) return;
    float sums[kQueries] = {};
#pragma unroll 1
    for (int channel = 0; channel < a.head_size; ++channel) {
      const QueryPart part(a, channel);
      const Rows& t = part.tensor;
      const float k = load_cached(a.k, a.k_quantisation, at.slot, at.key_head, channel);
      const int64_t first = t.offset(at.batch, at.first_token, at.head) +
                            (channel - part.channels.begin) * t.channel_stride;
#pragma unroll
      for (int row = 0; row < kQueries; ++row) {
        if (row >= at.queries) continue;
        const int64_t index = first + row * t.token_stride;
        const float q = is_quantised(t.type)
                            ? from_code(t.type, static_cast<const uint8_t*>(t.data)[index])
                            : load_float(t.data, t.type, index);
        sums[row] = fmaf(q, k, sums[row]);
      }
    }
#pragma unroll
    for (int row = 0; row < kQueries; ++row) products[row][lane_index()] = sums[row];
  }
};

// A warp's queries in one head. Lane i keeps what belongs to row i.
template <class Multiply>
class QueryRows {
 public:
  // `rows` are those of probs, and may reach past the sequence's end.
  FA_DEVICE QueryRows(const Attention& a, Multiply multiply, const Sequence& sequence, int b,
                      int head, Range rows, Products& products)
      : a_(a),
        multiply_(multiply),
        sequence_(sequence),
        batch_(b),
        head_(head),
        rows_(rows),
        queries_{rows.begin, lesser(rows.end, sequence.q_len)},
        tree_(a, b, sequence, TrunkByWarp{}),
        keys_(queries_.size() > 0 ? tree_.keys_of_any(sequence, queries_) : Range{0, 0}),
        scoring_(a, sequence, b, head),
        products_(products),
        own_keys_(has_row() ? tree_.keys_of(sequence, own_query()) : Range{0, 0}),
        own_scale_(own_keys_.size() > 0 ? a.q_scales.at(b, own_query(), head) : 0.0F) {}

  // `columns` are those of probs too.
  FA_DEVICE void write(Range columns) const {
    const SplitLse own = own_lse();
    for_each_score(columns, [&](int row, int key, Score x) {
      const int query = rows_.begin + row;
      const SplitLse lse{shuffle(own.row_max, row), shuffle(own.log_sum, row)};
      float p = 0;
      if (!x.hidden()) p = copysignf(x.probability(lse), scoring_.drops(query, key) ? -1.0F : 1.0F);
      if (key < columns.end) {
        store_float(a_.probs.data, a_.probs.type, scoring_.index(a_.probs, query, key), p);
      }
    });
  }

 private:
  FA_DEVICE int own_query() const { return queries_.begin + lane_index(); }
  FA_DEVICE bool has_row() const { return own_query() < queries_.end; }

  // If any row's lse is coarse, the warp recomputes the states over all keys.
  FA_DEVICE SplitLse own_lse() const {
    const float lse =
        has_row() ? *a_.lse.row<float>(batch_, sequence_.q_start + own_query(), head_) : 0.0F;
    const bool coarse = is_coarse(a_.q.type, lse);
    if (!any_lane(coarse)) return SplitLse::of(lse);
    SoftmaxState own = SoftmaxState::empty();
    for_each_score(keys_, [&](int row, int /*key*/, Score x) {
      SoftmaxState step{x.value, 1};
      step.merge_lanes(kLanes, {});
      if (row == lane_index()) own.merge(step, {});
    });
    return coarse ? SplitLse::measured(a_, head_, own) : SplitLse::of(lse);
  }

  // All lanes call use(row, key, score) together, each for a key of its own.
  template <class Use>
  FA_DEVICE void for_each_score(Range columns, const Use& use) const {
    const int lane = lane_index();
    const int key_head = head_ / a_.group();
    for (int first_key = columns.begin; first_key < columns.end; first_key += kLanes) {
      const int key = first_key + lane;
      const bool wanted = keys_.contains(key);
      const float key_scale = wanted ? a_.k_scales.at(batch_, key, key_head) : 0.0F;
      if (any_lane(wanted)) {
        const Slot slot = wanted ? a_.pages.slot(batch_, sequence_.k_start + key) : Slot{};
        sync_warp();
        multiply_(a_,
                  {batch_, sequence_.q_start + queries_.begin, head_, queries_.size(), key_head,
                   slot, wanted},
                  products_);
        sync_warp();
      }
#pragma unroll 1
      for (int row = 0; row < rows_.size(); ++row) {
        const Range visible{shuffle(own_keys_.begin, row), shuffle(own_keys_.end, row)};
        const float scale = shuffle(own_scale_, row) * key_scale;
        const int query = rows_.begin + row;
        const bool is_seen = visible.contains(key) && (tree_.lineage(query, key) & 1) != 0;
        use(row, key,
            is_seen ? scoring_.score(query, key, products_[row][lane] * scale, tree_) : Score{});
      }
    }
  }

  const Attention& a_;
  const Multiply multiply_;
  const Sequence& sequence_;
  const int batch_;
  const int head_;
  const Range rows_;
  const Range queries_;
  const TreeMask tree_;
  const Range keys_;  // that any of them sees
  const Scoring scoring_;
  Products& products_;
  const Range own_keys_;
  const float own_scale_;
};

// Neighbouring warps take the next queries through the same keys, and find them in the L1 cache.
template <class Multiply>
__global__ void __launch_bounds__(kWarps* kLanes, kBlocksPerMultiprocessor)
    probs_kernel(const __grid_constant__ Attention a, const Cut cut, const Multiply multiply) {
  __shared__ Products products[kWarps];
  await_predecessor();
  const int warp = warp_index();
  for (int64_t job = int64_t{blockIdx.x} * kWarps + warp; job < cut.jobs;
       job += int64_t{gridDim.x} * kWarps) {
    const int query = static_cast<int>(job % cut.tiles) * kQueries;
    const int key = static_cast<int>(job / cut.tiles % cut.parts) * cut.part_keys;
    const int64_t head = job / cut.tiles / cut.parts;
    const auto b = static_cast<int>(head / a.q_heads);
    Sequence sequence = read_sequence(a, b);
    if (!all_lanes(check_pages(a, b, sequence, lane_index(), kLanes) &&
                   check_parents(a, b, sequence, lane_index(), kLanes))) {
      sequence = without_keys(sequence);
    }
    QueryRows<Multiply>(a, multiply, sequence, b, static_cast<int>(head % a.q_heads),
                        {query, lesser(query + kQueries, a.probs_queries)}, products[warp])
        .write({key, lesser(key + cut.part_keys, a.probs_keys)});
  }
}

// `multiply` is Scalars or like it.
template <class Multiply>
void write(const Queue& queue, const Attention& a, Multiply multiply) {
  constexpr int kRounds = 4;  // of blocks, so that the grid ends evenly
  const int blocks = kRounds * kBlocksPerMultiprocessor * queue.multiprocessors;
  const int tiles = ceil_div(a.probs_queries, kQueries);
  const int64_t all_tiles = int64_t{a.batch} * a.q_heads * tiles;
  const auto most_parts =
      static_cast<int>(lesser<int64_t>(ceil_div<int64_t>(blocks * kWarps, all_tiles), kMostParts));
  const int part_keys = round_up(ceil_div(a.probs_keys, most_parts), kLanes);
  const int parts = ceil_div(a.probs_keys, part_keys);
  const Cut cut{all_tiles * parts, tiles, parts, part_keys};
  const int64_t needed = ceil_div<int64_t>(cut.jobs, kWarps);
  launch<probs_kernel<Multiply>>(
      queue, {static_cast<int>(lesser<int64_t>(needed, blocks)), kWarps * kLanes}, a, cut,
      multiply);
}

// `run` calls `write`.
inline AttentionKernel kernel(int32_t instructions, void (*run)(const AttentionTask&, void*)) {
  return {.name = "probs",
          .id = {FLASHATTN_KERNEL_PROBS, instructions},
          .accepts = general::kForwardFeatures,
          .run = run};
}

}  // namespace flashattn::gpu::probs
