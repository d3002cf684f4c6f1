// The main loop of fp32 forward and decoding: a block takes some rows through their keys.
#pragma once

#include "gpu/nvidia/dropout.cuh"
#include "gpu/nvidia/fp32/products.cuh"
#include "gpu/nvidia/fp32/scores.cuh"
#include "gpu/nvidia/fp32/shapes.h"
#include "gpu/nvidia/fp32/shown.cuh"
#include "gpu/nvidia/softmax.cuh"

namespace flashattn::gpu::nvidia::fp32 {

// QueryRows has the members of TileRows. All of its rows read one key head.
template <class QueryRows>
struct Job {
  Sequence sequence;
  QueryRows rows;
  Range keys;
};

// Config has kShape, QueryRows, kEager and kMayDrop; and kFeatured, without which there are no options on
// scores, no pages and no 16-bit keys.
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
      : a_(a),
        shared_(shared),
        job_(shared.job),
        first_row_(warp_index() * kShape.warp_rows()),
        key_head_(job_.rows.head(0) / a.group()) {}

  // While keys are multiplied their values are on the way, and while those are, the next keys. At
  // the price of two more barriers, a kEager kernel always has both on the way.
  FA_DEVICE void attend() {
    clear(out_);
    const Range keys = job_.keys;
    if (Config::kFeatured && a_.ranges && job_.sequence.k_len > 0) patch().check_ranges(a_);
    if (keys.size() == 0) return;
    // Dropout draws for aligned squares.
    int key = Config::kMayDrop ? keys.begin / 16 * 16 : keys.begin;
    if (has_tables()) shared_.shown.template find<Across::kKeys>(a_, patch(), key);
    key = shown_from(key);
    if (key >= keys.end) return;
    fetch_queries();
    fetch_keys(key);
    if (kEager) fetch_values(key);
    const Range unmasked = keys_of_all_rows();
    await_copies<kEager>();
    Filler(shared_.q).split(a_.scale);
    while (key < keys.end) {
      const int next = shown_from(key + kKeys);
      await_copies<kEager>();
      Filler(shared_.k).split(1, type_of(a_.k));
      __syncthreads();
      if (!kEager) fetch_values(key);
      Fragment<kKeys> scores[kSlabs];
      if (has_rows()) multiply_rows<Across::kKeys>(scores, shared_.q, first_row_, shared_.k);
      if (kEager) {
        __syncthreads();
        fetch_keys(next);
      }
      await_copies<kEager>();
      Filler(shared_.v).split(1, type_of(a_.v));
      __syncthreads();
      if (!kEager) fetch_keys(next);
      if (has_rows()) {
        weigh(scores, key, key < unmasked.begin || unmasked.end < key + kKeys);
        add_weighted(out_, scores, shared_.v);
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

 private:
  static constexpr Shape kShape = Config::kShape;
  static constexpr int kSlabs = kShape.slabs;
  static constexpr int kKeys = kShape.columns;
  static constexpr int kSize = kShape.head_size;
  static constexpr bool kEager = Config::kEager;
  static constexpr float kSlack = 4;  // of lazy rescaling

  FA_DEVICE bool has_rows() const {
    return kShape.warps * kShape.warp_rows() == kShape.rows || first_row_ < kShape.rows;
  }

  // Rows past the last repeat it.
  FA_DEVICE int existing(int row) const { return lesser(row, job_.rows.count - 1); }
  FA_DEVICE int query_of(int row) const {
    return job_.rows.token(existing(row)) - job_.sequence.q_start;
  }

  FA_DEVICE Patch patch() const {
    const int last = job_.rows.count - 1;
    return {job_.rows.batch, {job_.rows.head(0), job_.rows.head(last) + 1}, {query_of(0), query_of(last) + 1}, job_.keys};
  }

  FA_DEVICE bool has_tables() const { return Config::kFeatured && a_.has_tables(); }
  FA_DEVICE int shown_from(int key) const { return has_tables() ? shared_.shown.from(key) : key; }

  FA_DEVICE Range keys_of_all_rows() const {
    const Range queries{query_of(first_row_), query_of(first_row_ + kShape.warp_rows() - 1) + 1};
    return overlap(job_.sequence.keys_of_all(queries), job_.keys);
  }

  FA_DEVICE static Type type_of(const Rows& t) { return Config::kFeatured ? t.type : Type::kFp32; }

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
      Filler(tile).fetch(type_of(t), rows, channels, [&](int row) {
        const int b = job_.rows.batch;
        const int token = job_.sequence.k_start + first_key + row;
        const Slot slot = Config::kFeatured ? a_.pages.slot(b, token) : Slot{b, token};
        return static_cast<const uint8_t*>(t.data) +
               (t.offset(slot.page, slot.token, key_head_) << (type_of(t) == Type::kFp32 ? 2 : 1));
      });
    }
    commit_copies();
  }

  // Turns products into weights.
  FA_DEVICE void weigh(Fragment<kKeys> (&scores)[kSlabs], int first_key, bool is_masked) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int first_row = first_row_ + slab * kWarpRows;
      const auto place = [&](int r) {
        const int row = existing(first_row + fragment_row(r));
        return RowPlace{job_.rows.batch, job_.rows.head(row), query_of(row), first_key,
                        overlap(job_.sequence.keys_of(query_of(row)), job_.keys)};
      };
      if constexpr (Config::kFeatured) {
        modify<Across::kKeys>(scores[slab], a_, job_.sequence, place, [](int, float) {});
      }
      if (is_masked) keep_visible(scores[slab], place);
      const Rescale rescale =
          softmax_[slab].absorb_lazily(scores[slab], a_.row_max.data != nullptr ? 0 : kSlack);
      if (rescale.is_needed()) rescale.apply(out_[slab]);
      if (Config::kMayDrop && a_.dropout) {
        drop_weights(scores[slab], a_.dropout, a_.dropout.nonce(job_.rows.batch, job_.rows.head(0)),
                     query_of(first_row), first_key);
      }
    }
  }

  const Attention& a_;
  AttendShared<Config>& shared_;
  const Job<typename Config::QueryRows>& job_;
  const int first_row_;  // of the warp
  const int key_head_;
  SoftmaxIn<Units::kNatural> softmax_[kSlabs];
  Fragment<kSize> out_[kSlabs];
};

}  // namespace flashattn::gpu::nvidia::fp32
