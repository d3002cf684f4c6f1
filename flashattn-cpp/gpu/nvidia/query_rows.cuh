// A tile of consecutive queries in one head, for the mma.sync forward kernels: it applies the
// options to their scores, and stores their results.
#pragma once

#include "gpu/nvidia/dropout.cuh"
#include "gpu/nvidia/shown.cuh"
#include "gpu/nvidia/softmax.cuh"
#include "gpu/nvidia/tile.cuh"

namespace flashattn::gpu::nvidia {

// The keys that any of some rows see, and those that all of them do.
struct Sight {
  Range any;
  Range all;
};

template <class Config, class Params>
struct QueryRows {
  static constexpr int kBlockKeys = Config::kBlockKeys;
  using Scores = Fragment<kBlockKeys>;

  Sequence sequence;
  int batch;
  int head;
  int first_query;
  Nonce nonce;  // only with dropout

  // Rows past the last query repeat it, unstored.
  FA_DEVICE int query(int row) const { return lesser(first_query + row, sequence.q_len - 1); }

  // Of `count` rows from one on.
  FA_DEVICE Sight sight(const Params& /*params*/, int row, int count) const {
    const Range queries{query(row), lesser(first_query + row + count, sequence.q_len)};
    return {sequence.keys_of_any(queries), sequence.keys_of_all(queries)};
  }

  FA_DEVICE Range keys_of(const Params& /*params*/, int row) const {
    return sequence.keys_of(query(row));
  }

  FA_DEVICE int head_of_keys(const Attention& a) const { return head / a.survey.group; }

  // Whether a block of keys that is not plain needs more than its bias.
  FA_DEVICE bool hides_keys(const Attention& a, int key) const {
    return a.mask.data != nullptr || a.ranges ||
           !SeenKeys::of<true>(a, batch, head_of_keys(a), key)
                .template has_all<kBlockKeys>(sequence.k_len - key);
  }

  template <class Loader>
  FA_DEVICE void load_queries(const Params& params, const Loader& loader, int row = 0) const {
    const Rows& q = params.a.q;
    loader.load(row_of(q, batch, sequence.q_start + first_query + row, head), q.token_stride,
                sequence.q_len - first_query - row);
  }

  // Turns the products of the 16 rows from `row` on into scores in natural units.
  FA_DEVICE void make_scores(const Params& params, Scores& scores, int row, int key, bool is_plain,
                             bool hides) const {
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
    if (!is_plain) {
      ShownKeys<kBlockKeys> shown{};
      if (hides) shown.read(a, TableRows::of(a, sequence, batch, head), first_query + row, key);
      apply_bias<Config::kType>(a, combine_with<Across::kKeys>(scores, place));
      if (hides) shown.hide_others(scores);
    }
  }

  template <int kColumns>
  FA_DEVICE void drop(const Params& params, Fragment<kColumns>& weights, int row, int key) const {
    drop_weights(weights, params.a.dropout, nonce, first_query + row, key);
  }

  template <Units kUnits>
  FA_DEVICE void store(const Params& params, int first_row, const SoftmaxIn<kUnits>& softmax,
                       Fragment<Config::kValueSize>& out) const {
    const Attention& a = params.a;
    const int token = sequence.q_start + first_query + first_row;
    const int rows = sequence.q_len - first_query - first_row;
    const bool has_states = a.lse.data != nullptr || a.row_max.data != nullptr || a.sinks;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = fragment_row(r);
      const SoftmaxState keys = softmax.state(r);
      float gain = a.dropout.gain;
      if (has_states) {
        const RowEpilogue finished(a, head, keys);
        gain *= finished.key_weight;
        finished.store(row < rows && lane_index() % 4 == 0, a, batch, token + row, head);
      }
      out.scale_row(r, keys.row_sum == 0 ? 0.0F : __fdividef(gain, keys.row_sum));
    }
    store_fragment<Config::kType>(out, 1, row_of(a.out, batch, token, head), a.out.token_stride,
                                  rows, a.value_size);
  }
};

}  // namespace flashattn::gpu::nvidia
