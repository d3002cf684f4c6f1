// The shared-memory tiles of the sm80 kernels.
#pragma once

#include "gpu/nvidia/tile.cuh"

namespace flashattn::gpu::nvidia::sm80 {}  // namespace flashattn::gpu::nvidia::sm80
