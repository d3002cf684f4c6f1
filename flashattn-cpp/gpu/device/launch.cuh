// The host side of the vendor layer, on which gpu/kernels is written.
#pragma once

#include "common/backend.h"
#include "gpu/device/grid.h"
#include "gpu/device/warp.cuh"
#include "vendor/launch.cuh"

namespace flashattn::gpu {

// Makes a queue's GPU current while it lives. The three functions need that.
using vendor::OnDevice;

// Each enqueues on the queue's stream, or throws.
using vendor::clear_memory;  // (queue, to, bytes)
using vendor::copy_memory;   // (queue, to, from, bytes)
using vendor::launch;        // <kernel>(queue, grid, arguments...)

}  // namespace flashattn::gpu
