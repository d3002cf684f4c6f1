// The forms that the operands of the products can take.
//
// An operand is made of 32-bit words, carried as floats. A word holds kPerWord neighbours along the
// axis that the product sums over: channels in q and k, keys in the weights and v.
#pragma once

#include "cpu/kernel/convert.h"

#ifdef FA_TMM
#include "cpu/kernel/tmm_tile.h"
#endif

namespace flashattn::cpu::FA_TARGET {

// Any type, converted to fp32.
struct Fp32Operands {
  static constexpr int kPerWord = 1;
  static constexpr bool kUsesTmm = false;
  // How a sum over keys is rounded does not depend on where it starts, if that is at such a step.
  static constexpr int kKeyStep = kSoftmaxStep;
  static constexpr uint32_t kSignBits = 0x80000000U;

  static FA_INLINE Floats accumulate(Floats sum, Floats a, Floats b) {
    return multiply_add(a, b, sum);
  }

  static FA_INLINE void pack_channels(Slice row, float* to) { read_row(row, to); }

  // Packs one word's worth of keys, of which the first `present` exist.
  static FA_INLINE void pack_values(const Slice* rows, int /*present*/, float* to) {
    read_row(rows[0], to);
  }

  static FA_INLINE Floats pack_weights(const Floats* weights) { return weights[0]; }

  // The bits that a key's weight has in its word.
  static FA_INLINE uint32_t bits_of_weight(int /*key*/) { return 0xFFFFFFFFU; }
};

#if FA_BF16_DOT
// bf16 pairs, as stored. The weights are rounded to bf16 too.
struct Bf16Operands {
  static constexpr int kPerWord = 2;
  static constexpr bool kUsesTmm = false;
  static constexpr int kKeyStep = kSoftmaxStep;
  static constexpr uint32_t kSignBits = 0x80008000U;

  static FA_INLINE Floats accumulate(Floats sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, cast<__m512bh>(a), cast<__m512bh>(b));
  }

  static FA_INLINE void pack_channels(Slice row, float* to) {
    const auto* from = static_cast<const uint16_t*>(row.data);
    const int whole = in_vectors(row);
    for (int i = 0; i < whole; i += kLanes) store(to + i / 2, load<Halves>(from + i));
    for (int i = whole; i < row.count; i += 2) {
      const uint32_t high = i + 1 < row.count ? from[(i + 1) * row.stride] : 0U;
      store(to + i / 2, from[i * row.stride] | (high << 16));
    }
  }

  static FA_INLINE void pack_values(const Slice* rows, int present, float* to) {
    const Slice row = rows[0];
    const Slice next = rows[present - 1];
    const auto* low = static_cast<const uint16_t*>(row.data);
    const auto* high = static_cast<const uint16_t*>(next.data);
    const uint32_t kept = present == 2 ? 0xFFFFFFFFU : 0xFFFFU;
    const int whole = lesser(in_vectors(row), in_vectors(next));
    for (int i = 0; i < whole; i += kLanes) {
      store(to + i, (widen(load<Halves>(low + i)) | (widen(load<Halves>(high + i)) << 16)) & kept);
    }
    for (int i = whole; i < row.count; ++i) {
      store(to + i, (low[i * row.stride] | (uint32_t{high[i * next.stride]} << 16)) & kept);
    }
  }

  static FA_INLINE Floats pack_weights(const Floats* weights) {
    const auto apart = cast<__m512i>(_mm512_cvtne2ps_pbh(weights[1], weights[0]));
    const auto in_turn = cast<__m512i>(lane_numbers(EachLane{}) * 0x10001 + (kLanes << 16));
    return cast<Floats>(_mm512_maskz_permutexvar_epi16(~0U, in_turn, apart));
  }

  static FA_INLINE uint32_t bits_of_weight(int key) { return 0xFFFFU << (key % 2 * 16); }
};
#endif

#ifdef FA_TMM
// The same words, multiplied by AMX.
struct TmmOperands : Bf16Operands {
  static constexpr bool kUsesTmm = true;
  static constexpr int kKeyStep = kTmmSide * kPerWord;

  template <int kVectors>
  using Tile = TmmTile<kVectors>;
};
#endif

// Calls `body` with the operands of a call's products.
template <class Body>
FA_INLINE void with_operands([[maybe_unused]] const Attention& a, const Body& body) {
#if FA_BF16_DOT
  const bool splits_word = a.q_rotary.data != nullptr && a.value_size % 2 != 0;
  if (a.q.type == Type::kBf16 && a.k.type == Type::kBf16 && a.v.type == Type::kBf16 &&
      !splits_word) {
#ifdef FA_TMM
    const TmmScope scope;
    return body(TmmOperands{});
#else
    return body(Bf16Operands{});
#endif
  }
#endif
  body(Fp32Operands{});
}

}  // namespace flashattn::cpu::FA_TARGET
