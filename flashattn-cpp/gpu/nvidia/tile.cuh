// Tiles of 16-bit numbers in shared memory: how a block fills them, and how a warp multiplies them.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "gpu/nvidia/mma.cuh"

namespace flashattn::gpu::nvidia {

template <int kRows, int kColumns>
using Tile = SwizzledTile<kRows, 2 * kColumns>;

// 16 x 16 numbers, as the tensor cores take them.
using Square = PackedFragment<16>;

// Starts to copy 16 bytes, or to fill them with zeros if they do not exist.
FA_DEVICE void copy_chunk(cute::uint128_t& to, const void* from, bool exists) {
  cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<cute::uint128_t>::copy(
      *static_cast<const cute::uint128_t*>(from), to, exists);
}

// Waits until the copies of all the block's threads have landed.
FA_DEVICE void await_tiles() {
  commit_copies();
  await_copies<0>();
  __syncthreads();
}

// One thread's part in filling a tile. What does not exist is not read, and becomes 0.
template <int kThreads, class Target>
class TileLoader {
 public:
  // `columns` exist, a multiple of 8.
  FA_DEVICE TileLoader(Target& tile, unsigned thread, int columns)
      : row_(static_cast<int>(thread / kAcross)),
        column_(static_cast<int>(thread % kAcross * 8)),
        columns_(columns),
        to_(&tile.at(thread / kAcross, thread % kAcross)) {}

  // From the `rows` rows that exist from `first` on.
  FA_DEVICE void load(const uint16_t* first, int64_t row_stride, int rows) const {
    const uint16_t* from = first + (row_ * row_stride + column_);
#pragma unroll
    for (int down = 0; down < Target::kHeight; down += kDown) {
      load_row(down, from, row_ < rows - down);
      from += kDown * row_stride;
    }
  }

  // From address(row), for each of the rows that exist, of which there is one at least. The lanes
  // that copy the same rows look up one each. With kMaySkip, null stands for zeros.
  template <bool kMaySkip = false, class Address>
  FA_DEVICE void gather(Range rows, const Address& address) const {
    static_assert(Target::kHeight / kDown <= kAcross);
    const int row = lesser(row_ + column_ / 8 * kDown, Target::kHeight - 1);
    const auto own = reinterpret_cast<uintptr_t>(address(clamped(row, rows.begin, rows.end - 1)));
#pragma unroll
    for (int down = 0; down < Target::kHeight; down += kDown) {
      const uintptr_t from = __shfl_sync(kAllLanes, own, down / kDown, kAcross);
      load_row(down, reinterpret_cast<const uint16_t*>(from) + column_,
               rows.contains(row_ + down) && !(kMaySkip && from == 0));
    }
  }

 private:
  // The threads cover kDown rows of kAcross chunks at a time.
  static constexpr int kAcross = greater(lesser(Target::kChunks, 8), kThreads / Target::kHeight);
  static constexpr int kDown = kThreads / kAcross;
  static_assert(kDown % 8 == 0 && Target::kHeight % kDown == 0 && Target::kChunks % kAcross == 0);

  FA_DEVICE void load_row(int down, const uint16_t* from, bool exists) const {
#pragma unroll
    for (int chunk = 0; chunk < Target::kChunks; chunk += kAcross) {
      copy_chunk(to_[down * Target::kChunks + chunk], from + 8 * chunk,
                 exists && column_ < columns_ - 8 * chunk);
    }
  }

  const int row_;
  const int column_;
  const int columns_;
  cute::uint128_t* const to_;
};

template <int kThreads, class Target>
FA_DEVICE TileLoader<kThreads, Target> loader_of(Target& tile, unsigned thread, int columns) {
  return {tile, thread, columns};
}

// The byte offset of the chunk that lies `rows` (a multiple of 8) and `chunks` past the one at
// `own`. Adding `chunks` must not carry within the low three bits, so that it commutes with the
// swizzle and costs at most one instruction.
template <class Source>
FA_DEVICE unsigned offset_past(unsigned own, int rows, int chunks) {
  return (own ^ chunks % 8 * 16) + (rows * Source::kChunks + chunks / 8 * 8) * 16;
}

enum class Side { kLeft, kRight };

// Which of a tile's axes a product sums over.
enum class Over { kColumns, kRows };

// A warp's view of a tile as one side of a product. On the other axis it starts at `first`, a
// multiple of as many rows or columns as it reads.
template <Side kSide, Over kOver, class Source>
class Operand {
 public:
  FA_DEVICE Operand(const Source& tile, unsigned lane, unsigned first)
      : start_(reinterpret_cast<const uint8_t*>(tile.chunks) +
               (kOver == Over::kColumns ? first * Source::kChunks * 16 : 0)) {
    // The order in which the square's four quarters have to arrive.
    constexpr bool kDownFirst = (kSide == Side::kLeft) == (kOver == Over::kColumns);
    const unsigned row = kDownFirst ? lane % 16 : lane % 8 + lane / 16 * 8;
    const unsigned chunk = kDownFirst ? lane / 16 : lane / 8 % 2;
    own_ = Source::index(row, chunk + (kOver == Over::kRows ? first / 8 : 0)) * 16;
  }

  // Both count squares: `step` on the axis that is summed over, and `index` on the other.
  FA_DEVICE Square operator()(int index, int step) const {
    using Atom =
        std::conditional_t<kOver == Over::kRows, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
    const unsigned offset = kOver == Over::kRows ? offset_past<Source>(own_, 16 * step, 2 * index)
                                                 : offset_past<Source>(own_, 16 * index, 2 * step);
    Square square;
    Atom::copy(*reinterpret_cast<const cute::uint128_t*>(start_ + offset), square.x[0], square.x[1],
               square.x[2], square.x[3]);
    return square;
  }

 private:
  const uint8_t* start_;
  unsigned own_;
};

template <Over kOver, class Source>
FA_DEVICE Operand<Side::kLeft, kOver, Source> left(const Source& tile, int lane, int first = 0) {
  return Operand<Side::kLeft, kOver, Source>(tile, lane, first);
}

template <Over kOver, class Source>
FA_DEVICE Operand<Side::kRight, kOver, Source> right(const Source& tile, int lane, int first = 0) {
  return Operand<Side::kRight, kOver, Source>(tile, lane, first);
}

// sums += a * b over kInner terms. Each read of `b` is reused for all kSlabs slabs.
template <Type kType, int kInner, int kSlabs, int kColumns, class Left, class Right>
FA_DEVICE void multiply(Fragment<kColumns> (&sums)[kSlabs], const Left& a, const Right& b) {
#pragma unroll
  for (int step = 0; step < kInner / 16; ++step) {
    Square rows[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) rows[slab] = a(slab, step);
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) {
      const Square columns = b(i, step);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        mma<kType>(sums[slab], 2 * i, rows[slab], 0, columns.x[0], columns.x[1]);
        mma<kType>(sums[slab], 2 * i + 1, rows[slab], 0, columns.x[2], columns.x[3]);
      }
    }
  }
}

template <int kSlabs, int kColumns>
FA_DEVICE void clear(Fragment<kColumns> (&sums)[kSlabs]) {
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) sums[slab] = {};
}

// Rounds the 16 columns of a fragment from 16 * step on.
template <Type kType, int kColumns>
FA_DEVICE Square round_square(const Fragment<kColumns>& f, int step) {
  Square square;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    square.x[i] = pack<kType>(f.x[8 * step + 2 * i], f.x[8 * step + 2 * i + 1]);
  }
  return square;
}

// Rounds a fragment into a tile. `row` is a multiple of 16, and `column` one of kColumns.
template <Type kType, int kColumns, class Target>
FA_DEVICE void write_fragment(Target& tile, unsigned lane, unsigned row, unsigned column,
                              const Fragment<kColumns>& f) {
  auto* start = reinterpret_cast<uint8_t*>(tile.chunks) + row * Target::kChunks * 16;
  const unsigned own = Target::index(lane / 4, column / 8) * 16 + lane % 4 * 4;
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) {
    *reinterpret_cast<uint32_t*>(start + offset_past<Target>(own, i % 2 * 8, i / 2)) =
        pack<kType>(f.x[2 * i], f.x[2 * i + 1]);
  }
}

FA_DEVICE uint16_t* row_of(const Rows& t, int batch, int token, int head) {
  return static_cast<uint16_t*>(t.data) + t.offset(batch, token, head);
}

}  // namespace flashattn::gpu::nvidia
