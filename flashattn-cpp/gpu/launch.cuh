// The host side of the layer that shared kernels are written over.
#pragma once

#include "common/backend.h"
#include "gpu/grid.h"
#include "gpu/warp.cuh"

#if defined(__CUDACC__)
#include "cuda/launch.cuh"
#define FA_VENDOR cuda
#else
#include "rocm/launch.h"
#define FA_VENDOR rocm
#endif

namespace flashattn::gpu {

// Makes a queue's GPU current while it lives. The three functions need that.
using FA_VENDOR::OnDevice;

// Each adds to the queue's stream, and throws if it cannot.
using FA_VENDOR::clear_memory;  // (queue, to, bytes)
using FA_VENDOR::copy_memory;   // (queue, to, from, bytes)
using FA_VENDOR::launch;        // <kernel>(queue, grid, arguments...)

}  // namespace flashattn::gpu

#undef FA_VENDOR
