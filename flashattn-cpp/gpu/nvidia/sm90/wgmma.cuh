// A warpgroup's asynchronous products of 64 rows, on CuTe's wgmma atoms.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <type_traits>
#include <utility>

#include "gpu/nvidia/sm90/shared_tile.cuh"

namespace flashattn::gpu::nvidia::sm90 {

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
FA_ATOMS(16)
FA_ATOMS(64)
FA_ATOMS(96)
FA_ATOMS(128)
FA_ATOMS(192)
FA_ATOMS(256)
#undef FA_ATOMS

FA_DEVICE cute::GmmaDescriptor describe(const void* shared, gmma::LayoutType swizzle,
                                        int stride_bytes, int leading_bytes) {
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.layout_type_ = static_cast<uint8_t>(swizzle);
  descriptor.bitfield.stride_byte_offset_ = stride_bytes / 16;
  descriptor.bitfield.leading_byte_offset_ = leading_bytes / 16;
  descriptor.reg32_[0] += cute::cast_smem_ptr_to_uint(shared) / 16;
  // Or each step's descriptor is hoisted out of the main loop, and takes a register.
  cute::warpgroup_fence_operand(descriptor.reg32_[0]);
  return descriptor;
}

FA_DEVICE uint64_t moved(cute::GmmaDescriptor descriptor, int bytes) {
  descriptor.reg32_[0] += bytes / 16;
  return descriptor;
}

// A shared tile as an operand that is summed over its columns (Major::K) or rows (Major::MN).
template <Major kOrder, int kRows, int kColumns, int kTerms = kOrder == Major::K ? kColumns : kRows>
class Operand {
 public:
  using Tile = SharedTile<kRows, kColumns>;
  static constexpr Major kMajor = kOrder;
  static constexpr int kSteps = kTerms / kDepth;

  // On the other axis it begins at `first`, a multiple of 64.
  FA_DEVICE Operand(const Tile& tile, int first)
      : first_(describe(tile.panels[0] + first * (kMajor == Major::K ? Tile::kRowBytes : 2 * kRows),
                        gmma::LayoutType::B128, 8 * Tile::kRowBytes,
                        kMajor == Major::K ? 16 : Tile::kPanelBytes)) {}

  // A right operand of 96 columns: 64 from `first` on, and 32 from `rest` on, in a later panel.
  FA_DEVICE Operand(const Tile& tile, int first, int rest)
      : first_(describe(&tile.panels[first / kPanelColumns], gmma::LayoutType::B128,
                        8 * Tile::kRowBytes,
                        (rest / kPanelColumns - first / kPanelColumns) * Tile::kPanelBytes +
                            rest % kPanelColumns * 2)) {
    static_assert(kMajor == Major::MN);
  }

  FA_DEVICE uint64_t descriptor(int step) const {
    constexpr int kPerPanel = kPanelColumns / kDepth;
    return moved(first_, kMajor == Major::K
                             ? step / kPerPanel * Tile::kPanelBytes + step % kPerPanel * 2 * kDepth
                             : step * kDepth * Tile::kRowBytes);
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

template <int kRows, int kColumns>
FA_DEVICE auto columns_of(const SharedTile<kRows, kColumns>& tile, int first, int rest) {
  return Operand<Major::MN, kRows, kColumns>(tile, first, rest);
}

// Like rows_of, but summed only over the first kCount columns. The rest is padding.
template <int kCount, int kRows, int kColumns>
FA_DEVICE auto leading(const SharedTile<kRows, kColumns>& tile, int first = 0) {
  return Operand<Major::K, kRows, kColumns, kCount>(tile, first);
}

// kCount of an operand's steps. A step is one instruction's depth.
template <class Whole, int kCount>
struct Steps {
  static constexpr Major kMajor = Whole::kMajor;
  static constexpr int kSteps = kCount;

  const Whole& whole;
  unsigned first;

  FA_DEVICE uint64_t descriptor(int step) const { return whole.descriptor(first + step); }
};

template <int kCount, class Whole>
FA_DEVICE Steps<Whole, kCount> steps_of(const Whole& whole, unsigned first) {
  return {whole, first};
}

template <class Atom, class Register, size_t... kIndex, class... Operands>
FA_DEVICE void issue(Register* sum, std::index_sequence<kIndex...>, bool accumulate,
                     Operands... operands) {
  Atom::fma(operands..., sum[kIndex]..., accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// Keeps the compiler from moving uses of the registers across this point.
template <class Registers>
FA_DEVICE void pin(Registers& registers) {
#pragma unroll
  for (size_t i = 0; i < sizeof registers.x / 4; ++i) cute::warpgroup_fence_operand(registers.x[i]);
}

// Starts sum = a * b, or sum += a * b, in kSteps instructions of a pair of atoms. `a` is an
// operand, or a packed fragment.
template <class Atoms, int kSteps, class Sum, class A, class B>
FA_DEVICE void start_with(Sum& sum, A& a, const B& b, bool accumulate) {
  constexpr bool kInRegisters = std::is_same_v<A, PackedFragment<kSteps * kDepth>>;
  constexpr std::make_index_sequence<sizeof sum.x / 4> kAll;
  pin(sum);
  if constexpr (kInRegisters) pin(a);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if constexpr (kInRegisters) {
      const uint32_t* x = &a.x[4 * step];
      issue<typename Atoms::Registers>(sum.x, kAll, accumulate || step > 0, x[0], x[1], x[2], x[3],
                                       b.descriptor(step));
    } else {
      issue<typename Atoms::Shared>(sum.x, kAll, accumulate || step > 0, a.descriptor(step),
                                    b.descriptor(step));
    }
  }
  cute::warpgroup_commit_batch();
}

template <class A>
inline constexpr Major kMajorOf = A::kMajor;
template <int kColumns>
inline constexpr Major kMajorOf<PackedFragment<kColumns>> = Major::K;

// Likewise for 16-bit numbers.
template <Type kType, int kColumns, class A, class B>
FA_DEVICE void start(Fragment<kColumns>& sum, A&& a, const B& b, bool accumulate = false) {
  using Pair = Atoms<kType, kColumns, kMajorOf<std::decay_t<A>>, B::kMajor>;
  start_with<Pair, B::kSteps>(sum, a, b, accumulate);
}

// Waits for `result`, leaving the kLater newer products in flight.
template <int kLater, class Registers>
FA_DEVICE void finish(Registers& result) {
  cute::warpgroup_wait<kLater>();
  pin(result);
}

}  // namespace wgmma
}  // namespace flashattn::gpu::nvidia::sm90
