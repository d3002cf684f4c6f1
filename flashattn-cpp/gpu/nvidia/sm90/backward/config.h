// The instantiations of the backward kernel.
#pragma once

#include "common/attention.h"

namespace flashattn::gpu::nvidia::sm90 {

// CMakeLists.txt builds each for both 16-bit types, plain and featured. Values round up to the same
// size as keys.
inline constexpr int kBackwardHeadSizes[] = {64, 128, 256};

inline constexpr int kBackwardTileKeys = 128;

constexpr int backward_block_queries(int head_size) { return head_size == 64 ? 128 : 64; }

// At head size 256, dk and dv do not fit in registers together, so there are two passes.
enum class Pass { kWhole, kValues, kKeysAndQueries };

template <Type kElementType, int kSize, Pass kWhichPass, bool kHasFeatures>
struct BackwardConfig {
  static constexpr Type kType = kElementType;
  static constexpr int kHeadSize = kSize;
  static constexpr Pass kPass = kWhichPass;
  static constexpr bool kFeatured = kHasFeatures;
  static constexpr bool kMakesValues = kPass != Pass::kKeysAndQueries;
  static constexpr bool kMakesKeys = kPass != Pass::kValues;  // and queries
  static constexpr int kBlockQueries = backward_block_queries(kHeadSize);

  static constexpr int kStages = kPass == Pass::kWhole ? 3 : kMakesValues ? 2 : 1;
  static constexpr int kKeyStages = kPass == Pass::kWhole ? 2 : 1;

  static constexpr int kConsumerWarps = 8;
  static constexpr int kThreads = 384;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kConsumerRegisters = 232;
};

}  // namespace flashattn::gpu::nvidia::sm90
