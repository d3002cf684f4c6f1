// Computes P and dS between backward's products, for a slab of 16 keys. Fragments are transposed:
// keys in rows, queries in columns. Rows of q, d_out, k and v that do not exist must be 0.
#pragma once

#include "gpu/kernels/backward/work.h"
#include "gpu/nvidia/block_walk.cuh"
#include "gpu/nvidia/dropout.cuh"
#include "gpu/nvidia/shown.cuh"

namespace flashattn::gpu::nvidia {

// The queries in a fragment's columns.
struct QueryColumns {
  int head;
  int first;         // a multiple of 16
  const float* lse;  // their row terms, in shared memory
  const float* deltas;
  bool coarse;  // whether their unit has a coarse lse
  bool plain;   // whether the tables leave their scores as they are

  // Call it after the row terms have arrived.
  FA_DEVICE static QueryColumns of(int head, int first, const float* lse, const float* deltas,
                                   bool plain) {
    return {head, first, lse, deltas, is_coarse(*lse), plain};
  }

  FA_DEVICE static bool is_coarse(float lse) {
    return bit_cast<uint32_t>(lse) == bit_cast<uint32_t>(kCoarseUnit);
  }
};

// A lane's lse or deltas for the columns of a fragment, read ahead of their use.
template <int kColumns>
struct HeldTerms {
  float2 pairs[kColumns / 8];
};

// With kZeroesUnseen, the caller loads the keys that no query sees as zeros.
template <Type kType, bool kAllOptions, bool kZeroesUnseen = false>
class KeyRows {
 public:
  // `first_key` is a multiple of 16, and may lie past the sequence's end. `lane` is lane_index().
  FA_DEVICE KeyRows(const BackwardWork& work, const KeyJob& job, int first_key,
                    int lane = lane_index())
      : work_(work), job_(job), first_key_(first_key), lane_(lane) {
    const Sequence sequence = job.sequence;
    const int key = first_key + lane_index() % kWarpRows;
    const Range queries = sequence.queries_of(key);
    bound_ = lane_index() < kWarpRows ? queries.begin : key < sequence.k_len ? queries.end : 0;
  }

  // Computes P from k * q^T, so that it can overlap the product v * d_out^T.
  template <int kColumns>
  FA_DEVICE void begin(Fragment<kColumns>& scores, QueryColumns at) const {
    if constexpr (!kAllOptions)
      weigh(scores, at, at.coarse ? work_.call.a.scale : work_.scale_log2);
  }

  template <int kColumns>
  FA_DEVICE HeldTerms<kColumns> hold(const float* terms) const {
    HeldTerms<kColumns> held;
#pragma unroll
    for (int group = 0; group < kColumns / 8; ++group) held.pairs[group] = pair_of(terms, group);
    return held;
  }

  // Like begin without options. The rare cases come first, so that no branch parts the
  // exponentials from the other arithmetic, which they then overlap.
  template <int kColumns>
  FA_DEVICE void begin(Fragment<kColumns>& x, QueryColumns at, HeldTerms<kColumns> lse) const {
    at.coarse = QueryColumns::is_coarse(lse.pairs[0].x);
    float factor = work_.scale_log2;
    if (needs_care<kColumns>(at)) {
      subtract_lse(x, lse, at.coarse ? work_.call.a.scale : factor);
      subtract_split_lse(x, at);
      mask(x, at.first);
      factor = 1;
      lse = {};
    }
    subtract_lse(x, lse, factor);
    exponentiate(x);
  }

  template <int kColumns>
  FA_DEVICE ShownQueries<kColumns> read_masks(const TableRows& tables, int first_query) const {
    ShownQueries<kColumns> shown;
    shown.read(work_.call.a, tables, first_query, first_key_);
    return shown;
  }

  // Like begin, for a call with no softcap or ALiBi. Unless the columns are plain, `shown` is
  // from read_masks, and add_bias(factor) has to scale the products and add the bias.
  template <int kColumns, class AddBias>
  FA_DEVICE void begin_with_tables(Fragment<kColumns>& scores, QueryColumns at,
                                   const ShownQueries<kColumns>& shown,
                                   const AddBias& add_bias) const {
    static_assert(!kAllOptions);
    const Attention& a = work_.call.a;
    float factor = at.coarse ? a.scale : work_.scale_log2;
    if (!at.plain) {
      // A coarse unit's scores are rounded as in make_scores, and no factor may turn -inf round.
      const bool scales_first = any_lane(at.coarse || !(a.scale > 0));
      if (scales_first) {
#pragma unroll
        for (float& x : scores.x) x = unfused_product(x, a.scale);
      }
      if (a.bias.data != nullptr) add_bias(scales_first ? 1.0F : a.scale);
      if (scales_first || a.bias.data != nullptr) factor = at.coarse ? 1 : kLog2E;
      if (a.mask.data != nullptr || a.ranges) shown.hide_others(scores, first_key_);
    }
    weigh(scores, at, factor);
  }

  // Scales the products and adds the bias, which may have any strides.
  template <int kColumns>
  FA_DEVICE void add_bias(Fragment<kColumns>& scores, float factor, QueryColumns at) const {
#pragma unroll
    for (float& x : scores.x) x *= factor;
    add_bias(scores, at.head, at.first);
  }

  // Leaves P after dropout in `scores`, and turns dP = v * d_out^T into dS times the job's gain.
  // The softmax scale, and dropout's gain for dv, are applied later.
  template <int kColumns>
  FA_DEVICE void finish(Fragment<kColumns>& scores, Fragment<kColumns>& gradients,
                        QueryColumns at) const {
    if constexpr (!kAllOptions) {
      differentiate(scores, gradients, at.deltas);
    } else {
      // Options need more registers, so they go 32 columns at a time.
      in_pieces<lesser(kColumns, 32)>(
          scores, gradients, at,
          [&](auto& x, auto& dx, QueryColumns own) { finish_piece(x, dx, own); });
    }
  }

  // Like finish without options.
  template <int kColumns>
  FA_DEVICE void finish(Fragment<kColumns>& scores, Fragment<kColumns>& gradients,
                        const HeldTerms<kColumns>& deltas) const {
    differentiate(scores, gradients, deltas);
  }

  // Likewise, but with dropout.
  template <int kColumns>
  FA_DEVICE void finish_with_dropout(Fragment<kColumns>& scores, Fragment<kColumns>& gradients,
                                     QueryColumns at, Nonce nonce) const {
    static_assert(!kAllOptions);
    in_pieces<16>(scores, gradients, at, [&](auto& x, auto& dx, QueryColumns own) {
      auto weights = x;
      drop(x, dx, nonce, own.first);
      differentiate(weights, dx, own.deltas);
    });
  }

  // begin and finish with all options, for columns of one unit. With kOfBias it gives the gradient
  // of the scores after the softcap, for a caller that walks no tile map.
  template <bool kOfBias = false, int kPieceColumns>
  FA_DEVICE void finish_piece(Fragment<kPieceColumns>& x, Fragment<kPieceColumns>& dx,
                              QueryColumns at) const {
    const Attention& a = work_.call.a;
    Fragment<kPieceColumns> derivative;
    make_scores(x, derivative, at.head, at.first,
                a.kept && (kOfBias ||
                           splits_tiles(a.kept, work_.tiling.blocks.size, work_.tiling.tiles.size)),
                at.plain);
    subtract_lse(x, at.lse, at.coarse ? 1 : kLog2E);
    subtract_split_lse(x, at);
#pragma unroll
    for (int i = 0; i < 2 * x.kPerRow; ++i) {
      x.x[i] = fast_exp2(x.x[i]);
      derivative.x[i] = kOfBias ? x.x[i] : derivative.x[i] * x.x[i];
    }
    if (a.dropout) drop(x, dx, a.dropout.nonce(job_.batch, at.head), at.first);
    differentiate(derivative, dx, at.deltas);
  }

  // Turns products into scores in natural units, and gives the softcap's derivative at each.
  // `checks_blocks` also masks the blocks that are not kept.
  template <int kColumns>
  FA_DEVICE void make_scores(Fragment<kColumns>& x, Fragment<kColumns>& derivative, int head,
                             int first_query, bool checks_blocks, bool plain) const {
    const Attention& a = work_.call.a;
    if (a.softcap > 0) {
      const Softcap cap(a.scale, a.softcap);
#pragma unroll
      for (int i = 0; i < 2 * x.kPerRow; ++i) {
        const float t = cap.tanh_of(x.x[i]);
        x.x[i] = unfused_product(a.softcap, t);
        derivative.x[i] = Softcap::derivative_at(t);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2 * x.kPerRow; ++i) {
        x.x[i] = unfused_product(x.x[i], a.scale);
        derivative.x[i] = 1;
      }
    }
    if (a.alibi) {
      const int64_t diagonal = diagonal_of(a, job_.sequence.q_len, job_.sequence.k_len);
      const Alibi alibi{a.alibi[head], first_key_ + fragment_row(0) - diagonal};
#pragma unroll
      for (int r = 0; r < 2; ++r) alibi.apply(x, r, first_query - 8 * r);
    }
    if (!plain) {
      const bool hides = !kZeroesUnseen || a.mask.data != nullptr || a.ranges;
      ShownQueries<kColumns> shown{};
      if (hides) {
        shown = read_masks<kColumns>(
            TableRows::of(a, job_.sequence, job_.batch, head, kZeroesUnseen), first_query);
      }
      add_bias(x, head, first_query);
      if (hides) shown.hide_others(x, first_key_);
    }
    if (checks_blocks) hide_queries(x, a, job_.sequence, job_.batch, head, first_query, first_key_);
    if (any_lane(!is_inside<kColumns>(first_query))) mask(x, first_query);
  }

 private:
  // Calls change(x, dx, their columns) for every kWidth columns of two fragments.
  template <int kWidth, int kColumns, class Change>
  FA_DEVICE static void in_pieces(Fragment<kColumns>& scores, Fragment<kColumns>& gradients,
                                  QueryColumns at, const Change& change) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kWidth) {
      auto x = scores.template columns<kWidth>(column);
      auto dx = gradients.template columns<kWidth>(column);
      change(
          x, dx,
          {at.head, at.first + column, at.lse + column, at.deltas + column, at.coarse, at.plain});
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        scores.x[column / 2 + i] = x.x[i];
        gradients.x[column / 2 + i] = dx.x[i];
      }
    }
  }

  // Applies dropout to P and dP.
  template <int kColumns>
  FA_DEVICE void drop(Fragment<kColumns>& x, Fragment<kColumns>& dx, Nonce nonce,
                      int first_query) const {
    const Dropout& dropout = work_.call.a.dropout;
    for_each_draw<Across::kQueries, kColumns>(dropout, nonce, first_key_, first_query,
                                              [&](int i, bool kept) {
                                                x.x[i] = kept ? x.x[i] : 0.0F;
                                                dx.x[i] = kept ? dx.x[i] * dropout.gain : 0.0F;
                                              });
  }

  // Turns x into P. `factor` is as for subtract_lse.
  template <int kColumns>
  FA_DEVICE void weigh(Fragment<kColumns>& x, QueryColumns at, float factor) const {
    subtract_lse(x, at.lse, factor);
    if (needs_care<kColumns>(at)) {
      subtract_split_lse(x, at);
      mask(x, at.first);
    }
    exponentiate(x);
  }

  // One branch for both rare cases: a second one slows the sm80 kernel.
  template <int kColumns>
  FA_DEVICE bool needs_care(QueryColumns at) const {
    const bool straddles = !is_inside<kColumns>(at.first);
    return any_lane(straddles | at.coarse);
  }

  template <int kColumns>
  FA_DEVICE static void exponentiate(Fragment<kColumns>& x) {
#pragma unroll
    for (int i = 0; i < 2 * x.kPerRow; ++i) x.x[i] = fast_exp2(x.x[i]);
  }

  template <int kColumns>
  FA_DEVICE void add_bias(Fragment<kColumns>& x, int head, int first_query) const {
    const auto place = [&](int r) {
      return RowPlace{job_.batch, head, first_key_ + fragment_row(r), first_query, visible(r)};
    };
    apply_bias<kType>(work_.call.a, combine_with<Across::kQueries>(x, place));
  }

  // This and then subtract_split_lse leave log2(P). `factor` converts x to base 2; in a coarse
  // unit, whose row terms are zeros, to natural units.
  template <int kColumns, class Terms>
  FA_DEVICE void subtract_lse(Fragment<kColumns>& x, const Terms& terms, float factor) const {
    with_terms(x, terms, [&](int i, float lse) { x.x[i] = fmaf(x.x[i], factor, -lse); });
  }

  template <int kColumns>
  FA_DEVICE void subtract_split_lse(Fragment<kColumns>& x, QueryColumns at) const {
    if (!any_lane(at.coarse)) return;
    __syncwarp();  // keeps this from being predicated into the common path
    const Divisor& size = work_.tiling.blocks.size;
    const SplitLse* own =
        work_.split_lse_of(work_.unit(job_.first_block + at.first / size, at.head)) +
        (at.first % size + 2 * (lane_index() % 4));
#pragma unroll
    for (int i = 0; i < x.kPerRow; ++i) {
      const SplitLse lse = own[i / 2 * 8 + i % 2];
#pragma unroll
      for (int r = 0; r < 2; ++r) x.at(r, i) = lse.exponent(x.at(r, i)) * kLog2E;
    }
  }

  template <int kColumns, class Terms>
  FA_DEVICE void differentiate(Fragment<kColumns>& weights, Fragment<kColumns>& gradients,
                               const Terms& deltas) const {
    const float gain = kType == Type::kFp16 ? job_.gain : 1.0F;
    with_terms(gradients, deltas, [&](int i, float delta) {
      gradients.x[i] = weights.x[i] * fmaf(gradients.x[i], gain, -delta * gain);
    });
  }

  // Calls use(i, the term of x[i]'s column).
  template <int kColumns, class Terms, class Use>
  FA_DEVICE void with_terms(const Fragment<kColumns>&, const Terms& terms, const Use& use) const {
#pragma unroll
    for (int group = 0; group < kColumns / 8; ++group) {
      const float2 pair = pair_of(terms, group);
#pragma unroll
      for (int i = 0; i < 4; ++i) use(4 * group + i, i % 2 == 0 ? pair.x : pair.y);
    }
  }

  // The lane's two among the terms of 8 columns.
  FA_DEVICE float2 pair_of(const float* terms, int group) const {
    return (reinterpret_cast<const float2*>(terms) + lane_ % 4)[4 * group];
  }

  template <int kColumns>
  FA_DEVICE static float2 pair_of(const HeldTerms<kColumns>& terms, int group) {
    return terms.pairs[group];
  }

  // Whether the lane's bound hides none of the queries from `first` on.
  template <int kColumns>
  FA_DEVICE bool is_inside(int first) const {
    return lane_ < kWarpRows ? bound_ <= first : first + kColumns <= bound_;
  }

  template <int kColumns>
  FA_DEVICE void mask(Fragment<kColumns>& scores, int first) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Range queries = visible(r);
      scores.keep_columns(r, {queries.begin - first, queries.end - first});
    }
  }

  // The queries that see the key in the lane's row r.
  FA_DEVICE Range visible(int r) const {
    const int row = fragment_row(r);
    return {__shfl_sync(kAllLanes, bound_, row), __shfl_sync(kAllLanes, bound_, kWarpRows + row)};
  }

  const BackwardWork& work_;
  const KeyJob& job_;
  const int first_key_;
  const unsigned lane_;
  // The range of queries that see each key: lanes 0 to 15 hold its begin, and the others its end.
  int bound_;
};

}  // namespace flashattn::gpu::nvidia
