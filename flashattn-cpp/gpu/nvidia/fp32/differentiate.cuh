// The main loop of fp32 backward. A block holds either queries, and sums dq, or keys, and sums dk
// and dv. Both kinds compute the scores, so no sum needs atomics and results always repeat.
#pragma once

#include "gpu/kernels/backward/work.h"
#include "gpu/nvidia/cluster.cuh"
#include "gpu/nvidia/dropout.cuh"
#include "gpu/nvidia/fp32/products.cuh"
#include "gpu/nvidia/fp32/scores.cuh"
#include "gpu/nvidia/fp32/shapes.h"
#include "gpu/nvidia/fp32/shown.cuh"
#include "gpu/nvidia/softmax.cuh"

namespace flashattn::gpu::nvidia::fp32 {

// Tokens count from their sequence's first.
struct BackwardJob {
  Sequence sequence;
  int batch;
  int key_head;
  Range heads;
  Range rows;     // that exist
  Range columns;  // that any of them sees
};

// A token's two rows: that of q or k, and that of d_out or v.
template <int kRows, int kSize, int kThreads>
struct TokenTiles {
  SplitTile<kRows, kSize, kThreads> scoring;
  SplitTile<kRows, kSize, kThreads> mixing;
};

// Config has kShape and kAcross.
template <class Config>
struct BackwardShared {
  static constexpr Shape kShape = Config::kShape;
  static constexpr int kQueries = Config::kAcross == Across::kKeys ? kShape.rows : kShape.columns;

  TokenTiles<kShape.rows, kShape.head_size, kShape.threads()> held;
  TokenTiles<kShape.columns, kShape.head_size, kShape.threads()> streamed;
  SplitLse lse[kQueries];
  float delta[kQueries];
  BackwardJob job;
  ShownSteps<kShape.columns> shown;  // only if the call has tables
};

template <class Config>
class Differentiator {
 public:
  FA_DEVICE Differentiator(const BackwardWork& work, BackwardShared<Config>& shared)
      : work_(work),
        a_(work.call.a),
        shared_(shared),
        job_(shared.job),
        first_row_(warp_index() * kShape.warp_rows() % kShape.rows),
        first_channel_(
            kShape.teams() == 1 ? 0 : warp_index() * kShape.warp_rows() / kShape.rows * kWidth) {}

  // Each streamed tile is on the way while the one before it is multiplied. The tile of q stands
  // for the scale times q.
  FA_DEVICE void differentiate() {
    clear(scoring_sums_);
    clear(mixing_sums_);
    if (kHoldsQueries && a_.ranges && job_.sequence.k_len > 0) patch().check_ranges(a_);
    if (job_.columns.size() == 0) return;
    if (a_.has_tables()) shared_.shown.template find<kAcross>(a_, patch(), first_column());
    Step step{job_.heads.begin, shown_from(first_column())};
    if (step.column >= job_.columns.end) return;
    fetch_held<false>();
    fetch_held<true>();
    if (kHoldsQueries) fetch_terms(step.head, job_.rows.begin);
    fetch_streamed<true>(step);
    await_own_copies();
    Filler(shared_.held.scoring).split(kHoldsQueries ? a_.scale : 1.0F);
    Filler(shared_.held.mixing).split();
    while (step.head < job_.heads.end) {
      await_own_copies();
      Filler(shared_.streamed.mixing).split();
      __syncthreads();
      fetch_streamed<false>(step);
      if (!kHoldsQueries) fetch_terms(step.head, step.column);
      Scores gradients[kSlabs];
      multiply_rows<kAcross>(gradients, shared_.held.mixing, first_row_, shared_.streamed.mixing,
                             a_.value_size);
      await_own_copies();
      Filler(shared_.streamed.scoring).split(kHoldsQueries ? 1.0F : a_.scale);
      __syncthreads();
      const Step next = after(step);
      if (kHoldsQueries) fetch_streamed<true>(next);
      Scores weights[kSlabs];
      multiply_rows<kAcross>(weights, shared_.held.scoring, first_row_, shared_.streamed.scoring,
                             a_.head_size);
      weigh(weights, gradients, step);
      if constexpr (!kHoldsQueries) {
        add_weighted(mixing_sums_, weights, shared_.streamed.mixing, a_.value_size - first_channel_,
                     first_channel_);
        __syncthreads();
        fetch_streamed<true>(next);
      }
      add_weighted(scoring_sums_, gradients, shared_.streamed.scoring,
                   a_.head_size - first_channel_, first_channel_);
      step = next;
    }
  }

  // Adds the sums of a cluster's other blocks to those of the first, in order. They pass through
  // the place of the held tiles.
  FA_DEVICE void gather_sums(int parts) {
    constexpr int kQuads = kWidth / 8;
    static_assert(kSlabs == 1 && 2 * kQuads * kShape.threads() * 16 <= sizeof shared_.held);
    float4* const own = reinterpret_cast<float4*>(&shared_.held) + threadIdx.x;
    const auto for_each_quad = [&](const auto& use) {
#pragma unroll
      for (int i = 0; i < 2 * kQuads; ++i)
        use((i < kQuads ? scoring_sums_ : mixing_sums_)[0].x + i % kQuads * 4,
            i * kShape.threads());
    };
    __syncthreads();
    for_each_quad([&](const float* x, int at) { own[at] = {x[0], x[1], x[2], x[3]}; });
    sync_parts(parts);
#pragma unroll 1
    for (int part = 1; part < parts && own_part(parts) == 0; ++part) {
      const float4* const other = in_part(own, part, parts);
      for_each_quad([&](float* x, int at) {
        const float4 y = other[at];
        x[0] += y.x, x[1] += y.y, x[2] += y.z, x[3] += y.w;
      });
    }
    leave_parts(parts);
  }

  // Writes the gradients of the first `count` rows, which may include padding.
  FA_DEVICE void store(int count) {
    const Backward& call = work_.call;
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const int row = first_row_ + fragment_row(i);
      if (row >= count) continue;
      const int token = start_of(kHoldsQueries) + job_.rows.begin + row;
      const int head = kHoldsQueries ? job_.heads.begin : job_.key_head;
      const auto store_row = [&](auto& sums, float factor, const Rows& t, int channels) {
        store_sums(sums[i / 2], i % 2, factor,
                   t.row<float>(job_.batch, token, head) + first_channel_,
                   channels - first_channel_);
      };
      store_row(scoring_sums_, kHoldsQueries ? a_.scale : 1.0F, kHoldsQueries ? call.dq : call.dk,
                a_.head_size);
      if (!kHoldsQueries) store_row(mixing_sums_, 1, call.dv, a_.value_size);
    }
  }

  // Computes the softmax state of each held query, from the very scores that `differentiate` has.
  FA_DEVICE void measure(SoftmaxState* states) {
    static_assert(kHoldsQueries);
    SoftmaxIn<Units::kNatural> softmax[kSlabs];
    fetch_held<false>();
    await_own_copies();
    Filler(shared_.held.scoring).split(a_.scale);
    for (Step step{job_.heads.begin, first_column()}; step.column < job_.columns.end;
         step.column += kColumns) {
      fetch_streamed<false>(step);
      await_own_copies();
      Filler(shared_.streamed.scoring).split();
      __syncthreads();
      Scores scores[kSlabs];
      multiply_rows<kAcross>(scores, shared_.held.scoring, first_row_, shared_.streamed.scoring,
                             a_.head_size);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        make_scores(scores[slab], slab, step, [](int, float) {});
        softmax[slab].absorb(scores[slab]);
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const SoftmaxState state = softmax[i / 2].state(i % 2);
      if (threadIdx.x % 4 == 0 && first_channel_ == 0) states[first_row_ + fragment_row(i)] = state;
    }
  }

 private:
  static constexpr Shape kShape = Config::kShape;
  static constexpr Across kAcross = Config::kAcross;
  static constexpr bool kHoldsQueries = kAcross == Across::kKeys;
  static constexpr int kSlabs = kShape.slabs;
  static constexpr int kColumns = kShape.columns;
  static constexpr int kSize = kShape.head_size;
  static constexpr int kQueries = BackwardShared<Config>::kQueries;
  static constexpr int kWidth = kSize / kShape.teams();  // of a warp's sums
  static_assert(kQueries <= kShape.threads());

  using Scores = Fragment<kColumns>;

  struct Step {
    int head;
    int column;
  };

  // Steps are aligned, so the queries of each lie in one unit.
  FA_DEVICE int first_column() const { return job_.columns.begin / kColumns * kColumns; }

  FA_DEVICE Patch patch() const {
    return {job_.batch, job_.heads, kHoldsQueries ? job_.rows : job_.columns,
            kHoldsQueries ? job_.columns : job_.rows};
  }

  FA_DEVICE int shown_from(int column) const {
    return a_.has_tables() ? shared_.shown.from(column) : column;
  }

  FA_DEVICE Step after(Step step) const {
    const int column = shown_from(step.column + kColumns);
    if (column < job_.columns.end) return {step.head, column};
    return {step.head + 1, kHoldsQueries ? 0 : shown_from(first_column())};
  }

  FA_DEVICE int start_of(bool queries) const {
    return queries ? job_.sequence.q_start : job_.sequence.k_start;
  }

  // Row 0 is the token `first`, and only `tokens` are read.
  template <bool kOfQueries, bool kMixing, class Tiles>
  FA_DEVICE void fetch(Tiles& tiles, int head, int first, Range tokens) const {
    const Rows& t = kOfQueries ? (kMixing ? work_.call.d_out : a_.q) : (kMixing ? a_.v : a_.k);
    Filler(kMixing ? tiles.mixing : tiles.scoring)
        .fetch(t, job_.batch, kOfQueries ? head : job_.key_head, start_of(kOfQueries) + first,
               {tokens.begin - first, tokens.end - first}, kMixing ? a_.value_size : a_.head_size);
  }

  template <bool kMixing>
  FA_DEVICE void fetch_streamed(Step step) {
    if (step.head >= job_.heads.end) return;
    fetch<!kHoldsQueries, kMixing>(shared_.streamed, step.head, step.column, job_.columns);
  }

  template <bool kMixing>
  FA_DEVICE void fetch_held() {
    fetch<kHoldsQueries, kMixing>(shared_.held, job_.heads.begin, job_.rows.begin, job_.rows);
  }

  FA_DEVICE void fetch_terms(int head, int first_query) {
    if (threadIdx.x >= kQueries) return;
    const Pieces& blocks = work_.tiling.blocks;
    const int64_t unit = work_.unit(blocks.first(job_.batch) + first_query / blocks.size, head);
    const int row = first_query % blocks.size + static_cast<int>(threadIdx.x);
    copy_async<sizeof(SplitLse)>(&shared_.lse[threadIdx.x], work_.split_lse_of(unit) + row, true);
    copy_async<sizeof(float)>(&shared_.delta[threadIdx.x], work_.terms_of(unit) + blocks.size + row,
                              true);
  }

  // Where the terms of the query of a slab's element x[i] are.
  FA_DEVICE int query_at(int slab, int i) const {
    return kHoldsQueries ? first_row_ + slab * kWarpRows +
                               static_cast<int>(threadIdx.x % kLanes / 4) + i / 2 % 2 * 8
                         : column_of(i / 4 * 2 + i % 2);
  }

  // Whether any of the warp's scores differs from its product, or is hidden.
  FA_DEVICE bool needs_modifying(Step step) const {
    const int first = job_.rows.begin + first_row_;
    const Range rows{first, first + kShape.warp_rows()};
    if (a_.is_featured() || rows.end > job_.rows.end) return true;
    const Range seen =
        kHoldsQueries ? job_.sequence.keys_of_all(rows) : job_.sequence.queries_of_all(rows);
    return step.column < seen.begin || seen.end < step.column + kColumns;
  }

  template <class Capped>
  FA_DEVICE void make_scores(Scores& products, int slab, Step step, const Capped& capped) const {
    const Sequence& sequence = job_.sequence;
    const auto place = [&](int r) {
      const int row = job_.rows.begin + first_row_ + slab * kWarpRows + fragment_row(r);
      const Range seen = kHoldsQueries ? sequence.keys_of(row) : sequence.queries_of(row);
      return RowPlace{job_.batch, step.head, row, step.column,
                      row < job_.rows.end ? seen : Range{0, 0}};
    };
    modify<kAcross>(products, a_, sequence, {place(0), place(1)}, capped);
  }

  // Turns q . k into P after dropout, and d_out . v into the gradient of the scaled q . k.
  FA_DEVICE void weigh(Scores (&weights)[kSlabs], Scores (&gradients)[kSlabs], Step step) const {
    const Dropout& dropout = a_.dropout;
    // The mask is drawn twice, because ptxas 12.9 miscompiles the code that packs it into bits.
    const auto drop = [&](int slab, Scores& scores) {
      for_each_draw<kAcross, kColumns>(
          dropout, dropout.nonce(job_.batch, step.head),
          job_.rows.begin + first_row_ + slab * kWarpRows, step.column,
          [&](int i, bool keeps) { scores.x[i] = keeps ? scores.x[i] * dropout.gain : 0.0F; });
    };
    const auto modify_slab = [&](int slab, Scores& products, Scores& d) {
      make_scores(products, slab, step, [&](int i, float slope) { d.x[i] *= slope; });
      // The value of a hidden key may be NaN.
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) d.x[i] = products.x[i] == -kInfinity ? 0.0F : d.x[i];
    };
    if (dropout) for_each_slab(drop, gradients);
    for_each_element(
        [&](int slab, int i) { gradients[slab].x[i] -= shared_.delta[query_at(slab, i)]; });
    if (needs_modifying(step)) for_each_slab(modify_slab, weights, gradients);
    for_each_element([&](int slab, int i) {
      float& p = weights[slab].x[i];
      p = fast_exp2(shared_.lse[query_at(slab, i)].exponent(p) * kLog2E);
      gradients[slab].x[i] *= p;
    });
    if (!kHoldsQueries && dropout) for_each_slab(drop, weights);
  }

  template <class Use>
  FA_DEVICE static void for_each_element(const Use& use) {
#pragma unroll
    for (int n = 0; n < kSlabs * kColumns / 2; ++n) use(n / (kColumns / 2), n % (kColumns / 2));
  }

  const BackwardWork& work_;
  const Attention& a_;
  BackwardShared<Config>& shared_;
  const BackwardJob& job_;
  const int first_row_;                    // of the warp, in the held tile
  const int first_channel_;                // of its sums
  Fragment<kWidth> scoring_sums_[kSlabs];  // dq or dk
  Fragment<kWidth> mixing_sums_[kSlabs];   // dv
};

}  // namespace flashattn::gpu::nvidia::fp32
