// The host's side of the 8-bit forward kernel.
#pragma once

#include "gpu/nvidia/sm90/eight_bit/config.h"
#include "gpu/nvidia/sm90/eight_bit/values.h"
#include "gpu/nvidia/sm90/forward/forward.h"

namespace flashattn::gpu::nvidia::sm90 {

struct EightBitParams : ForwardParams {  // with no map of v
  TransposedValues values;
  bool has_e5m2;
  bool splits_tiles;  // whether a tile may be kept only in part
};

template <class Config>
void launch_eightbit(const Queue& queue, const EightBitParams& params);

}  // namespace flashattn::gpu::nvidia::sm90
