// The matrix cores' 16x16x16 product, and how a wave holds its operands.
//
// Lane l has the "column" l % 16 and the "group" l / 16. It holds that row of A, and that column of
// B and of the result; in each, the four elements from 4 * group on. Kernels compute K Q^T and V^T
// P^T, so a lane works on one query, and its weights are already operand B.
#pragma once

#include "gpu/amd/mfma/hints.cuh"

namespace flashattn::gpu::amd {

inline constexpr int kSide = 16;  // of an MFMA. A "slab" is its 16 query rows
inline constexpr int kWaves = 4;  // of a block, one for each SIMD of a compute unit
inline constexpr int kThreads = kWaves * kLanes;

template <class Element, int kCount>
using Vector = Element __attribute__((ext_vector_type(kCount)));

template <int kCount>
using Words = Vector<uint32_t, kCount>;

using Operand = Words<2>;  // four 16-bit numbers
using Quad = Vector<float, 4>;

FA_DEVICE int lane_column() { return lane_index() % kSide; }
FA_DEVICE int lane_group() { return lane_index() / kSide; }

// sum + A B. All lanes call it together.
template <Type kType>
FA_DEVICE Quad multiply(Operand a, Operand b, Quad sum) {
  if constexpr (kType == Type::kBf16) {
    using Bits = Vector<short, 4>;
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Bits>(a), bit_cast<Bits>(b), sum, 0,
                                                     0, 0);
  } else {
    using Halves = Vector<_Float16, 4>;
    return __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Halves>(a), bit_cast<Halves>(b), sum, 0,
                                                 0, 0);
  }
}

// Each byte of `choice` names a byte of the result: 0 to 3 of `low`, 4 to 7 of `high`, or 12 for 0.
FA_DEVICE uint32_t pick_bytes(uint32_t high, uint32_t low, uint32_t choice) {
  return __builtin_amdgcn_perm(high, low, choice);
}

FA_DEVICE uint32_t low_halves(uint32_t first, uint32_t second) {
  return pick_bytes(second, first, 0x05040100);
}

FA_DEVICE uint32_t high_halves(uint32_t first, uint32_t second) {
  return pick_bytes(second, first, 0x07060302);
}

// Both reduce over the four lanes of a column.
FA_DEVICE float column_max(float x) {
  const int lane = afresh(lane_index());
  x = fmaxf(x, shuffle(x, lane ^ kSide));
  return fmaxf(x, shuffle(x, lane ^ 2 * kSide));
}

FA_DEVICE float column_sum(float x) {
  const int lane = afresh(lane_index());
  x += shuffle(x, lane ^ kSide);
  return x + shuffle(x, lane ^ 2 * kSide);
}

FA_DEVICE float largest_of_lanes(float x) {
  const int lane = afresh(lane_index());
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) x = fmaxf(x, shuffle(x, lane ^ step));
  return x;
}

FA_DEVICE float largest_of(Quad x) { return fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])); }
FA_DEVICE float sum_of(Quad x) { return (x[0] + x[1]) + (x[2] + x[3]); }

template <Type kType>
FA_DEVICE Operand pack_quad(Quad x) {
  return {pack<kType>(x[0], x[1]), pack<kType>(x[2], x[3])};
}

template <Type kType>
FA_DEVICE Quad unpack_quad(Operand x) {
  return {unpack<kType>(x[0]), unpack<kType>(x[0] >> 16), unpack<kType>(x[1]),
          unpack<kType>(x[1] >> 16)};
}

// Room for an object in LDS, where no constructor can run.
template <class Object>
struct Unconstructed {
  alignas(Object) uint8_t bytes[sizeof(Object)];

  FA_DEVICE Object& get() { return *reinterpret_cast<Object*>(bytes); }
};

}  // namespace flashattn::gpu::amd
