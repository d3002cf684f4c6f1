// Moves floating-point numbers between memory and fp32 registers, singly or 16 bytes at a time.
#pragma once

#include <type_traits>

#include "gpu/device/warp.cuh"

namespace flashattn::gpu::online {

template <Type kType>
using Element = std::conditional_t<kType == Type::kFp32, float, uint16_t>;

inline constexpr int kChunkBytes = 16;

FA_INLINE constexpr int chunk_size(Type type) { return kChunkBytes / bytes_of(type); }

// An address's byte offset within its 16-byte chunk.
FA_INLINE int misalignment(const void* address) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(address) % kChunkBytes);
}

// Number i of those in a 32-bit word.
template <Type kType>
FA_DEVICE float number_in(uint32_t word, int i) {
  if constexpr (kType == Type::kFp32) return bit_cast<float>(word);
  if (kType == Type::kBf16 && i == 1) return bit_cast<float>(word & 0xFFFF0000U);
  return unpack<kType>(static_cast<uint16_t>(word >> 16 * i));
}

// One number, or an aligned chunk of them.
template <Type kType, int kCount = chunk_size(kType)>
struct Numbers {
  static constexpr int kSize = kCount;

  float x[kCount];

  FA_DEVICE static Numbers load(const Element<kType>* from) {
    Numbers numbers;
    if constexpr (kCount > 1) {
      const uint4 chunk = *reinterpret_cast<const uint4*>(from);
      const uint32_t words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        numbers.x[i] = number_in<kType>(words[i / (kCount / 4)], i % (kCount / 4));
      }
    } else if constexpr (kType == Type::kFp32) {
      numbers.x[0] = *from;
    } else {
      numbers.x[0] = unpack<kType>(*from);
    }
    return numbers;
  }

  // To global memory.
  FA_DEVICE void store(Element<kType>* to) const {
    if constexpr (kCount > 1) {
      store_if(true, to, uint4{word(0), word(1), word(2), word(3)});
    } else if constexpr (kType == Type::kFp32) {
      *to = x[0];
    } else {
      *to = static_cast<uint16_t>(pack<kType>(x[0], 0));
    }
  }

 private:
  FA_DEVICE uint32_t word(int i) const {
    if constexpr (kType == Type::kFp32) {
      return bit_cast<uint32_t>(x[i]);
    } else {
      return pack<kType>(x[2 * i], x[2 * i + 1]);
    }
  }
};

}  // namespace flashattn::gpu::online
