// A model of cpu/targets/tmm_instructions.h, and of the rounding to bf16 that goes with them.
// Where a processor would fault, it ends the process.
#pragma once

#include <immintrin.h>

#include <cstddef>

namespace flashattn::cpu::tmm {

void configure(const void* config);
void release();
void zero(int to);
void load(int to, const void* from, ptrdiff_t pitch);
void store(int from, void* to, ptrdiff_t pitch);
void multiply_add(int sums, int left, int right);

template <int kTo>
void zero() {
  zero(kTo);
}

template <int kTo>
void load(const void* from, ptrdiff_t pitch) {
  load(kTo, from, pitch);
}

template <int kFrom>
void store(void* to, ptrdiff_t pitch) {
  store(kFrom, to, pitch);
}

template <int kSums, int kLeft, int kRight>
void multiply_add() {
  multiply_add(kSums, kLeft, kRight);
}

// vcvtne2ps2bf16, so that the model needs no more than the `avx512` kernels do.
__m512i round_to_bf16(__m512 high, __m512 low);

}  // namespace flashattn::cpu::tmm
