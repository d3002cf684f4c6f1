// A tile of the score matrix, and its gradients, in the general backward kernels.
#pragma once

#include "gpu/kernels/backward/work.h"
#include "gpu/kernels/general/scoring.cuh"
#include "gpu/kernels/general/seen_keys.cuh"

namespace flashattn::gpu::general {

// Which of the two stays in a block's rows. The other streams through the columns.
enum class Held { kQueries, kKeys };

// Some queries of one head by some keys, all of which exist. The whole block makes each call.
class Patch {
 public:
  FA_DEVICE Patch(const BackwardWork& work, const Sequence& sequence, int b, int head,
                  Range queries, Range keys)
      : work_(work),
        sequence_(sequence),
        batch_(b),
        head_(head),
        queries_(queries),
        keys_(keys),
        scoring_(work.call.a, sequence, b, head),
        seen_(seen_keys(work.call.a, b, head, queries, keys)) {}

  FA_DEVICE Tokens q() const { return of_queries(work_.call.a.q, work_.call.a.head_size); }
  FA_DEVICE Tokens d_out() const { return of_queries(work_.call.d_out, work_.call.a.value_size); }
  FA_DEVICE Tokens k() const { return of_keys(work_.call.a.k, work_.call.a.head_size); }
  FA_DEVICE Tokens v() const { return of_keys(work_.call.a.v, work_.call.a.value_size); }

  FA_DEVICE Seen<Tokens> seen_k() const { return {k(), seen_}; }

  FA_DEVICE bool is_dropped() const { return seen_ == 0; }

  // Adds the scores to the states of the warp's queries, each lane for its own keys.
  FA_DEVICE void measure(Panels& panels, SoftmaxState (&rows)[kOwnRows]) const {
    ThreadTile products = {};
    panels.add_products(products, q(), k());
    for_each_score<Held::kQueries>(products, [&](int r, int /*c*/, int /*query*/, int /*key*/,
                                                 Score x) { rows[r].merge({x.value, 1}, {}); });
  }

  // Computes P after dropout in `weights`, and in `gradients` those of q . k, or else of the bias.
  // Both start as zeros.
  template <Held kHeld, bool kOfBias = false>
  FA_DEVICE void differentiate(Panels& panels, ThreadTile& weights, ThreadTile& gradients) const {
    constexpr bool kByQuery = kHeld == Held::kQueries;
    panels.add_products(weights, kByQuery ? q() : k(), kByQuery ? k() : q());
    panels.add_products(gradients, kByQuery ? d_out() : v(), kByQuery ? v() : d_out());
    for_each_score<kHeld>(weights, [&](int r, int c, int query, int key, Score x) {
      if (x.hidden()) {
        weights[r][c] = gradients[r][c] = 0;
        return;
      }
      const int64_t unit = work_.unit(work_.tiling.blocks.first(batch_) + query / kRows, head_);
      const float p = x.probability(work_.split_lse_of(unit)[query % kRows]);
      const float delta = work_.terms_of(unit)[kRows + query % kRows];
      const float gain = scoring_.drops(query, key) ? 0.0F : work_.call.a.dropout.gain;
      weights[r][c] = p * gain;
      gradients[r][c] = p * (kOfBias ? 1.0F : x.derivative) * (gradients[r][c] * gain - delta);
    });
  }

 private:
  // Calls use(r, c, query, key, score) for each of the lane's products.
  template <Held kHeld, class Use>
  FA_DEVICE void for_each_score(const ThreadTile& products, const Use& use) const {
    constexpr bool kByQuery = kHeld == Held::kQueries;
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const Range rows = kByQuery ? queries_ : keys_;
      const int row = rows.begin + own_row(r);
      Range visible{0, 0};
      if (row < rows.end) visible = kByQuery ? sequence_.keys_of(row) : sequence_.queries_of(row);
#pragma unroll
      for (int c = 0; c < kLaneSpan; ++c) {
        const int column = (kByQuery ? keys_ : queries_).begin + own_column(c);
        const int query = kByQuery ? row : column;
        const int key = kByQuery ? column : row;
        use(r, c, query, key,
            visible.contains(column) ? scoring_.score(query, key, products[r][c]) : Score{});
      }
    }
  }

  FA_DEVICE Tokens of_queries(const Rows& t, int channels) const {
    return {t, batch_, sequence_.q_start + queries_.begin, queries_.size(), head_, channels};
  }

  FA_DEVICE Tokens of_keys(const Rows& t, int channels) const {
    const int head = head_ / work_.call.a.group();
    return {t, batch_, sequence_.k_start + keys_.begin, keys_.size(), head, channels};
  }

  const BackwardWork& work_;
  const Sequence& sequence_;
  const int batch_;
  const int head_;
  const Range queries_;
  const Range keys_;
  const Scoring scoring_;
  const KeyBits seen_;
};

}  // namespace flashattn::gpu::general
