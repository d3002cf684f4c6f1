// The tile sizes of the fp32 kernels.
#pragma once

#include <iterator>
#include <type_traits>

#include "gpu/nvidia/fragment.cuh"

namespace flashattn::gpu::nvidia::fp32 {

// A block of threads holds some rows of the scores, and streams their columns.
struct Shape {
  int head_size;  // of keys and of values, padded
  int rows;
  int columns;  // of a step
  int warps;
  int slabs;   // of a warp
  int blocks;  // that a multiprocessor's registers hold

  FA_INLINE constexpr int threads() const { return warps * kLanes; }
  FA_INLINE constexpr int warp_rows() const { return slabs * kWarpRows; }
  // A team is the warps that cover the rows. In forward a second one only loads, and in backward it
  // sums half of the channels.
  FA_INLINE constexpr int teams() const { return warps * warp_rows() / rows; }
};

inline constexpr Shape kForwardShapes[] = {{32, 128, 64, 4, 2, 2},
                                           {64, 128, 64, 4, 2, 2},
                                           {128, 128, 32, 4, 2, 2},
                                           {256, 64, 16, 4, 1, 2}};
// For short sequences, and for calls that would not fill the GPU.
inline constexpr Shape kSmallForwardShapes[] = {
    {32, 64, 32, 4, 1, 4}, {64, 64, 32, 4, 1, 4}, {128, 64, 32, 4, 1, 3}};
// The jars have room for the last of them only once, in the plug-in that has clusters.
inline constexpr int kLargestSmallHead = kHasClusters ? 128 : 64;
inline constexpr Shape kDecodeShapes[] = {
    {64, 16, 16, 1, 1, 12}, {128, 16, 16, 1, 1, 8}, {256, 16, 16, 2, 1, 4}};
// Backward's two kernels, for the same head sizes: one holds queries, and the other keys.
inline constexpr Shape kQueryShapes[] = {
    {32, 128, 32, 4, 2, 3}, {64, 64, 64, 4, 1, 3}, {128, 64, 32, 4, 1, 2}, {256, 32, 16, 4, 1, 2}};
inline constexpr Shape kKeyShapes[] = {
    {32, 64, 64, 4, 1, 3}, {64, 64, 32, 4, 1, 3}, {128, 64, 32, 4, 1, 2}, {256, 32, 16, 4, 1, 2}};

// Returns use(index), with the index of the first shape that holds a call's heads as a constant.
template <const auto& kShapes, int kIndex = 0, class Use>
auto with_shape(const Attention& a, const Use& use) {
  if constexpr (kIndex + 1 < std::size(kShapes)) {
    if (greater(a.head_size, a.value_size) > kShapes[kIndex].head_size) {
      return with_shape<kShapes, kIndex + 1>(a, use);
    }
  }
  return use(std::integral_constant<int, kIndex>{});
}

template <const auto& kShapes>
Shape shape_of(const Attention& a) {
  return with_shape<kShapes>(a, [](int index) { return kShapes[index]; });
}

}  // namespace flashattn::gpu::nvidia::fp32
