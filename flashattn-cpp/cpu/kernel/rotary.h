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

// Takes a chunk of interleaved pairs apart, and joins it again. No number leaves its group of four
// lanes, which is cheap, so the pairs come in an order of their own.
template <class Sequence>
struct InterleavedPairs;

template <int... kLane>
struct InterleavedPairs<std::integer_sequence<int, kLane...>> {
  // Puts one number for each pair into that order.
  static FA_INLINE Floats in_order(Floats x) {
    return shuffle<(even_neighbour(kLane) / 2)...>(x, x);
  }

  static FA_INLINE Chunk apart(Floats low, Floats high) {
    return {{shuffle<even_neighbour(kLane)...>(low, high),
             shuffle<(even_neighbour(kLane) + 1)...>(low, high)}};
  }

  static FA_INLINE Chunk joined(Floats first, Floats second) {
    return {{shuffle<source_of(kLane)...>(first, second),
             shuffle<(source_of(kLane) + 2)...>(first, second)}};
  }

 private:
  static FA_INLINE constexpr int source_of(int lane) {
    return lane / 4 * 4 + lane / 2 % 2 + lane % 2 * kLanes;
  }
};

using Interleaved = InterleavedPairs<EachLane>;

// The angles of one position, which all of a token's heads share.
class Rotation {
 public:
  FA_INLINE explicit Rotation(const Rotary& rotary) : rotary_(rotary) {}

  FA_INLINE void turn_to(int position) {
    read_table(rotary_.cos, position, cos_);
    read_table(rotary_.sin, position, sin_);
  }

  // Whether `apply` touches only the channels that it rotates. If not, it reads and writes back up
  // to a chunk after them.
  FA_INLINE bool fills_vectors() const { return rotary_.pairs >= kLanes; }

  // Rotates the contiguous channels that start at `first`.
  template <Type kType>
  FA_INLINE void apply(TypeTag<kType> type, void* first) const {
    if (rotary_.interleaved) {
      return rotate_pairs(
          [&](ptrdiff_t pair) FA_INLINE_LAMBDA {
            return Interleaved::apart(read_vector(type, first, 2 * pair),
                                      read_vector(type, first, 2 * pair + kLanes));
          },
          [&](ptrdiff_t pair, Chunk rotated) FA_INLINE_LAMBDA {
            const Chunk channels = Interleaved::joined(rotated.vector[0], rotated.vector[1]);
            write_both(type, first, 2 * pair, 2 * pair + kLanes, channels);
          });
    }
    const ptrdiff_t pairs = rotary_.pairs;
    rotate_pairs(
        [&](ptrdiff_t pair) FA_INLINE_LAMBDA {
          return Chunk{{read_vector(type, first, pair), read_vector(type, first, pairs + pair)}};
        },
        [&](ptrdiff_t pair, Chunk rotated)
            FA_INLINE_LAMBDA { write_both(type, first, pair, pairs + pair, rotated); });
  }

 private:
  static constexpr int kMaxPairs = kMaxHeadSize / 2;
  static_assert(kMaxPairs % kLanes == 0);

  // The last vector of pairs ends with them, so it may overlap the one before.
  FA_INLINE int last_vector() const { return greater(rotary_.pairs - kLanes, 0); }

  FA_INLINE Floats in_order(Floats of_pairs) const {
    return rotary_.interleaved ? Interleaved::in_order(of_pairs) : of_pairs;
  }

  __attribute__((noinline)) void read_table(const flashattn::Matrix<const float>& table,
                                            int position, Doubles* to) const {
    const int pairs = rotary_.pairs;
    float row[kMaxPairs];
    read_padded(
        {const_cast<float*>(&table.at(position, 0)), Type::kFp32, table.column_stride, pairs}, row);
    for (int i = 0; i < pairs; i += kLanes)
      *to++ = Doubles::of(in_order(load<Floats>(row + lesser(i, last_vector()))));
  }

  // Writes rotated channels from elements i and j on. None is subnormal, so the processor's own
  // rounding to bf16, which would flush those, gives the same bits as write_vector.
  template <Type kType>
  static FA_INLINE void write_both(TypeTag<kType> type, void* row, ptrdiff_t i, ptrdiff_t j,
                                   Chunk x) {
#if FA_BF16_DOT
    if constexpr (kType == Type::kBf16) {
      for (Floats& vector : x.vector) vector = are_numbers(vector) ? vector : broadcast(kNaN);
      const auto both = cast<__m512i>(_mm512_cvtne2ps_pbh(x.vector[1], x.vector[0]));
      store(static_cast<uint16_t*>(row) + i, __builtin_shufflevector(both, both, 0, 1, 2, 3));
      store(static_cast<uint16_t*>(row) + j, __builtin_shufflevector(both, both, 4, 5, 6, 7));
      return;
    }
#endif
    write_vector(type, row, i, x.vector[0]);
    write_vector(type, row, j, x.vector[1]);
  }

  // `read` and `write` move the first and the second channels of a vector of pairs.
  template <class Read, class Write>
  FA_INLINE void rotate_pairs(const Read& read, const Write& write) const {
    const int pairs = rotary_.pairs;
    const ptrdiff_t last = last_vector();
    const Chunk before = read(last);
    ptrdiff_t i = 0;
    for (; i * kLanes < last; ++i) write(i * kLanes, rotate(read(i * kLanes), i));
    Chunk after = rotate(before, i);
    for (int half = 0; pairs < kLanes && half < 2; ++half) {
      const Floats pair = in_order(__builtin_convertvector(lane_numbers(EachLane{}), Floats));
      after.vector[half] =
          pair < static_cast<float>(pairs) ? after.vector[half] : before.vector[half];
    }
    write(last, after);
  }

  // For the i-th vector of pairs.
  FA_INLINE Chunk rotate(Chunk pair_of, ptrdiff_t i) const {
    const Doubles& cos = cos_[i];
    const Doubles& sin = sin_[i];
    const Doubles x = Doubles::of(pair_of.vector[0]);
    const Doubles y = Doubles::of(pair_of.vector[1]);
    const Doubles first{x.low * cos.low - y.low * sin.low, x.high * cos.high - y.high * sin.high};
    const Doubles second{y.low * cos.low + x.low * sin.low, y.high * cos.high + x.high * sin.high};
    return {{first.rounded(), second.rounded()}};
  }

  const Rotary& rotary_;
  Doubles cos_[kMaxPairs / kLanes];
  Doubles sin_[kMaxPairs / kLanes];
};

}  // namespace flashattn::cpu::FA_TARGET
