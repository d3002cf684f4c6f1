// A mask, a bias and ranges, read where the caller has them. No survey has found the keys that may
// hold NaN, so a warp hides those itself.
#pragma once

#include "gpu/nvidia/scores.cuh"
#include "gpu/nvidia/shown.cuh"
#include "gpu/nvidia/tile.cuh"

namespace flashattn::gpu::nvidia {

// Where a fragment's scores lie in tables whose keys are contiguous.
struct TablePlace {
  const Sequence& sequence;
  int batch;
  int head;
  int first_query;
  int first_key;

  // Queries past the last repeat it.
  template <class Element>
  FA_DEVICE const Element* at(const Rows& table, int query, int key) const {
    return table.row<const Element>(batch, lesser(first_query + query, sequence.q_len - 1), head) +
           (first_key + key);
  }
};

// Calls use(score, its element of the table, or 0 past the last key), with keys in the columns.
template <class Element, int kColumns, class Use>
FA_DEVICE void read_across_keys(Fragment<kColumns>& scores, const Rows& table,
                                const TablePlace& place, const Use& use) {
  struct alignas(2 * sizeof(Element)) Pair {
    Element first, second;
  };
  const int own = lane_index() % 4 * 2;
  const int keys = place.sequence.k_len - place.first_key;
  const Element* const rows[] = {place.at<Element>(table, fragment_row(0), own),
                                 place.at<Element>(table, fragment_row(1), own)};
  const uintptr_t both =
      reinterpret_cast<uintptr_t>(rows[0]) | reinterpret_cast<uintptr_t>(rows[1]);
  if (all_lanes(both % sizeof(Pair) == 0 && keys >= kColumns)) {
#pragma unroll
    for (int i = 0; i < scores.kPerRow; i += 2) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const Pair pair = *reinterpret_cast<const Pair*>(rows[r] + 4 * i);
        use(scores.at(r, i), pair.first);
        use(scores.at(r, i + 1), pair.second);
      }
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < scores.kPerRow; ++i) {
    const int column = i / 2 * 8 + i % 2;
#pragma unroll
    for (int r = 0; r < 2; ++r)
      use(scores.at(r, i), load_if(column < keys - own, rows[r] + column));
  }
}

// Likewise with keys in the rows.
template <class Element, int kColumns, class Use>
FA_DEVICE void read_across_queries(Fragment<kColumns>& scores, const Rows& table,
                                   const TablePlace& place, const Use& use) {
  const int keys = place.sequence.k_len - place.first_key - fragment_row(0);
#pragma unroll
  for (int i = 0; i < scores.kPerRow; ++i) {
    const Element* const own =
        place.at<Element>(table, i / 2 * 8 + lane_index() % 4 * 2 + i % 2, fragment_row(0));
#pragma unroll
    for (int r = 0; r < 2; ++r) use(scores.at(r, i), load_if(8 * r < keys, own + 8 * r));
  }
}

template <class Element, Across kAcross, int kColumns, class Use>
FA_DEVICE void read_table(Fragment<kColumns>& scores, const Rows& table, const TablePlace& place,
                          const Use& use) {
  if constexpr (kAcross == Across::kKeys) {
    read_across_keys<Element>(scores, table, place, use);
  } else {
    read_across_queries<Element>(scores, table, place, use);
  }
}

// A bias of -inf hides a score even if it was NaN.
template <Type kType, Across kAcross, int kColumns>
FA_DEVICE void add_table_bias(const Attention& a, Fragment<kColumns>& scores,
                              const TablePlace& place) {
  apply_bias<kType>(a, [&](auto element, const Rows& table, const auto& add) {
    read_table<decltype(element), kAcross>(scores, table, place, [&](float& x, uint32_t bits) {
      const float bias = add(-0.0F, bits);
      x = bias == -kInfinity ? bias : x + bias;
    });
  });
}

template <Across kAcross, int kColumns>
FA_DEVICE void keep_masked(const Attention& a, Fragment<kColumns>& scores,
                           const TablePlace& place) {
  if (a.mask.data == nullptr) return;
  read_table<uint8_t, kAcross>(scores, a.mask, place,
                               [](float& x, uint32_t seen) { x = seen != 0 ? x : -kInfinity; });
}

// The mask over 64 keys. One that all queries share, as for padding, becomes two words of bits.
class KeyMask {
 public:
  // Returns false if it is known to hide all the keys. The whole warp makes each call.
  FA_DEVICE bool read(const Attention& a, const TablePlace& place) {
    if (!is_shared(a)) return true;
    const int keys = place.sequence.k_len - place.first_key - lane_index();
    const uint8_t* const own = place.at<uint8_t>(a.mask, 0, lane_index());
    const uint32_t bytes[] = {load_if(keys > 0, own), load_if(keys > kLanes, own + kLanes)};
    const uint32_t words[] = {ballot(bytes[0] != 0), ballot(bytes[1] != 0)};
    word_ = lane_index() % 2 == 0 ? words[0] : words[1];
    return (words[0] | words[1]) != 0;
  }

  FA_DEVICE void hide_others(const Attention& a, Fragment<64>& scores,
                             const TablePlace& place) const {
    if (is_shared(a)) return ShownKeys<64>{{word_, word_}}.hide_others(scores);
    keep_masked<Across::kKeys>(a, scores, place);
  }

 private:
  FA_DEVICE static bool is_shared(const Attention& a) {
    return a.mask.data != nullptr && a.mask.token_stride == 0;
  }

  uint32_t word_ = 0;  // the lane's, as ShownKeys has it
};

// Hides the keys of the lane's row r that lie in none of its query's ranges, or all if one is bad.
template <int kColumns>
FA_DEVICE void keep_ranges(Fragment<kColumns>& scores, int r, const RangeRow& row, int first_key) {
  uint32_t kept = 0;
  int signs = 0;
#pragma unroll 1
  for (int i = 0; i < row.count; ++i) {
    const Range range = row.at(i);
    signs |= range.begin | range.end;
    kept |=
        scores.bits_of({greater(range.begin, 0) - first_key, greater(range.end, 0) - first_key});
  }
  if (signs < 0) kept = 0;
#pragma unroll
  for (int i = 0; i < scores.kPerRow; ++i) {
    if ((kept & (1U << i)) == 0) scores.at(r, i) = -kInfinity;
  }
}

// Which of the lane's columns have a weight other than 0 in any row of the warp. They are also the
// rows that the lane holds of the tile that the weights multiply.
template <int kColumns>
class WeightedColumns {
 public:
  static_assert(kColumns <= 128);

  FA_DEVICE explicit WeightedColumns(const PackedFragment<kColumns>& weights) {
    constexpr uint32_t kMagnitudes = 0x7FFF7FFF;
#pragma unroll
    for (int group = 0; group < kColumns / 8; ++group) {
      const uint32_t pair = (weights.at(0, group) | weights.at(1, group)) & kMagnitudes;
      bits_ |= ((pair + kMagnitudes) & ~kMagnitudes) >> (15 - group);
    }
#pragma unroll
    for (int apart = 4; apart < kLanes; apart *= 2) bits_ |= shuffle_xor(bits_, apart);
  }

  // The whole warp makes the call.
  FA_DEVICE bool are_all() const {
    return all_lanes(bits_ == ((1U << kColumns / 8) - 1) * 0x10001);
  }

  // The right side of that product, with zeros in the other rows, since 0 * NaN is NaN.
  template <class Right>
  FA_DEVICE auto only_of(const Right& tile) const {
    return [bits = bits_, tile](int index, int step) {
      Square square = tile(index, step);
#pragma unroll
      for (int i = 0; i < 4; ++i) square.x[i] &= (bits >> (2 * step + i % 2) & 0x10001) * 0xFFFF;
      return square;
    };
  }

 private:
  uint32_t bits_ =
      0;  // for each group of 8 columns, the first of the lane's pair; 16 up, the other
};

}  // namespace flashattn::gpu::nvidia
