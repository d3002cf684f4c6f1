// The score modifiers at fp32's accuracy. They give the same bits whichever side a kernel holds.
#pragma once

#include "gpu/nvidia/scores.cuh"

namespace flashattn::gpu::nvidia::fp32 {

// The column of a fragment that holds the lane's i-th element of a row.
FA_DEVICE int column_of(int i) { return i / 2 * 8 + static_cast<int>(threadIdx.x % 4 * 2) + i % 2; }

// Hides the scores of row r that lie in none of their query's ranges.
template <Across kAcross, int kColumns>
FA_DEVICE void keep_ranges(Fragment<kColumns>& scores, int r, const KeyRanges& ranges,
                           const RowPlace& at) {
  constexpr bool kIsQuery = kAcross == Across::kKeys;
  const uint32_t visible =
      scores.bits_of({at.visible.begin - at.first_column, at.visible.end - at.first_column});
  uint32_t kept = 0;
  uint32_t bad = 0;
#pragma unroll 1
  for (int n = 0; n < ranges.count; ++n) {
#pragma unroll
    for (int i = 0; i < scores.kPerRow; ++i) {
      const int column = at.first_column + column_of(i);
      const RangeRow row = ranges.row(at.batch, at.head, kIsQuery ? at.row : column);
      const bool exists = (kIsQuery ? visible : visible >> i & 1) != 0;
      const int32_t* bounds = row.bounds + n * row.range_stride;
      const uint32_t begin = load_if(exists, bounds);
      const uint32_t end = load_if(exists, bounds + row.end_stride);
      const uint32_t key = kIsQuery ? column : at.row;
      // By sign bits: ptxas 12.9 can miscompile the packing of comparisons.
      kept |= (~(key - begin) & (key - end)) >> 31 << i;
      bad |= (begin | end) >> 31 << i;
    }
  }
#pragma unroll
  for (int i = 0; i < scores.kPerRow; ++i) {
    if (((kept & ~bad) >> i & 1) == 0) scores.at(r, i) = -kInfinity;
  }
}

// Applies the options and the band to a slab's scaled products. `places` are those of the lane's
// two rows, and capped(i, d) is told the softcap's derivative at scores.x[i]. A hidden score
// becomes -inf even if it was NaN.
template <Across kAcross, int kColumns, class Capped>
FA_DEVICE void modify(Fragment<kColumns>& scores, const Attention& a, const Sequence& sequence,
                      const RowPlace (&places)[2], const Capped& capped) {
  const auto place = [&](int r) { return places[r]; };
  if (a.softcap > 0) {
    const float inverse = fast_divide(0.25F, 0.25F * a.softcap);
#pragma unroll
    for (int i = 0; i < 2 * scores.kPerRow; ++i) {
      const float t = tanhf(scores.x[i] * inverse);
      scores.x[i] = unfused_product(a.softcap, t);
      capped(i, Softcap::derivative_at(t));
    }
  }
  if (a.alibi) {
    const int64_t diagonal = diagonal_of(a, sequence.q_len, sequence.k_len);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowPlace at = place(r);
      const Alibi alibi{a.alibi[at.head],
                        at.row + (kAcross == Across::kKeys ? diagonal : -diagonal)};
      alibi.apply(scores, r, at.first_column);
    }
  }
  if (a.bias.data != nullptr) {
    combine<uint32_t, kAcross, 2>(scores, a.bias, place, [](float x, uint32_t bits) {
      const auto bias = bit_cast<float>(bits);
      return bias == -kInfinity ? bias : x + bias;
    });
  }
  if (a.mask.data != nullptr) {
    combine<uint8_t, kAcross, 2>(scores, a.mask, place,
                                 [](float x, uint32_t seen) { return seen != 0 ? x : -kInfinity; });
  }
  if (a.ranges) {
#pragma unroll
    for (int r = 0; r < 2; ++r) keep_ranges<kAcross>(scores, r, a.ranges, place(r));
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const RowPlace at = place(r);
    scores.keep_columns(r, {at.visible.begin - at.first_column, at.visible.end - at.first_column});
  }
}

// Calls use(slab, its element of each array). The slabs take turns in the registers of the first,
// so that there is one copy of the code for options, which would otherwise be most of a kernel.
template <int kSlabs, class Use, class... Elements>
FA_DEVICE void for_each_slab(const Use& use, Elements (&... arrays)[kSlabs]) {
  static_assert(kSlabs <= 2);
  const auto swap_ends = [](auto& array) {
    const auto first = array[0];
    array[0] = array[kSlabs - 1];
    array[kSlabs - 1] = first;
  };
#pragma unroll 1
  for (int slab = 0; slab < kSlabs; ++slab) {
    use(slab, arrays[0]...);
    (swap_ends(arrays), ...);
  }
}

}  // namespace flashattn::gpu::nvidia::fp32
