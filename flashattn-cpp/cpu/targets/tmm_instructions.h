// The instructions on AMX's eight matrix registers, tmm0 to tmm7. The tests have a model of them.
//
// They are in assembly, since GCC's intrinsics do not tell it which memory they access.
#pragma once

#include <cstddef>

#include "common/portability.h"

namespace flashattn::cpu::tmm {

// `config` has 64 bytes.
FA_INLINE void configure(const void* config) {
  asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
}

FA_INLINE void release() { asm volatile("tilerelease"); }

template <int kTo>
FA_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTo));
}

// In these two, rows lie `pitch` bytes apart.

template <int kTo>
FA_INLINE void load(const void* from, ptrdiff_t pitch) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(pitch), "i"(kTo) : "memory");
}

template <int kFrom>
FA_INLINE void store(void* to, ptrdiff_t pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(pitch), "i"(kFrom) : "memory");
}

// fp32 sums += left * right, whose words are pairs of bf16.
template <int kSums, int kLeft, int kRight>
FA_INLINE void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace flashattn::cpu::tmm
