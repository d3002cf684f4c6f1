// How scores get from global memory to the registers of a tensor-core operand.
#pragma once

#include "gpu/kernels/softmax/numbers.cuh"
#include "gpu/nvidia/mma.cuh"

namespace flashattn::gpu::nvidia::matmul {

using online::kChunkBytes;
using online::misalignment;
using online::number_in;

// A step takes this much of each row.
inline constexpr int kStepBytes = 128;
inline constexpr int kStepChunks = kStepBytes / kChunkBytes;

// A warp's rows for one step. Each is copied as the aligned chunks that it touches, and so starts
// as far into its first chunk as it does in global memory. The spare chunk also spreads the banks.
struct alignas(128) ScoreTile {
  cute::uint128_t chunks[kLanes][kStepChunks + 1];

  FA_DEVICE const cute::uint128_t& at(int row, int chunk) const { return chunks[row][chunk]; }

  // Starts to copy `bytes`, up to kStepBytes, of each of the `rows` that exist.
  FA_DEVICE void load(int lane, const uint8_t* first, int64_t row_bytes, int rows, int bytes) {
    const int row = lane / kStepChunks;
    const uint8_t* start = first + row * row_bytes;
#pragma unroll
    for (int down = 0; down < kLanes; down += kDown, start += kDown * row_bytes) {
      load_chunk(row + down, lane % kStepChunks, start, row + down < rows, bytes);
    }
    load_chunk(lane, kStepChunks, first + lane * row_bytes, lane < rows, bytes);
  }

  // Likewise if the rows are aligned and nothing is missing.
  FA_DEVICE void load_whole(int lane, const uint8_t* first, int64_t row_bytes) {
    const int row = lane / kStepChunks;
    const int chunk = lane % kStepChunks;
    const uint8_t* from = first + row * row_bytes + chunk * kChunkBytes;
#pragma unroll
    for (int down = 0; down < kLanes; down += kDown, from += kDown * row_bytes) {
      copy(chunks[row + down][chunk], from, true);
    }
  }

 private:
  static constexpr int kDown = kLanes / kStepChunks;  // the rows that the warp copies at a time

  FA_DEVICE void load_chunk(int row, int chunk, const uint8_t* start, bool exists, int bytes) {
    const int offset = chunk * kChunkBytes - misalignment(start);
    copy(chunks[row][chunk], start + offset, exists && offset < bytes);
  }

  // L2 also fetches the next step's bytes, since DRAM is inefficient at 128 bytes a row.
  FA_DEVICE static void copy(cute::uint128_t& to, const void* from, bool exists) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(
                     cute::cast_smem_ptr_to_uint(&to)),
                 "l"(from), "r"(exists ? kChunkBytes : 0));
  }
};

// One step of 16 rows, laid out like a Fragment but still in the scores' own type.
template <Type kType>
class RawScores {
 public:
  static constexpr int kKeys = kStepBytes / bytes_of(kType);

  // From rows that start at their first chunks.
  template <class Tile>
  FA_DEVICE void read(Tile& tile, int first_row, int lane) {
    if constexpr (kPerWord == 1) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
#pragma unroll
        for (int i = 0; i < kWords; i += 2) {
          const auto& chunk = tile.at(first_row + lane / 4 + 8 * r, i + lane % 4 / 2);
          const uint2 pair = reinterpret_cast<const uint2*>(&chunk)[lane % 2];
          words_[r][i] = pair.x;
          words_[r][i + 1] = pair.y;
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 2) {
        cute::SM75_U32x4_LDSM_N::copy(tile.at(first_row + lane % 16, i + lane / 16), words_[0][i],
                                      words_[1][i], words_[0][i + 1], words_[1][i + 1]);
      }
    }
  }

  // Reads row r, which starts at `row`.
  FA_DEVICE void read_row(int r, const void* row, int lane) {
    using Bits = std::conditional_t<kPerWord == 1, uint32_t, uint16_t>;
    const Bits* own = static_cast<const Bits*>(row) + 2 * (lane % 4);
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int key = key_of(i * kPerWord);
      words_[r][i] = kPerWord == 1 ? own[key] : __byte_perm(own[key], own[key + 1], 0x5410);
    }
  }

  // Multiplies row r by a sign, and sets it to -inf from the key `visible` on.
  FA_DEVICE void prepare(int r, float sign, int visible, int lane) {
    const int end = visible - 2 * (lane % 4);
    const auto changed = [&](int i) { return key_of(i) < end ? at(r, i) * sign : -kInfinity; };
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      words_[r][i] = kPerWord == 1 ? __float_as_uint(changed(i))
                                   : pack<kType>(changed(2 * i), changed(2 * i + 1));
    }
  }

  // Of this lane's elements.
  FA_DEVICE float row_max(int r) const {
    uint32_t own_max = words_[r][0];
#pragma unroll
    for (int i = 1; i < kWords; ++i) {
      if constexpr (kType == Type::kFp32) {
        own_max = __float_as_uint(fmaxf(__uint_as_float(own_max), at(r, i)));
      } else if constexpr (kType == Type::kBf16) {
        asm("max.bf16x2 %0, %0, %1;" : "+r"(own_max) : "r"(words_[r][i]));
      } else {
        asm("max.f16x2 %0, %0, %1;" : "+r"(own_max) : "r"(words_[r][i]));
      }
    }
    return fmaxf(number_in<kType>(own_max, 0), number_in<kType>(own_max, 1));
  }

  // The i-th of this lane's elements in its row r.
  FA_DEVICE float at(int r, int i) const {
    return number_in<kType>(words_[r][i / kPerWord], i % kPerWord);
  }

 private:
  static constexpr int kPerWord = 4 / bytes_of(kType);
  static constexpr int kWords = kStepChunks;

  // Counted from the lane's first.
  FA_DEVICE static int key_of(int i) { return i / 2 * 8 + i % 2; }

  uint32_t words_[2][kWords];
};

}  // namespace flashattn::gpu::nvidia::matmul
