// The main loop of fp32 forward and decoding: a block takes some rows through their keys.
#pragma once

#include "gpu/nvidia/dropout.cuh"
#include "gpu/nvidia/fp32/products.cuh"
#include "gpu/nvidia/fp32/scores.cuh"
#include "gpu/nvidia/fp32/shapes.h"
#include "gpu/nvidia/fp32/shown.cuh"
#include "gpu/nvidia/softmax.cuh"

namespace flashattn::gpu::nvidia::fp32 {

// QueryRows has the members of TileRows.
template <class QueryRows>
struct Job {
  Sequence sequence;
  QueryRows rows;
  int key_head;
  Range keys;
};

// Config has kShape, QueryRows, kEager and kMayDrop.
template <class Config>
struct AttendShared {
  static constexpr Shape kShape = Config::kShape;

  SplitTile<kShape.rows, kShape.head_size, kShape.threads()> q;
  SplitTile<kShape.columns, kShape.head_size, kShape.threads()> k;
  SplitTile<kShape.columns, kShape.head_size, kShape.threads()> v;
  Job<typename Config::QueryRows> job;
  ShownSteps<kShape.columns> shown;  // only if the call has tables
};

template <class Config>
class Attender {
 public:
  FA_DEVICE Attender(const Attention& a, AttendShared<Config>& shared)
      : a_(a), shared_(shared), job_(shared.job), first_row_(warp_index() * kShape.warp_rows()) {}

  // While keys are multiplied their values are on the way, and while those are, the next keys. At
  // the price of two more barriers, a kEager kernel always has both on the way.
  FA_DEVICE void attend() {
    clear(out_);
    const Range keys = job_.keys;
    if (a_.ranges && job_.sequence.k_len > 0) patch().check_ranges(a_);
    if (keys.size() == 0) return;
    // Dropout draws for aligned squares.
    int key = Config::kMayDrop ? keys.begin / 16 * 16 : keys.begin;
    if (a_.has_tables()) shared_.shown.template find<Across::kKeys>(a_, patch(), key);
    key = shown_from(key);
    if (key >= keys.end) return;
    fetch_queries();
    fetch_keys(key);
    if (kEager) fetch_values(key);
    // The keys whose products are their scores.
    const Range plain = a_.is_featured() ? Range{0, 0} : keys_of_all_rows();
    await_copies<kEager>();
    Filler(shared_.q).split(a_.scale);
    while (key < keys.end) {
      const int next = shown_from(key + kKeys);
      await_copies<kEager>();
      Filler(shared_.k).split(1, a_.k.type);
      __syncthreads();
      if (!kEager) fetch_values(key);
      Scores scores[kSlabs];
      if (has_rows())
        multiply_rows<Across::kKeys>(scores, shared_.q, first_row_, shared_.k, a_.head_size);
      if (kEager) {
        __syncthreads();
        fetch_keys(next);
      }
      await_copies<kEager>();
      Filler(shared_.v).split(1, a_.v.type);
      __syncthreads();
      if (!kEager) fetch_keys(next);
      if (has_rows()) {
        weigh(scores, key, key < plain.begin || plain.end < key + kKeys);
        add_weighted(out_, scores, shared_.v, a_.value_size);
      }
      if (kEager) {
        __syncthreads();
        fetch_values(next);
      }
      key = next;
    }
  }

  // Calls use(row, state, store) for each of the lane's rows that exist. store(to, factor) writes
  // the lane's channels of it, normalised over the keys.
  template <class Use>
  FA_DEVICE void for_each_row(const Use& use) {
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const SoftmaxState state = softmax_[i / 2].state(i % 2);
      const int row = first_row_ + fragment_row(i);
      if (row >= job_.rows.count) continue;
      use(row, state, [&](float* to, float factor) {
        store_sums(out_[i / 2], i % 2, factor * state.normaliser(), to, a_.value_size);
      });
    }
  }

  // For rows that have been through all their keys.
  FA_DEVICE void store_results() {
    for_each_row([&](int row, SoftmaxState state, const auto& store) {
      const int b = job_.rows.batch;
      const int token = job_.rows.token(row);
      const int head = job_.rows.head(row);
      const RowEpilogue epilogue(a_, head, state);
      store(a_.out.row<float>(b, token, head), epilogue.key_weight * a_.dropout.gain);
      epilogue.store(threadIdx.x % 4 == 0, a_, b, token, head);
    });
  }

  // Likewise for rows whose keys the blocks of a cluster have divided. Their partial results take
  // the place of the tiles.
  template <class Results>
  FA_DEVICE void merge_results(const Divisor& parts) {
    static_assert(kSlabs == 1 && sizeof(Results) <= offsetof(AttendShared<Config>, job));
    Results& results = *dynamic_shared<Results>();
    __syncthreads();
#pragma unroll
    for (int r = 0; r < 2; ++r) results.write(r, softmax_[0].state(r), out_[0]);
    const auto& rows = job_.rows;
    results.merge(rows.count, 1, parts, [&](bool wanted, int row, int channel, auto& merged) {
      merged.finish(wanted && channel == 0, a_, rows.batch, rows.token(row), rows.head(row));
      if (!wanted || channel >= a_.value_size) return;
      const float* const x = merged.out;
      auto* const to = reinterpret_cast<float4*>(
          a_.out.row<float>(rows.batch, rows.token(row), rows.head(row)) + channel);
      to[0] = {x[0], x[1], x[2], x[3]};
      to[1] = {x[4], x[5], x[6], x[7]};
    });
  }

 private:
  static constexpr Shape kShape = Config::kShape;
  static constexpr int kSlabs = kShape.slabs;
  static constexpr int kKeys = kShape.columns;
  static constexpr int kSize = kShape.head_size;
  static constexpr bool kEager = Config::kEager;
  static constexpr float kSlack = 4;  // of lazy rescaling

  using Scores = Fragment<kKeys>;

  FA_DEVICE bool has_rows() const { return kShape.teams() == 1 || first_row_ < kShape.rows; }

  // Rows past the last repeat it.
  FA_DEVICE int existing(int row) const { return lesser(row, job_.rows.count - 1); }
  FA_DEVICE int query_of(int row) const {
    return job_.rows.token(existing(row)) - job_.sequence.q_start;
  }

  FA_DEVICE Patch patch() const {
    const int last = job_.rows.count - 1;
    return {job_.rows.batch,
            {job_.rows.head(0), job_.rows.head(last) + 1},
            {query_of(0), query_of(last) + 1},
            job_.keys};
  }

  FA_DEVICE int shown_from(int key) const {
    return a_.has_tables() ? shared_.shown.from(key) : key;
  }

  FA_DEVICE Range keys_of_all_rows() const {
    const Range queries{query_of(first_row_), query_of(first_row_ + kShape.warp_rows() - 1) + 1};
    return overlap(job_.sequence.keys_of_all(queries), job_.keys);
  }

  FA_DEVICE void fetch_queries() {
    const auto& rows = job_.rows;
    Filler(shared_.q).fetch(Type::kFp32, {0, rows.count}, a_.head_size, [&](int row) {
      return a_.q.row<const float>(rows.batch, rows.token(row), rows.head(row));
    });
  }

  FA_DEVICE void fetch_keys(int first) { fetch(shared_.k, a_.k, a_.head_size, first); }
  FA_DEVICE void fetch_values(int first) { fetch(shared_.v, a_.v, a_.value_size, first); }

  template <class Target>
  FA_DEVICE void fetch(Target& tile, const Rows& t, int channels, int first_key) const {
    const Range rows{job_.keys.begin - first_key, job_.keys.end - first_key};
    if (rows.end > 0) {
      Filler(tile).fetch(t.type, rows, channels, [&](int row) {
        const int b = job_.rows.batch;
        const int token = job_.sequence.k_start + first_key + row;
        const Slot slot = a_.pages.slot(b, token);
        return static_cast<const uint8_t*>(t.data) +
               (t.offset(slot.page, slot.token, job_.key_head) << (t.type == Type::kFp32 ? 2 : 1));
      });
    }
    commit_copies();
  }

  // Turns products into weights.
  FA_DEVICE void weigh(Scores (&scores)[kSlabs], int first_key, bool needs_modifying) {
    const auto modify_slab = [&](int slab, Scores& products) {
      const auto place = [&](int r) {
        const int row = existing(first_row_ + fragment_row(2 * slab + r));
        return RowPlace{job_.rows.batch, job_.rows.head(row), query_of(row), first_key,
                        overlap(job_.sequence.keys_of(query_of(row)), job_.keys)};
      };
      modify<Across::kKeys>(products, a_, job_.sequence, {place(0), place(1)}, [](int, float) {});
    };
    const auto drop = [&](int slab, Scores& weights) {
      drop_weights(weights, a_.dropout, a_.dropout.nonce(job_.rows.batch, job_.rows.head(0)),
                   query_of(first_row_ + slab * kWarpRows), first_key);
    };
    if (needs_modifying) for_each_slab(modify_slab, scores);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Rescale rescale =
          softmax_[slab].absorb_lazily(scores[slab], a_.row_max.data != nullptr ? 0 : kSlack);
      if (rescale.is_needed()) rescale.apply(out_[slab]);
    }
    if (Config::kMayDrop && a_.dropout) for_each_slab(drop, scores);
  }

  const Attention& a_;
  AttendShared<Config>& shared_;
  const Job<typename Config::QueryRows>& job_;
  const int first_row_;  // of the warp
  SoftmaxIn<Units::kNatural> softmax_[kSlabs];
  Fragment<kSize> out_[kSlabs];
};

}  // namespace flashattn::gpu::nvidia::fp32
