// Writes the probabilities of any call, from its lse. A warp takes 16 queries of one head through a
// part of the keys, one key for each lane at a step.
#pragma once

#include "gpu/general.h"
#include "gpu/general/scoring.cuh"
#include "gpu/launch.cuh"

namespace flashattn::gpu::probs {

using general::QueryPart;
using general::Score;
using general::Scoring;

inline constexpr int kQueries = 16;  // of a warp
inline constexpr int kWarps = 4;
inline constexpr int kBlocksPerMultiprocessor = 768 / (kWarps * kLanes);
inline constexpr int kMostParts = 64;  // of the keys: each checks all pages of its sequence

// How probs is cut into jobs.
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

// Multiplies for any call.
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

// `rows` and `columns` are those of probs, and may reach past the sequence's ends.
template <class Multiply>
FA_DEVICE void write_part(const Attention& a, Multiply multiply, int b, int head, Range rows,
                          Range columns, Products& products) {
  const int lane = lane_index();
  Sequence sequence = read_sequence(a, b);
  if (!all_lanes(check_pages(a, b, sequence, lane, kLanes))) {
    sequence = without_keys(sequence);
  }
  const Range queries{rows.begin, lesser(rows.end, sequence.q_len)};
  const Range keys = queries.size() > 0 ? sequence.keys_of_any(queries) : Range{0, 0};
  const int first_token = sequence.q_start + queries.begin;
  const Scoring scoring(a, sequence, b, head);
  // Lane i keeps what belongs to row i.
  const bool has_row = lane < queries.size();
  const Range own_keys = has_row ? sequence.keys_of(queries.begin + lane) : Range{0, 0};
  const float own_lse = has_row ? *a.lse.row<float>(b, first_token + lane, head) : 0.0F;
  const float own_scale = own_keys.size() > 0 ? a.q_scales.at(b, queries.begin + lane, head) : 0.0F;

  for (int first_key = columns.begin; first_key < columns.end; first_key += kLanes) {
    const int key = first_key + lane;
    const bool wanted = keys.contains(key);
    const float key_scale = wanted ? a.k_scales.at(b, key, head / a.group()) : 0.0F;
    if (any_lane(wanted)) {
      const Slot slot = wanted ? a.pages.slot(b, sequence.k_start + key) : Slot{};
      sync_warp();
      multiply(a, {b, first_token, head, queries.size(), head / a.group(), slot, wanted}, products);
      sync_warp();
    }
#pragma unroll 1
    for (int row = 0; row < rows.size(); ++row) {
      const int query = rows.begin + row;
      const Range visible{shuffle(own_keys.begin, row), shuffle(own_keys.end, row)};
      const float lse = shuffle(own_lse, row);
      const float scale = shuffle(own_scale, row) * key_scale;
      const Score x =
          visible.contains(key) ? scoring.score(query, key, products[row][lane] * scale) : Score{};
      float p = 0;
      if (!x.hidden()) p = copysignf(x.probability(lse), scoring.drops(query, key) ? -1.0F : 1.0F);
      if (key < columns.end) {
        store_float(a.probs.data, a.probs.type, scoring.index(a.probs, query, key), p);
      }
    }
  }
}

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
    write_part(a, multiply, static_cast<int>(head / a.q_heads), static_cast<int>(head % a.q_heads),
               {query, lesser(query + kQueries, a.probs_queries)},
               {key, lesser(key + cut.part_keys, a.probs_keys)}, products[warp]);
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

}  // namespace flashattn::gpu::probs
