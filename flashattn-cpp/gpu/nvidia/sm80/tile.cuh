// The names that both kernels take from the shared tiles.
#pragma once

#include "gpu/nvidia/tile.cuh"

namespace flashattn::gpu::nvidia::sm80 {}  // namespace flashattn::gpu::nvidia::sm80
