// The instructions in which the lanes of a wave work together.
#pragma once

#include "tests/emulator/lane.h"

namespace flashattn::emulator {

struct Wave {
  Fiber lanes[kWaveLanes];
  Quad operands[kWaveLanes];
  Quad sums[kWaveLanes];
  uint64_t active;  // the lanes that have not returned
};

// Sets each lane's result.
void execute(Operation operation, Wave& wave);

}  // namespace flashattn::emulator
