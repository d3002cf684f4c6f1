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

template <Type kType, int kColumns, Major kA, Major kB>
struct Atoms;

#define FA_ATOMS(N)                                                 \
  template <Major kA, Major kB>                                     \
  struct Atoms<Type::kBf16, N, kA, kB> {                            \
    using Shared = gmma::MMA_64x##N##x16_F32BF16BF16_SS<kA, kB>;    \
    using Registers = gmma::MMA_64x##N##x16_F32BF16BF16_RS<kA, kB>; \
  };                                                                \
  template <Major kA, Major kB>                                     \
  struct Atoms<Type::kFp16, N, kA, kB> {                            \
    using Shared = gmma::MMA_64x##N##x16_F32F16F16_SS<kA, kB>;      \
    using Registers = gmma::MMA_64x##N##x16_F32F16F16_RS<kA, kB>;   \
  };
FA_ATOMS(64)
FA_ATOMS(128)
FA_ATOMS(256)
#undef FA_ATOMS

// A shared tile as an operand that is summed over its columns (Major::K) or rows (Major::MN).
template <Major kOrder, int kRows, int kColumns>
class Operand {
 public:
  using Tile = SharedTile<kRows, kColumns>;
  static constexpr Major kMajor = kOrder;
  static constexpr int kSteps = (kMajor == Major::K ? kColumns : kRows) / kDepth;

  // On the other axis it begins at `first`, a multiple of 64.
  FA_DEVICE Operand(const Tile& tile, int first) {
    const int skipped = first * (kMajor == Major::K ? Tile::kRowBytes : 2 * kRows);
    first_.bitfield.layout_type_ = static_cast<uint8_t>(gmma::LayoutType::B128);
    first_.bitfield.stride_byte_offset_ = 8 * Tile::kRowBytes / 16;
    first_.bitfield.leading_byte_offset_ = kMajor == Major::K ? 1 : Tile::kPanelBytes / 16;
    first_.reg32_[0] += (cute::cast_smem_ptr_to_uint(&tile) + skipped) / 16;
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

// The tile's rows, or its columns, as the rows of a left operand or the columns of a right one.
template <int kRows, int kColumns>
FA_DEVICE auto rows_of(const SharedTile<kRows, kColumns>& tile, int first = 0) {
  return Operand<Major::K, kRows, kColumns>(tile, first);
}

template <int kRows, int kColumns>
FA_DEVICE auto columns_of(const SharedTile<kRows, kColumns>& tile, int first = 0) {
  return Operand<Major::MN, kRows, kColumns>(tile, first);
}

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

// Both start sum = a * b, or sum += a * b.
template <Type kType, int kColumns, class B>
FA_DEVICE void start(cuda::Fragment<kColumns>& sum, cuda::PackedFragment<B::kSteps * kDepth>& a,
                     const B& b, bool accumulate = false) {
  using Atom = typename Atoms<kType, kColumns, Major::K, B::kMajor>::Registers;
  pin(sum);
  pin(a);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < B::kSteps; ++step) {
    const uint32_t* x = &a.x[4 * step];
    issue<Atom>(sum.x, std::make_index_sequence<kColumns / 2>(), accumulate || step > 0, x[0], x[1],
                x[2], x[3], b.descriptor(step));
  }
  cute::warpgroup_commit_batch();
}

template <Type kType, int kColumns, class A, class B, Major kMajorA = A::kMajor>
FA_DEVICE void start(cuda::Fragment<kColumns>& sum, const A& a, const B& b,
                     bool accumulate = false) {
  static_assert(A::kSteps == B::kSteps);
  using Atom = typename Atoms<kType, kColumns, kMajorA, B::kMajor>::Shared;
  pin(sum);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < B::kSteps; ++step) {
    issue<Atom>(sum.x, std::make_index_sequence<kColumns / 2>(), accumulate || step > 0,
                a.descriptor(step), b.descriptor(step));
  }
  cute::warpgroup_commit_batch();
}

// Waits for the product into `result`, after which kLater more have been started.
template <int kLater, int kColumns>
FA_DEVICE void finish(cuda::Fragment<kColumns>& result) {
  cute::warpgroup_wait<kLater>();
  pin(result);
}

}  // namespace wgmma
}  // namespace flashattn::sm90
