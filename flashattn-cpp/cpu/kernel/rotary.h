// Rotary embedding of a token's rows, with the results of common/append.h.
#pragma once

#include "common/append.h"
#include "cpu/kernel/dequantise.h"

namespace flashattn::cpu::FA_TARGET {

// A vector's numbers in fp64, where the product of two fp32 numbers is exact.
struct Doubles {
  using Half = double __attribute__((vector_size(sizeof(Floats))));

  Half low;
  Half high;

#if FA_LANES == 16
  static FA_INLINE Doubles of(Floats x) {
    return {_mm512_maskz_cvtps_pd(0xFF, __builtin_shufflevector(x, x, 0, 1, 2, 3, 4, 5, 6, 7)),
            _mm512_maskz_cvtps_pd(0xFF, _mm512_maskz_extractf32x8_ps(0xFF, x, 1))};
  }

  FA_INLINE Floats rounded() const {
    return _mm512_maskz_insertf32x8(kAllLanes,
                                    _mm512_castps256_ps512(_mm512_maskz_cvtpd_ps(0xFF, low)),
                                    _mm512_maskz_cvtpd_ps(0xFF, high), 1);
  }
#else
  using Whole = double __attribute__((vector_size(2 * sizeof(Floats))));

  static FA_INLINE Doubles of(Floats x) {
    const Whole whole = __builtin_convertvector(x, Whole);
    Doubles halves;
    __builtin_memcpy(&halves, &whole, sizeof whole);
    return halves;
  }

  FA_INLINE Floats rounded() const {
    Whole whole;
    __builtin_memcpy(&whole, this, sizeof whole);
    return __builtin_convertvector(whole, Floats);
  }
#endif
};

// The angles of one position, which all of a token's heads share.
class Rotation {
 public:
  FA_INLINE explicit Rotation(const Rotary& rotary) : rotary_(rotary) {}

  FA_INLINE void turn_to(int position) {
    read_table(rotary_.cos, position, cos_);
    read_table(rotary_.sin, position, sin_);
  }

  // Rotates the channels that start at `first`. A chunk after them is read, and left as it is.
  FA_INLINE void apply(float* first) const {
    const ptrdiff_t pairs = rotary_.pairs;
    if (rotary_.interleaved) {
      for (ptrdiff_t pair = 0; pair < pairs; pair += kLanes) {
        float* const at = first + 2 * pair;
        const Chunk x = deinterleave({{load<Floats>(at), load<Floats>(at + kLanes)}}, EachLane{});
        const Chunk y = rotate(x, pair, pairs);
        store_chunk(at, interleave(y.vector[0], y.vector[1], EachLane{}));
      }
      return;
    }
    for (ptrdiff_t pair = 0; pair < pairs; pair += kLanes) {
      float* const at = first + pair;
      const Chunk y = rotate({{load<Floats>(at), load<Floats>(at + pairs)}}, pair, pairs);
      store(at, y.vector[0]);
      store(at + pairs, y.vector[1]);
    }
  }

 private:
  static constexpr int kMaxPairs = kMaxHeadSize / 2;
  static_assert(kMaxPairs % kLanes == 0);

  __attribute__((noinline)) void read_table(const flashattn::Matrix<const float>& table,
                                            int position, Doubles* to) const {
    const int pairs = rotary_.pairs;
    float row[kMaxPairs];
    read_padded(
        {const_cast<float*>(&table.at(position, 0)), Type::kFp32, table.column_stride, pairs}, row);
    for (int i = 0; i < pairs; i += kLanes) to[i / kLanes] = Doubles::of(load<Floats>(row + i));
  }

  // The vectors hold the first and the second channels of the pairs from `pair` on.
  FA_INLINE Chunk rotate(Chunk pair_of, ptrdiff_t pair, ptrdiff_t pairs) const {
    const Doubles& cos = cos_[pair / kLanes];
    const Doubles& sin = sin_[pair / kLanes];
    const Doubles x = Doubles::of(pair_of.vector[0]);
    const Doubles y = Doubles::of(pair_of.vector[1]);
    const Doubles first{x.low * cos.low - y.low * sin.low, x.high * cos.high - y.high * sin.high};
    const Doubles second{y.low * cos.low + x.low * sin.low, y.high * cos.high + x.high * sin.high};
    const Integers exists = lane_numbers(EachLane{}) < static_cast<int>(pairs - pair);
    return {{exists ? first.rounded() : pair_of.vector[0],
             exists ? second.rounded() : pair_of.vector[1]}};
  }

  const Rotary& rotary_;
  Doubles cos_[kMaxPairs / kLanes];
  Doubles sin_[kMaxPairs / kLanes];
};

}  // namespace flashattn::cpu::FA_TARGET
