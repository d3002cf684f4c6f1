// The score modifiers (gpu/math/modifiers.cuh) on a fragment.
#pragma once

#include "gpu/math/epilogue.cuh"
#include "gpu/math/modifiers.cuh"
#include "gpu/nvidia/fragment.cuh"

namespace flashattn::gpu::nvidia {

// ALiBi for one query. A row that is n queries later is the same with its keys n earlier. Only the
// distance counts, so backward swaps the roles of query and keys.
struct Alibi {
  float slope;
  int64_t position;

  template <Units kUnits>
  FA_DEVICE static Alibi of(const Attention& a, const Sequence& s, int query, int head) {
    return {a.alibi ? a.alibi[head] * kUnitFactor<kUnits> : 0.0F,
            query + diagonal_of(a, s.q_len, s.k_len)};
  }

  // The fragment's first column is `first_key`.
  template <int kColumns>
  FA_DEVICE void apply(Fragment<kColumns>& scores, int r, int first_key) const {
    const auto ahead = static_cast<float>(position - (first_key + 2 * (lane_index() % 4)));
#pragma unroll
    for (int i = 0; i < scores.kPerRow; ++i) {
      scores.at(r, i) =
          add_alibi(scores.at(r, i), slope, ahead - static_cast<float>(i / 2 * 8 + i % 2));
    }
  }
};

// Scales and soft-caps row r. `factor` scales its products to natural units.
template <Units kUnits, int kColumns>
FA_DEVICE void scale_and_cap(Fragment<kColumns>& products, int r, float factor, float softcap) {
  const Softcap cap(factor, softcap);
#pragma unroll
  for (int i = 0; i < products.kPerRow; ++i) {
    products.at(r, i) = cap.score_of<kUnits>(products.at(r, i));
  }
}

// Applies any softcap up to its tanh, and returns the factor that is still to be applied.
template <Units kUnits, int kColumns>
FA_DEVICE float apply_cap(Fragment<kColumns>& products, const Attention& a, float scale_log2) {
  if (!(a.softcap > 0)) return kUnits == Units::kBase2 ? scale_log2 : a.scale;
  const Softcap cap(a.scale, a.softcap);
#pragma unroll
  for (int i = 0; i < 2 * products.kPerRow; ++i) products.x[i] = cap.tanh_of(products.x[i]);
  return cap.bound<kUnits>();
}

// Forward has queries in a fragment's rows and keys in its columns, and backward the reverse.
enum class Across { kKeys, kQueries };

// Where a fragment's row lies in bias and mask. Tokens count from their sequence's first.
struct RowPlace {
  int batch;
  int head;
  int row;
  int first_column;
  Range visible;  // the columns that the band leaves; no others are read
};

// `combine` for rows that are all visible, and whose pairs of elements are aligned. Returns false,
// and does nothing, if the warp has any other.
template <class Element, int kRows, int kColumns, class Place, class Change>
FA_DEVICE bool combine_pairs(Fragment<kColumns>& scores, const Rows& tensor, const Place& place,
                             const Change& change) {
  struct alignas(2 * sizeof(Element)) Pair {
    Element first, second;
  };
  const Pair* pairs[kRows];
  bool suits = tensor.channel_stride == 1;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const RowPlace at = place(r);
    pairs[r] = reinterpret_cast<const Pair*>(tensor.row<const Element>(at.batch, at.row, at.head) +
                                             at.first_column) +
               lane_index() % 4;
    suits &= at.visible.begin <= at.first_column && at.first_column + kColumns <= at.visible.end &&
             reinterpret_cast<uintptr_t>(pairs[r]) % sizeof(Pair) == 0;
  }
  if (!all_lanes(suits)) return false;
#pragma unroll
  for (int group = 0; group < kColumns / 8; ++group) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const Pair pair = pairs[r][4 * group];
      scores.at(r, 2 * group) = change(scores.at(r, 2 * group), pair.first);
      scores.at(r, 2 * group + 1) = change(scores.at(r, 2 * group + 1), pair.second);
    }
  }
  return true;
}

// Replaces each score x with change(x, its element of the tensor, or 0 if it is not visible).
// place(r) is the RowPlace of the lane's row r.
template <class Element, Across kAcross, int kRows, int kColumns, class Place, class Change>
FA_DEVICE void combine(Fragment<kColumns>& scores, const Rows& tensor, const Place& place,
                       const Change& change) {
  if constexpr (kAcross == Across::kKeys) {
    if (combine_pairs<Element, kRows>(scores, tensor, place, change)) return;
  }
  const int64_t down = kAcross == Across::kKeys ? tensor.token_stride : tensor.channel_stride;
  const int64_t step = kAcross == Across::kKeys ? tensor.channel_stride : tensor.token_stride;
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const RowPlace at = place(r);
    const uint32_t visible =
        scores.bits_of({at.visible.begin - at.first_column, at.visible.end - at.first_column});
    const Element* next = static_cast<const Element*>(tensor.data) +
                          tensor.offset(at.batch, 0, at.head) + at.row * down +
                          (at.first_column + 2 * (lane_index() % 4)) * step;
#pragma unroll
    for (int i = 0; i < scores.kPerRow; ++i) {
      scores.at(r, i) = change(scores.at(r, i), load_if((visible & (1U << i)) != 0, next));
      next += i % 2 == 0 ? step : 7 * step;
    }
  }
}

// The `combine` for apply_tables: the lane's first kRows rows, from tables with any strides.
template <Across kAcross, int kRows = 2, int kColumns, class Place>
FA_DEVICE auto combine_with(Fragment<kColumns>& scores, const Place& place) {
  return [&](auto element, const Rows& table, const auto& change) {
    combine<decltype(element), kAcross, kRows>(scores, table, place, change);
  };
}

// Scales products from a column on, and adds a bias that has been read as a fragment.
template <Type kType, int kColumns, int kWidth>
FA_DEVICE void add_bias(Fragment<kColumns>& scores, int column, float factor,
                        const PackedFragment<kWidth>& bias) {
#pragma unroll
  for (int i = 0; i < kWidth / 2; ++i) {
    float& x = scores.x[column / 2 + i];
    x = fmaf(x, factor, unpack<kType>(bias.x[i / 2] >> (i % 2 * 16)));
  }
}

}  // namespace flashattn::gpu::nvidia
