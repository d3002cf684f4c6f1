// A matrix of 16-bit numbers in shared memory, in the layout that TMA writes and wgmma reads.
// 8-bit numbers go in pairs.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/swizzle.hpp>

#include "gpu/nvidia/fragment.cuh"
#include "gpu/nvidia/sm90/pipeline.cuh"
#include "gpu/nvidia/sm90/tensor_map.h"

namespace flashattn::gpu::nvidia::sm90 {

inline constexpr int kWarpgroupRows = 64;

// Panels of 64 columns lie one after another. A panel's rows are 128 bytes, with their 16-byte
// groups swizzled so that eight rows of one group fall into different banks.
template <int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static_assert(kRows % 8 == 0 && kColumns % kPanelColumns == 0);
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kRowBytes = 2 * kPanelColumns;
  static constexpr int kPanelBytes = kRows * kRowBytes;

  uint8_t panels[kPanels][kPanelBytes];

  // The 8 columns from 8 * group on.
  FA_DEVICE cute::uint128_t& at(int row, int group) {
    const int offset = cute::Swizzle<3, 4, 3>::apply(row * kRowBytes + group % 8 * 16);
    return *reinterpret_cast<cute::uint128_t*>(&panels[group / 8][offset]);
  }

  // The warp reads 16 rows as a fragment, or if `rows` is 1, the first in place of each.
  template <int kWidth>
  FA_DEVICE void read(int first_row, PackedFragment<kWidth>& f, int rows = kWarpRows) {
    static_assert(kWidth <= kColumns);
    const int lane = lane_index();
#pragma unroll
    for (int g = 0; g < kWidth / 8; g += 2) {
      cute::SM75_U32x4_LDSM_N::copy(at(first_row + (lane & (rows - 1)), g + lane / 16), f.at(0, g),
                                    f.at(1, g), f.at(0, g + 1), f.at(1, g + 1));
    }
  }

  // The warp reads 16 columns of 16 rows as a fragment, with the tile's columns for its rows.
  FA_DEVICE void read_transposed(int first_row, int first_column, PackedFragment<16>& f) {
    const int lane = lane_index();
    cute::SM75_U16x8_LDSM_T::copy(
        at(first_row + lane / 16 * 8 + lane % 8, first_column / 8 + lane / 8 % 2), f.at(0, 0),
        f.at(1, 0), f.at(0, 1), f.at(1, 1));
  }

  // If its numbers are halves of floats: the lane's pair in a row, among the 8 floats
  // from 8 * group on.
  FA_DEVICE float2 read_floats(int row, int group) {
    const int part = lane_index() % 4;
    return reinterpret_cast<const float2*>(&at(row, 2 * group + part / 2))[part % 2];
  }

  // The warp writes a fragment to 16 rows, from a row and a column on.
  template <int kWidth>
  FA_DEVICE void write(int first_row, int column, const PackedFragment<kWidth>& f,
                       unsigned lane = lane_index()) {
#pragma unroll
    for (int g = 0; g < kWidth / 8; g += 2) {
      cute::SM90_U32x4_STSM_N::copy(f.at(0, g), f.at(1, g), f.at(0, g + 1), f.at(1, g + 1),
                                    at(first_row + lane % 16, column / 8 + g + lane / 16));
    }
  }

  // The warp zeroes the rows from `first_row` on.
  FA_DEVICE void clear_from(int first_row) {
    for (int i = first_row * kRowBytes + 16 * lane_index(); i < kPanelBytes; i += 16 * kLanes) {
#pragma unroll
      for (auto& panel : panels) *reinterpret_cast<uint4*>(&panel[i]) = {};
    }
  }

  // Likewise the rows for which is_cleared(row) holds.
  template <class Predicate>
  FA_DEVICE void clear_rows(const Predicate& is_cleared) {
#pragma unroll 1
    for (int first = 0; first < kRows; first += kLanes) {
      const uint32_t cleared = ballot(is_cleared(first + lane_index()));
#pragma unroll 2
      for (int i = 16 * lane_index(); i < kLanes * kRowBytes; i += 16 * kLanes) {
        if ((cleared >> (i / kRowBytes) & 1) == 0) continue;
#pragma unroll
        for (auto& panel : panels) *reinterpret_cast<uint4*>(&panel[first * kRowBytes + i]) = {};
      }
      __syncwarp();
    }
  }
};

// Orders the warp's shared-memory accesses before any TMA or wgmma that one of its lanes next
// starts or signals.
FA_DEVICE void publish_shared_accesses() {
  fence_async_proxy();
  __syncwarp();
}

}  // namespace flashattn::gpu::nvidia::sm90
