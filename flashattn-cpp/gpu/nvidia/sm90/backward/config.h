// The instantiations of the backward kernel.
#pragma once

#include "common/attention.h"

namespace flashattn::gpu::nvidia::sm90 {

struct BackwardShape {
  int head_size;
  int value_size;
  bool has_options;  // whether it is built for every BackwardOptions, or only for none

  // Of a tile of keys, and of dQ: whole panels.
  constexpr int key_columns() const { return round_up(head_size, 64); }
  // Beyond this, dk and dv do not fit in registers together.
  constexpr bool has_two_passes() const { return head_size > 128; }
  constexpr int block_queries() const { return head_size == 64 ? 128 : 64; }
};

// A call takes the first that suits it. CMakeLists.txt builds each for both 16-bit types.
inline constexpr BackwardShape kBackwardShapes[] = {{64, 64, true},    {96, 96, false},
                                                    {128, 128, true},  {192, 128, false},
                                                    {192, 192, false}, {256, 256, true}};

inline constexpr int kBackwardTileKeys = 128;

enum class Pass { kWhole, kValues, kKeysAndQueries };

// kLight has masks, ranges, a bias and block masks of whole tiles, at the plain kernel's speed in
// plain tiles. The next two are only for a whole pass: one loads the bias by TMA, and the other
// adds dropout.
enum class BackwardOptions { kNone, kLight, kStagedBias, kDropout, kAll };

template <Type kElementType, int kShapeIndex, Pass kWhichPass, BackwardOptions kOptions>
struct BackwardConfig {
  static constexpr Type kType = kElementType;
  static constexpr BackwardShape kShape = kBackwardShapes[kShapeIndex];
  static constexpr int kHeadSize = kShape.head_size;
  static constexpr int kValueSize = kShape.value_size;
  static constexpr int kKeyColumns = kShape.key_columns();
  static constexpr Pass kPass = kWhichPass;
  static constexpr bool kFeatured = kOptions != BackwardOptions::kNone;
  static constexpr bool kAllOptions = kOptions == BackwardOptions::kAll;
  static constexpr bool kStagesBias = kOptions == BackwardOptions::kStagedBias;
  static constexpr bool kDrops = kOptions == BackwardOptions::kDropout;
  static constexpr bool kMakesValues = kPass != Pass::kKeysAndQueries;
  static constexpr bool kMakesKeys = kPass != Pass::kValues;  // and queries
  static constexpr int kBlockQueries = kShape.block_queries();

  static constexpr int kStages = kPass == Pass::kWhole && !kStagesBias ? 3
                                 : kMakesValues || kHeadSize < 256     ? 2
                                                                       : 1;
  static constexpr int kKeyStages = kPass == Pass::kWhole ? 2 : 1;
  // Whether a step computes all of the previous one's dQ, so that the warpgroups may drift apart.
  static constexpr bool kDefersQueries = kMakesKeys && kStages > 1;
  // Whether steps wait ahead for the next Q and the next turn. The plain kernel for heads of 64
  // gains nothing by it, and loses on short sequences.
  static constexpr bool kLooksAhead = kHeadSize > 64 || kFeatured;
  // Whether the registers have room to read lse and delta ahead.
  static constexpr bool kHoldsTerms = kStages > 1 && !kFeatured && kLooksAhead;

  static constexpr int kConsumerWarps = 8;
  static constexpr int kThreads = 384;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kConsumerRegisters = 232;
};

}  // namespace flashattn::gpu::nvidia::sm90
