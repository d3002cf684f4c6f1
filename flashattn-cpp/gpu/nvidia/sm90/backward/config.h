// The instantiations of the backward kernel.
#pragma once

#include "common/attention.h"

namespace flashattn::gpu::nvidia::sm90 {

// CMakeLists.txt builds each for both 16-bit types and every BackwardOptions. Values round up to
// the same size as keys.
inline constexpr int kBackwardHeadSizes[] = {64, 128, 256};

inline constexpr int kBackwardTileKeys = 128;

constexpr int backward_block_queries(int head_size) { return head_size == 64 ? 128 : 64; }

// At head size 256, dk and dv do not fit in registers together, so there are two passes.
enum class Pass { kWhole, kValues, kKeysAndQueries };

// kLight has masks, ranges, a bias and block masks of whole tiles, at the plain kernel's speed in
// plain tiles. The next two are only for a whole pass: one loads the bias by TMA, and the other
// adds dropout.
enum class BackwardOptions { kNone, kLight, kStagedBias, kDropout, kAll };

template <Type kElementType, int kSize, Pass kWhichPass, BackwardOptions kOptions>
struct BackwardConfig {
  static constexpr Type kType = kElementType;
  static constexpr int kHeadSize = kSize;
  static constexpr Pass kPass = kWhichPass;
  static constexpr bool kFeatured = kOptions != BackwardOptions::kNone;
  static constexpr bool kAllOptions = kOptions == BackwardOptions::kAll;
  static constexpr bool kStagesBias = kOptions == BackwardOptions::kStagedBias;
  static constexpr bool kDrops = kOptions == BackwardOptions::kDropout;
  static constexpr bool kMakesValues = kPass != Pass::kKeysAndQueries;
  static constexpr bool kMakesKeys = kPass != Pass::kValues;  // and queries
  static constexpr int kBlockQueries = backward_block_queries(kHeadSize);

  static constexpr int kStages = kPass == Pass::kWhole && !kStagesBias ? 3 : kMakesValues ? 2 : 1;
  static constexpr int kKeyStages = kPass == Pass::kWhole ? 2 : 1;

  static constexpr int kConsumerWarps = 8;
  static constexpr int kThreads = 384;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kConsumerRegisters = 232;
};

}  // namespace flashattn::gpu::nvidia::sm90
