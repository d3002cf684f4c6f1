// Applies a call's mask and ranges to a fragment, from words of 32 keys. Reading the words is a
// step of its own, so that it can overlap the product.
#pragma once

#include "gpu/math/visibility.cuh"
#include "gpu/nvidia/fragment.cuh"

namespace flashattn::gpu::nvidia {

// The 32 keys from a multiple of 32 on that the tables leave to a query. Past the end of the
// sequence, which has keys, it gives bits that the band overrules.
FA_DEVICE uint32_t shown_word(const Attention& a, const Sequence& s, int b, int head, int query,
                              int key) {
  key = lesser(key, (s.k_len - 1) & ~31);
  query = lesser(query, s.q_len - 1);
  // A bias of -inf does not hide a product that is NaN, so it takes the keys that are seen. With
  // one table, nothing here waits for the load.
  const bool has_mask = a.mask.data != nullptr;
  const uint32_t* seen = a.survey.seen_words(b, head / a.survey.group) + key / 32;
  uint32_t bits = *(has_mask ? &a.survey.mask_word(b, head, query, key) : seen);
  if (!has_one_table(a)) {
    bits &= *seen;
    if (a.ranges) bits &= word_of(a.ranges.row(b, head, query), key);
  }
  return bits;
}

// For a fragment with queries in its rows. The four lanes of a row hold a word of it each.
template <int kColumns>
struct ShownKeys {
  static_assert(kColumns % 32 == 0 && kColumns <= 128);

  uint32_t words[2];

  // For the lane's row r. `first_key` is a multiple of 32.
  FA_DEVICE void read(int r, const Attention& a, const Sequence& s, int b, int head, int query,
                      int first_key) {
    words[r] = shown_word(a, s, b, head, query, first_key + lane_index() % (kColumns / 32) * 32);
  }

  FA_DEVICE void hide_others(Fragment<kColumns>& scores) const {
    if (all_lanes((words[0] & words[1]) == kAllLanes)) return;
    const int shift = 2 * (lane_index() % 4);
#pragma unroll
    for (int w = 0; w < kColumns / 32; ++w) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const uint32_t bits = __shfl_sync(kAllLanes, words[r], w, 4) >> shift;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          if ((bits & (1U << (i / 2 * 8 + i % 2))) == 0) scores.at(r, 8 * w + i) = -kInfinity;
        }
      }
    }
  }
};

// For a fragment with keys in its rows. Of every 32 queries, each lane holds the bits of one.
template <int kColumns>
struct ShownQueries {
  static constexpr int kWords = ceil_div(kColumns, kLanes);
  static constexpr uint32_t kAllKeys = (1U << kWarpRows) - 1;

  uint32_t keys[kWords];

  // `first_key` is a multiple of 16.
  FA_DEVICE void read(const Attention& a, const Sequence& s, int b, int head, int first_query,
                      int first_key) {
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const int query = first_query + w * kLanes + lane_index() % kColumns;
      keys[w] = shown_word(a, s, b, head, query, first_key & ~31) >> (first_key & 16) & kAllKeys;
    }
  }

  FA_DEVICE void hide_others(Fragment<kColumns>& scores) const {
    uint32_t common = kAllKeys;
#pragma unroll
    for (const uint32_t word : keys) common &= word;
    if (all_lanes(common == kAllKeys)) return;
    const int lane = lane_index();
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const uint32_t pair = keys[w] | shuffle_xor(keys[w], 1) << kWarpRows;
#pragma unroll
      for (int group = 0; group < lesser(kColumns, kLanes) / 8; ++group) {
        const uint32_t bits = shuffle(pair, 8 * group + 2 * (lane % 4)) >> (lane / 4);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if ((bits & (1U << (i % 2 * kWarpRows + i / 2 * 8))) == 0)
            scores.at(i / 2, 8 * w + 2 * group + i % 2) = -kInfinity;
        }
      }
    }
  }
};

// Which rows of a block of keys any query sees. Loaders turn the others into zeros.
class SeenKeys {
 public:
  // All, if a kernel takes no tables. `first_key` is a multiple of the block's size.
  template <bool kMayHaveTables>
  FA_DEVICE static SeenKeys of(const Attention& a, int b, int key_head, int first_key) {
    SeenKeys seen;
    if (kMayHaveTables && a.survey) seen.words_ = a.survey.seen_words(b, key_head) + first_key / 32;
    return seen;
  }

  FA_DEVICE bool has(unsigned row) const {
    return words_ == nullptr || (words_[row / 32] >> (row % 32) & 1) != 0;
  }

  // Whether it has the first `rows` of kKeys. The whole warp makes the call.
  template <int kKeys>
  FA_DEVICE bool has_all(int rows) const {
    if (words_ == nullptr) return true;
    const int word = lane_index() % (kKeys / 32);
    return all_lanes((word_of(Range{0, rows}, 32 * word) & ~words_[word]) == 0);
  }

  // Has a TileLoader copy those of the first `rows` from `first` on.
  template <class Loader>
  FA_DEVICE void load(const Loader& loader, const uint16_t* first, int64_t row_stride,
                      int rows) const {
    loader.template gather</*kMaySkip=*/true>(
        {0, rows}, [&](int row) { return has(row) ? first + row * row_stride : nullptr; });
  }

 private:
  const uint32_t* words_ = nullptr;
};

}  // namespace flashattn::gpu::nvidia
