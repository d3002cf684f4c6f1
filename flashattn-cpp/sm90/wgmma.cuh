// A warpgroup's asynchronous products of 64 rows, on CuTe's wgmma atoms.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <type_traits>
#include <utility>

#include "sm90/shared_tile.cuh"

namespace flashattn::sm90 {

inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupRows = 64;

namespace wgmma {

namespace gmma = cute::SM90::GMMA;
using gmma::Major;

inline constexpr int kDepth = 16;  // of one instruction

template <Type kType, int kColumns, Major kMajorB>
struct Atoms;

#define FA_ATOMS(N)                                                            \
  template <Major kMajorB>                                                     \
  struct Atoms<Type::kBf16, N, kMajorB> {                                      \
    using Shared = gmma::MMA_64x##N##x16_F32BF16BF16_SS<Major::K, kMajorB>;    \
    using Registers = gmma::MMA_64x##N##x16_F32BF16BF16_RS<Major::K, kMajorB>; \
  };                                                                           \
  template <Major kMajorB>                                                     \
  struct Atoms<Type::kFp16, N, kMajorB> {                                      \
    using Shared = gmma::MMA_64x##N##x16_F32F16F16_SS<Major::K, kMajorB>;      \
    using Registers = gmma::MMA_64x##N##x16_F32F16F16_RS<Major::K, kMajorB>;   \
  };
FA_ATOMS(64)
FA_ATOMS(128)
FA_ATOMS(256)
#undef FA_ATOMS

// A shared tile as an operand that is summed over its columns (Major::K) or rows (Major::MN).
template <Major kMajor, class Tile>
class Operand {
 public:
  FA_DEVICE explicit Operand(const Tile& tile) {
    first_.bitfield.layout_type_ = static_cast<uint8_t>(gmma::LayoutType::B128);
    first_.bitfield.stride_byte_offset_ = 8 * Tile::kRowBytes / 16;
    first_.bitfield.leading_byte_offset_ = kMajor == Major::K ? 1 : Tile::kPanelBytes / 16;
    first_.reg32_[0] += cute::cast_smem_ptr_to_uint(&tile) / 16;
    // Otherwise every step's descriptor is hoisted out of the main loop, into a register of its
    // own.
    cute::warpgroup_fence_operand(first_.reg32_[0]);
  }

  FA_DEVICE uint64_t descriptor(int step) const {
    constexpr int kPerPanel = kPanelColumns / kDepth;
    const int bytes = kMajor == Major::K
                          ? step / kPerPanel * Tile::kPanelBytes + step % kPerPanel * 2 * kDepth
                          : step * kDepth * Tile::kRowBytes;
    cute::GmmaDescriptor moved = first_;
    moved.reg32_[0] += bytes / 16;
    return moved;
  }

 private:
  cute::GmmaDescriptor first_;
};

template <class Atom, size_t... kIndex, class... Operands>
FA_DEVICE void issue(float* sum, std::index_sequence<kIndex...>, bool accumulate,
                     Operands... operands) {
  Atom::fma(operands..., sum[kIndex]..., accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// Keeps the compiler from moving uses of the registers across this point.
template <class Registers>
FA_DEVICE void pin(Registers& registers) {
#pragma unroll
  for (size_t i = 0; i < sizeof registers.x / 4; ++i) cute::warpgroup_fence_operand(registers.x[i]);
}

template <Type kType, Major kMajorB, int kSteps, int kColumns, class A, class B>
FA_DEVICE void start(cuda::Fragment<kColumns>& sum, A& a, const B& b, bool accumulate) {
  using Atom = Atoms<kType, kColumns, kMajorB>;
  constexpr bool kInRegisters = std::is_same_v<A, cuda::PackedFragment<kSteps * kDepth>>;
  constexpr std::make_index_sequence<kColumns / 2> kAll;
  const Operand<kMajorB, B> right(b);
  pin(sum);
  if constexpr (kInRegisters) {
    pin(a);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t* x = &a.x[4 * step];
      issue<typename Atom::Registers>(sum.x, kAll, accumulate || step > 0, x[0], x[1], x[2], x[3],
                                      right.descriptor(step));
    }
  } else {
    const Operand<Major::K, A> left(a);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      issue<typename Atom::Shared>(sum.x, kAll, accumulate || step > 0, left.descriptor(step),
                                   right.descriptor(step));
    }
  }
  cute::warpgroup_commit_batch();
}

// Starts product = a * b^T, where a is a shared tile or a packed fragment.
template <Type kType, int kColumns, int kInner, class A>
FA_DEVICE void start_transposed(cuda::Fragment<kColumns>& product, A& a,
                                const SharedTile<kColumns, kInner>& b) {
  start<kType, Major::K, kInner / kDepth>(product, a, b, false);
}

// Starts sum += a * b, or sum = a * b.
template <Type kType, int kColumns, int kInner>
FA_DEVICE void start_adding(cuda::Fragment<kColumns>& sum, cuda::PackedFragment<kInner>& a,
                            const SharedTile<kInner, kColumns>& b, bool accumulate) {
  start<kType, Major::MN, kInner / kDepth>(sum, a, b, accumulate);
}

// Waits for the product into `result`, after which kLater more have been started.
template <int kLater, int kColumns>
FA_DEVICE void finish(cuda::Fragment<kColumns>& result) {
  cute::warpgroup_wait<kLater>();
  pin(result);
}

}  // namespace wgmma
}  // namespace flashattn::sm90
