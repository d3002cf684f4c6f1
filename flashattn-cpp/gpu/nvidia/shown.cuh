// Applies a call's mask and ranges to a fragment, from words of 32 keys. Reading the words is a
// step of its own, so that it can overlap the product.
#pragma once

#include "gpu/math/visibility.cuh"
#include "gpu/nvidia/fragment.cuh"

namespace flashattn::gpu::nvidia {

// Brings an element of a bias into L1.
FA_DEVICE void prefetch_element(const Rows& table, int b, int head, int query, int key) {
  const int64_t byte = table_offset(table, b, head, query, key) * bytes_of(table.type);
  asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const uint8_t*>(table.data) + byte));
}

// Where one head of a sequence lies in the tables that hide keys. Each is null if it is not needed.
struct TableRows {
  const uint32_t* mask;
  const int32_t* ranges;
  const uint32_t* seen;
  int last_query;

  // A bias of -inf does not hide a product that is NaN. So unless the keys that no query sees are
  // loaded as zeros, they are hidden here.
  FA_DEVICE static TableRows of(const Attention& a, const Sequence& s, int b, int head,
                                bool zeroes_unseen = false) {
    const Survey& survey = a.survey;
    return {a.mask.data != nullptr ? &survey.mask_word(b, head, 0, 0) : nullptr,
            a.ranges ? a.ranges.row(b, head, 0).bounds : nullptr,
            a.bias.data != nullptr && !zeroes_unseen ? survey.seen_words(b, head / survey.group)
                                                     : nullptr,
            s.q_len - 1};
  }

  // For each query, the 32 keys from `key` on that it sees. `key` is a multiple of 32, in a span
  // that has keys. Past the sequence's ends, the band overrules the bits.
  template <int kCount>
  FA_DEVICE void read(const Attention& a, const int (&queries)[kCount], uint32_t key,
                      uint32_t (&words)[kCount]) const {
    uint32_t rows[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      rows[i] = lesser(queries[i], last_query);
      words[i] = kAllLanes;
    }
    // With only a mask, nothing here waits for the loads.
    if (a.mask.data != nullptr) {
      const Rows& bits = a.survey.mask_bits;
      const uint32_t* first = mask + key / Survey::kSpan * bits.channel_stride + key / 32 % 4;
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        words[i] = first[rows[i] * static_cast<uint32_t>(bits.token_stride)];
    }
    if (a.ranges) narrow_to_ranges(a.ranges, rows, key, words);
    if (a.bias.data != nullptr) {
      const uint32_t word = load_if(seen != nullptr, seen + key / 32);
#pragma unroll
      for (uint32_t& own : words) own &= seen != nullptr ? word : kAllLanes;
    }
  }

 private:
  template <int kCount>
  FA_DEVICE void narrow_to_ranges(const KeyRanges& table, const uint32_t (&rows)[kCount], int key,
                                  uint32_t (&words)[kCount]) const {
    RangeWord own[kCount];
#pragma unroll 1
    for (int n = 0; n < table.count; ++n) {
      const int32_t* first = ranges + n * table.begins.channel_stride;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int32_t* bounds = first + rows[i] * table.begins.token_stride;
        own[i].add({bounds[0], bounds[table.end_stride]}, key);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) words[i] &= own[i].bits();
  }
};

// For a fragment with queries in its rows. The four lanes of a row hold a word of it each.
template <int kColumns>
struct ShownKeys {
  static_assert(kColumns % 32 == 0 && kColumns <= 128);

  uint32_t words[2];

  // For consecutive queries. `first_key` is a multiple of kColumns.
  FA_DEVICE void read(const Attention& a, const TableRows& tables, int first_query, int first_key) {
    const int query = first_query + fragment_row(0);
    tables.read(a, {query, query + 8}, own_key(first_key), words);
  }

  // Likewise for any query in the lane's row r.
  FA_DEVICE void read_row(int r, const Attention& a, const TableRows& tables, int query,
                          int first_key) {
    uint32_t word[1];
    tables.read(a, {query}, own_key(first_key), word);
    words[r] = word[0];
  }

  FA_DEVICE static int own_key(int first_key) {
    return first_key + lane_index() % (kColumns / 32) * 32;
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

  uint32_t words[kWords];

  // `first_key` is a multiple of 16.
  FA_DEVICE void read(const Attention& a, const TableRows& tables, int first_query, int first_key) {
    int queries[kWords];
#pragma unroll
    for (int w = 0; w < kWords; ++w)
      queries[w] = first_query + w * kLanes + lane_index() % kColumns;
    tables.read(a, queries, first_key & ~31, words);
  }

  FA_DEVICE void hide_others(Fragment<kColumns>& scores, int first_key) const {
    uint32_t keys[kWords];
    uint32_t common = kAllKeys;
#pragma unroll
    for (int w = 0; w < kWords; ++w) common &= keys[w] = words[w] >> (first_key & 16) & kAllKeys;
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
