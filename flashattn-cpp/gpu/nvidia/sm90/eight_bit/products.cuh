// The 8-bit wgmma of Q K^T and P V. The kind of fp8 is chosen at run time.
#pragma once

#include "gpu/nvidia/sm90/eight_bit/values.h"
#include "gpu/nvidia/sm90/wgmma.cuh"

namespace flashattn::gpu::nvidia::sm90::wgmma {

inline constexpr int kByteDepth = 32;  // of one instruction

template <Type kA, Type kB, int kColumns>
struct ByteAtoms;

#define FA_BYTE_ATOMS(N, A, B, NAME, ARGUMENTS)                       \
  template <>                                                         \
  struct ByteAtoms<Type::A, Type::B, N> {                             \
    using Shared = gmma::MMA_64x##N##x32_##NAME##_SS_TN ARGUMENTS;    \
    using Registers = gmma::MMA_64x##N##x32_##NAME##_RS_TN ARGUMENTS; \
  };
#define FA_ALL_BYTE_ATOMS(N)                      \
  FA_BYTE_ATOMS(N, kE4m3, kE4m3, F32E4M3E4M3, <>) \
  FA_BYTE_ATOMS(N, kE4m3, kE5m2, F32E4M3E5M2, <>) \
  FA_BYTE_ATOMS(N, kE5m2, kE4m3, F32E5M2E4M3, <>) \
  FA_BYTE_ATOMS(N, kE5m2, kE5m2, F32E5M2E5M2, <>) \
  FA_BYTE_ATOMS(N, kInt8, kInt8, S32S8S8, )
FA_ALL_BYTE_ATOMS(64)
FA_ALL_BYTE_ATOMS(128)
FA_ALL_BYTE_ATOMS(256)
#undef FA_ALL_BYTE_ATOMS
#undef FA_BYTE_ATOMS

template <int kChannels>
class ValueOperand {
 public:
  FA_DEVICE explicit ValueOperand(const ValueTile<kChannels>& values)
      : first_(describe(&values, gmma::LayoutType::B64, 8 * kStepKeys, 16)) {}

  FA_DEVICE uint64_t descriptor(int step) const { return moved(first_, step * kByteDepth); }

 private:
  cute::GmmaDescriptor first_;
};

// `a` is an operand, or a fragment of 8-bit numbers packed as if each two were a 16-bit one.
template <Type kA, Type kB, int kSteps, class Sum, class A, class B>
FA_DEVICE void start_bytes(Sum& sum, A& a, const B& b, bool accumulate = false) {
  start_with<ByteAtoms<kA, kB, sizeof sum.x / 2>, kSteps>(sum, a, b, accumulate);
}

// Both start Q K^T over kChannels. kUsual promises that fp8 is e4m3.
template <int kChannels, int kRegisters, class Q, class K>
FA_DEVICE void start_keys(PackedFragment<kRegisters>& integers, Q& q, const K& k) {
  start_bytes<Type::kInt8, Type::kInt8, kChannels / kByteDepth>(integers, q, k);
}

template <int kChannels, bool kUsual, int kKeys, class Q, class K>
FA_DEVICE void start_keys(Fragment<kKeys>& products, Q& q, const K& k, const Attention& a) {
  constexpr int kSteps = kChannels / kByteDepth;
  if (kUsual || (a.q.type != Type::kE5m2 && a.k.type != Type::kE5m2)) {
    start_bytes<Type::kE4m3, Type::kE4m3, kSteps>(products, q, k);
  } else if (a.q.type == Type::kE4m3) {
    start_bytes<Type::kE4m3, Type::kE5m2, kSteps>(products, q, k);
  } else if (a.k.type == Type::kE4m3) {
    start_bytes<Type::kE5m2, Type::kE4m3, kSteps>(products, q, k);
  } else {
    start_bytes<Type::kE5m2, Type::kE5m2, kSteps>(products, q, k);
  }
}

// Starts out += weights * v.
template <int kChannels>
FA_DEVICE void start_values(Fragment<kChannels>& out, PackedFragment<kStepKeys / 2>& weights,
                            const ValueTile<kChannels>& values, Type type) {
  const ValueOperand v(values);
  if (type == Type::kE5m2) {
    start_bytes<Type::kE4m3, Type::kE5m2, kStepKeys / kByteDepth>(out, weights, v, true);
  } else {
    start_bytes<Type::kE4m3, Type::kE4m3, kStepKeys / kByteDepth>(out, weights, v, true);
  }
}

}  // namespace flashattn::gpu::nvidia::sm90::wgmma
