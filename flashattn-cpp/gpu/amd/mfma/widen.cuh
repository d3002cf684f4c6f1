// Turns quantised numbers into 16-bit ones, exactly. It uses no fp8 instruction: gfx90a has none,
// and those of gfx942 read another format.
#pragma once

#include "gpu/amd/mfma/key_fragment.cuh"

namespace flashattn::gpu::amd {

using HalfPair = Vector<_Float16, 2>;

// Four bytes, less `centre`. The bytes 0x64, u form the fp16 number 1024 + u.
FA_DEVICE Operand widen_unsigned(uint32_t bytes, int centre) {
  const auto pair = [&](uint32_t choice) {
    const auto raised = bit_cast<HalfPair>(pick_bytes(0x64, bytes, choice));
    return bit_cast<uint32_t>(raised - static_cast<_Float16>(1024 + centre));
  };
  return {pair(0x04010400), pair(0x04030402)};
}

// An e5m2 number is the upper byte of an fp16.
FA_DEVICE Operand widen_e5m2(uint32_t bytes) {
  return {pick_bytes(0, bytes, 0x010C000C), pick_bytes(0, bytes, 0x030C020C)};
}

// Shifted down one bit, an e4m3 is the fp16 that is 256 times smaller. NaN alone has all its bits
// set, so adding 1 to it carries into the exponent's top place and keeps it NaN.
template <Type kType = Type::kFp16>
FA_DEVICE Operand widen_e4m3(uint32_t bytes) {
  const Operand upper = widen_e5m2(bytes);
  const Operand magnitudes = (upper & 0x7F007F00U) >> 1;
  const Operand small =
      (upper & 0x80008000U) | magnitudes | ((magnitudes + 0x00800080U) & 0x40004000U);
  const auto halves = bit_cast<Vector<_Float16, 4>>(small) * static_cast<_Float16>(256);
  if constexpr (kType == Type::kFp16) return bit_cast<Operand>(halves);
  const auto exact = bit_cast<Words<4>>(__builtin_convertvector(halves, Quad));
  return {high_halves(exact[0], exact[1]), high_halves(exact[2], exact[3])};
}

// Calls `use` with the function that turns four bytes of a cache into fp16, less centre_of(stored).
template <int kBits, class Use>
FA_DEVICE void with_widening(Type stored, const Use& use) {
  if constexpr (kBits == 4) {
    use([](uint32_t bytes) { return widen_unsigned(bytes, 8); });
  } else if (stored == Type::kE4m3) {
    use([](uint32_t bytes) { return widen_e4m3(bytes); });
  } else if (stored == Type::kE5m2) {
    use([](uint32_t bytes) { return widen_e5m2(bytes); });
  } else {
    // This makes an int8 into the uint8 that is 128 more.
    const uint32_t signs = stored == Type::kInt8 ? 0x80808080U : 0;
    use([signs](uint32_t bytes) { return widen_unsigned(bytes ^ signs, 128); });
  }
}

// `widen_bytes` is such a function. 4-bit numbers are first given a byte each.
template <int kChannels, int kBits, class Widen>
FA_DEVICE KeyFragment<kChannels> widen(const KeyFragment<kChannels, kBits>& stored,
                                       const Widen& widen_bytes) {
  KeyFragment<kChannels> wide;
#pragma unroll
  for (int panel = 0; panel < wide.kCount; ++panel) {
#pragma unroll
    for (int e = 0; e < 4; ++e) {
#pragma unroll
      for (int i = 0; i < wide.kPiece / 4; ++i) {
        uint32_t bytes = stored.pieces[panel][e][kBits == 4 ? 0 : i];
        if constexpr (kBits == 4) {
          bytes = pick_bytes(bytes >> 4 & 0x0F0F0F0FU, bytes & 0x0F0F0F0FU,
                             i == 0 ? 0x05010400 : 0x07030602);
        }
        const Operand four = widen_bytes(bytes);
        wide.pieces[panel][e][2 * i] = four[0];
        wide.pieces[panel][e][2 * i + 1] = four[1];
      }
    }
  }
  return wide;
}

}  // namespace flashattn::gpu::amd
