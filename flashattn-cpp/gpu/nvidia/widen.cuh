// Dequantises a register of cache numbers into tensor-core operands, exactly and without scales.
//
// A register is two 16-bit units of kPacking numbers each. Operand j pairs the j-th numbers of both
// units, which needs no movement between lanes but permutes the channels: see channel_of.
// Keys may take another form, whose permutation is key_channel.
#pragma once

#include <type_traits>

#include "gpu/kernels/decode/scales.cuh"
#include "gpu/nvidia/fragment.cuh"

namespace flashattn::gpu::nvidia {

// The channel that a column of the output stands for.
template <int kPacking>
FA_DEVICE int channel_of(unsigned column) {
  return column / (8 * kPacking) * (8 * kPacking) + column % 8 * kPacking + column / 8 % kPacking;
}

// Calls `use` with the type whose Widener serves a quantised type, as a constant.
template <class Use>
FA_DEVICE void with_widener_type(Type stored, const Use& use) {
  if (stored == Type::kUint4x2) {
    use(std::integral_constant<Type, Type::kUint4x2>{});
  } else if (stored == Type::kE4m3) {
    use(std::integral_constant<Type, Type::kE4m3>{});
  } else if (stored == Type::kE5m2) {
    use(std::integral_constant<Type, Type::kE5m2>{});
  } else {
    use(std::integral_constant<Type, Type::kUint8>{});
  }
}

template <Type kCache>
class Widener {
 public:
  FA_DEVICE explicit Widener(Type stored) : sign_flip_(stored == Type::kInt8 ? 0x80808080U : 0) {}

  FA_DEVICE void operator()(uint32_t x, uint32_t* operands) const {
    if constexpr (kCache == Type::kUint8) {
      // The bytes 0x64, u form the fp16 number 1024 + u.
      x ^= sign_flip_;
      operands[0] = less(__byte_perm(x, 0x64, 0x4240), 0x6480);
      operands[1] = less(__byte_perm(x, 0x64, 0x4341), 0x6480);
    } else if constexpr (kCache == Type::kUint4x2) {
      // Likewise; for a nibble four bits up, 0x5400 makes 64 + u.
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        operands[j] = less(insert(x >> 4 * j, 0x000F, 0x6400), 0x6408);
        operands[j + 1] = less(insert(x >> 4 * j, 0x00F0, 0x5400), 0x5480);
      }
    } else if constexpr (kConverts) {
      convert(__byte_perm(x, 0, 0x3120), operands);
    } else if constexpr (kCache == Type::kE4m3) {
      // An e4m3 shifted down one bit is the fp16 that is 256 times smaller. Adding 1 carries into
      // the exponent's top bit only for NaN, which has every bit set, and so keeps it NaN.
      uint32_t magnitudes = x & 0x7F7F7F7FU;
      magnitudes |= (magnitudes + 0x01010101U) & 0x80808080U;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const uint32_t signs = (j == 0 ? x << 8 : x) & 0x80008000U;
        const uint32_t rest = (j == 0 ? magnitudes << 7 : magnitudes >> 1) & 0x7F807F80U;
        operands[j] = packed_fma<Type::kFp16>(signs | rest, 0x5C005C00U, 0);
      }
    } else if constexpr (kCache == Type::kE5m2) {
      // e5m2 is the upper byte of an fp16.
      operands[0] = __byte_perm(x, 0, 0x2404);
      operands[1] = __byte_perm(x, 0, 0x3414);
    } else {
      operands[0] = x;
    }
  }

  // Keys take fewer instructions, since q can be laid out to suit them. Integers are only masked,
  // which leaves the subnormal u * kKeyStep * key_unit. That saves the subtraction that centres
  // them, which the short sums over channels do not need.
  FA_DEVICE void keys(uint32_t x, uint32_t* operands) const {
    if constexpr (kCache == Type::kUint4x2) {
#pragma unroll
      for (int j = 0; j < 4; ++j) operands[j] = x >> (j / 2 * 8) & 0x000F000FU << (j % 2 * 4);
    } else if constexpr (kCache == Type::kUint8) {
      operands[0] = __byte_perm(x ^ sign_flip_, 0, 0x4240);
      operands[1] = __byte_perm(x ^ sign_flip_, 0, 0x4341);
    } else if constexpr (kConverts) {
      convert(x, operands);
    } else {
      (*this)(x, operands);
    }
  }

  static constexpr bool kMasksKeys = kCache == Type::kUint4x2 || kCache == Type::kUint8;
  static constexpr float kKeyStep = kMasksKeys ? 0x1p-24F : 1;
  FA_DEVICE static float key_unit(unsigned column) {
    return kCache == Type::kUint4x2 && column / 8 % 2 == 1 ? 16 : 1;
  }

  // How much more than the stored number a widened key is.
  FA_DEVICE static float key_excess(Type stored) { return stored == Type::kInt8 ? 128 : 0; }

  // The channel that a column of q stands for.
  template <int kPacking>
  FA_DEVICE static int key_channel(unsigned column) {
    if (!kConverts) return channel_of<kPacking>(column);
    return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
  }

 private:
#if __CUDA_ARCH__ >= 890
  static constexpr bool kConverts = kCache == Type::kE4m3;
#else
  static constexpr bool kConverts = false;
#endif

  // Each operand is one unit's two numbers.
  FA_DEVICE static void convert(uint32_t x, uint32_t* operands) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(operands[0]), "=r"(operands[1])
        : "r"(x));
  }

  // (x & mask) | bits on both units, as one instruction.
  FA_DEVICE static uint32_t insert(uint32_t x, uint32_t mask, uint32_t bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(x) : "r"(mask * 0x10001U), "r"(bits * 0x10001U));
    return x;
  }

  FA_DEVICE static uint32_t less(uint32_t pair, uint32_t fp16) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(fp16 * 0x10001U));
    return pair;
  }

  uint32_t sign_flip_;  // makes an int8 into the uint8 that is 128 more
};

}  // namespace flashattn::gpu::nvidia
