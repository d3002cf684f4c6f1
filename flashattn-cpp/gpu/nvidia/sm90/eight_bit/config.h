// The instantiations of the 8-bit forward kernel.
#pragma once

#include "common/attention.h"

namespace flashattn::gpu::nvidia::sm90 {

// CMakeLists.txt builds each. The types are chosen at run time.
inline constexpr int kEightBitHeadSizes[] = {64, 128, 256};

// A block of keys is loaded at once, and multiplied in steps of this many. They share a scale.
inline constexpr int kStepKeys = 64;

constexpr int eight_bit_warpgroups(int head_size) { return head_size == 256 ? 2 : 3; }
constexpr int eight_bit_block_keys(int head_size) { return head_size == 256 ? 64 : 128; }

// The smallest that holds the call's heads, which are at most kLargestTunedHead.
inline int eight_bit_head_size(const Attention& a) {
  const int* size = kEightBitHeadSizes;
  while (*size < greater(a.head_size, a.value_size)) ++size;
  return *size;
}

template <int kSize, bool kInt8>
struct EightBitConfig {
  static constexpr int kHeadSize = kSize;   // of values too
  static constexpr bool kIntegers = kInt8;  // q and k
  static constexpr int kKeyRowBytes = greater(kHeadSize, 128);
  static constexpr int kWarpgroups = eight_bit_warpgroups(kHeadSize);
  static constexpr int kBlockKeys = eight_bit_block_keys(kHeadSize);
  static constexpr int kBlockSteps = kBlockKeys / kStepKeys;
  static constexpr int kStages = kHeadSize == 256 ? 2 : 3;
  static constexpr bool kQueriesInRegisters = true;
  // The tensor cores keep only 14 bits of an fp8 sum: see intervals.cuh.
  static constexpr int kHalfInterval = (kHeadSize == 256 ? 1024 : 512) / kStepKeys;  // in steps
  static constexpr bool kFeatured = false;
  static constexpr bool kSkipsBlocks = true;
  static constexpr bool kMixesHeads = false;

  static constexpr int kConsumerWarps = 4 * kWarpgroups;
  static constexpr int kThreads = 128 * (kWarpgroups + 1);
  static constexpr int kLoaderWarps = 3;
  static constexpr int kProducerRegisters = kWarpgroups == 2 ? 40 : 32;
  static constexpr int kConsumerRegisters = kWarpgroups == 2 ? 232 : 160;
};

}  // namespace flashattn::gpu::nvidia::sm90
