// The forward kernel's job: a tile of consecutive queries in one head. It also applies the options
// to their scores, and stores their results.
#pragma once

#include "gpu/nvidia/block_walk.cuh"
#include "gpu/nvidia/dropout.cuh"
#include "gpu/nvidia/scores.cuh"
#include "gpu/nvidia/sm80/forward/shared.cuh"
#include "gpu/nvidia/softmax.cuh"

namespace flashattn::gpu::nvidia::sm80 {

template <class Config>
struct alignas(kForwardJobBytes) QueryJob : KeyWalk {
  using Params = ForwardParams;
  using Scores = Fragment<Config::kBlockKeys>;
  static constexpr int kBlockKeys = Config::kBlockKeys;
  static constexpr bool kStridesThroughKeys = true;  // without pages, rather than find each row

  Sequence sequence;
  int batch;
  int head;
  int first_query;
  MapRow kept;

  FA_DEVICE static QueryJob at(const Params& params, int position) {
    const Attention& a = params.a;
    const TileId id = params.schedule.tiling.locate(a, position);
    QueryJob job{{},
                 params.schedule.tiling.sequence(a, id.batch),
                 id.batch,
                 id.head,
                 id.index * Config::kTileRows};
    auto [seen, unmasked] = job.sight(params, 0, Config::kTileRows);
    if constexpr (Config::kFeatured) job.kept = params.schedule.row_of(a, id);
    if (Config::kFeatured && job.kept) {
      const Range span = job.kept.span();
      seen = {greater(seen.begin, span.begin * kBlockKeys),
              lesser(seen.end, span.end * kBlockKeys)};
    }
    job.template plan<kBlockKeys>(a, job.sequence, id.batch, id.head / a.group(), seen, unmasked);
    return job;
  }

  // Rows past the last query repeat it, unstored.
  FA_DEVICE int query(int row) const { return lesser(first_query + row, sequence.q_len - 1); }

  FA_DEVICE static bool has_row(int /*row*/) { return true; }

  // Of `count` rows from one on.
  FA_DEVICE Sight sight(const Params& /*params*/, int row, int count) const {
    const Range queries{query(row), lesser(first_query + row + count, sequence.q_len)};
    return {sequence.keys_of_any(queries), sequence.keys_of_all(queries)};
  }

  FA_DEVICE Range keys_of(const Params& /*params*/, int row) const {
    return sequence.keys_of(query(row));
  }

  // Where a warp is in the tile map.
  struct Walk {
    MapWalk map;    // after look_ahead, at the next block
    bool is_plain;  // the current one
    bool hides;     // whether that needs more than its bias
  };

  FA_DEVICE void begin(Walk& walk, int key) const { walk.map.enter(kept, key / kBlockKeys); }

  // Starts a step of the warp whose rows begin at `row`, and returns the next step's first key.
  FA_DEVICE int look_ahead(const Params& params, Walk& walk, int row, int key, int end) const {
    const Attention& a = params.a;
    walk.is_plain = walk.map.is_plain();
    if (!walk.is_plain) {
      walk.hides = a.mask.data != nullptr || a.ranges ||
                   !SeenKeys::of<true>(a, batch, head_of_keys(a), key)
                        .template has_all<kBlockKeys>(sequence.k_len - key);
      if (a.bias.data != nullptr)
        prefetch_bias(a, query(row + lane_index() % (Config::kSlabs * kWarpRows)), key);
    }
    return kBlockKeys * walk.map.after(kept, key / kBlockKeys, ceil_div(end, kBlockKeys));
  }

  // Into L1, during the product.
  FA_DEVICE void prefetch_bias(const Attention& a, int own_query, int key) const {
    const auto* first = static_cast<const uint8_t*>(a.bias.data);
#pragma unroll
    for (int column = 0; column < kBlockKeys; column += 32) {
      const int own = lesser(key + column, sequence.k_len - 1);
      const int64_t at = table_offset(a.bias, batch, head, own_query, own);
      asm volatile("prefetch.global.L1 [%0];" ::"l"(first + at * bytes_of(a.bias.type)));
    }
  }

  FA_DEVICE int head_of_keys(const Attention& a) const { return head / a.survey.group; }

  template <class Loader>
  FA_DEVICE void load_queries(const Params& params, const Loader& loader) const {
    const Rows& q = params.a.q;
    loader.load(row_of(q, batch, sequence.q_start + first_query, head), q.token_stride,
                sequence.q_len - first_query);
  }

  // Turns the products of the 16 rows from `row` on into scores in natural units.
  FA_DEVICE void make_scores(const Params& params, Scores& scores, int row, int key,
                             const Walk& walk) const {
    const Attention& a = params.a;
    if (a.softcap > 0) {
#pragma unroll
      for (int r = 0; r < 2; ++r) scale_and_cap<Units::kNatural>(scores, r, a.scale, a.softcap);
    } else {
#pragma unroll
      for (int r = 0; r < 2; ++r) scores.scale_row(r, a.scale);
    }
    if (a.alibi) {
      const auto alibi =
          Alibi::of<Units::kNatural>(a, sequence, first_query + row + fragment_row(0), head);
#pragma unroll
      for (int r = 0; r < 2; ++r) alibi.apply(scores, r, key - 8 * r);
    }
    const auto place = [&](int r) {
      const int own = row + fragment_row(r);
      return RowPlace{batch, head, query(own), key, keys_of(params, own)};
    };
    if (!walk.is_plain) {
      ShownKeys<kBlockKeys> shown{};
      if (walk.hides)
        shown.read(a, TableRows::of(a, sequence, batch, head), first_query + row, key);
      apply_bias<Config::kType>(a, combine_with<Across::kKeys>(scores, place));
      if (walk.hides) shown.hide_others(scores);
    }
    if (a.kept && splits_tiles(a.kept, Config::kTileRows, kBlockKeys))
      hide_blocks(scores, a, sequence, batch, head, first_query + row, key);
  }

  FA_DEVICE void drop(const Params& params, Scores& weights, int row, int key) const {
    const Dropout& dropout = params.a.dropout;
    if (dropout) drop_weights(weights, dropout, dropout.nonce(batch, head), first_query + row, key);
  }

  template <Units kUnits>
  FA_DEVICE void store(const Params& params, int first_row, const SoftmaxIn<kUnits>& softmax,
                       Fragment<Config::kValueSize>& out) const {
    const Attention& a = params.a;
    const int token = sequence.q_start + first_query + first_row;
    const int rows = sequence.q_len - first_query - first_row;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = fragment_row(r);
      const SoftmaxState keys = softmax.state(r);
      const RowEpilogue finished(a, head, keys);
      out.scale_row(r, keys.row_sum == 0
                           ? 0.0F
                           : __fdividef(finished.key_weight * a.dropout.gain, keys.row_sum));
      finished.store(row < rows && lane_index() % 4 == 0, a, batch, token + row, head);
    }
    store_fragment<Config::kType>(out, 1, row_of(a.out, batch, token, head), a.out.token_stride,
                                  rows, a.value_size);
  }
};

}  // namespace flashattn::gpu::nvidia::sm80
