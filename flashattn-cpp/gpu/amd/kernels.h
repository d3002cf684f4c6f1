// The plug-in's kernels, as the HIP runtime knows them.
#pragma once

#include "common/backend.h"
#include "gpu/device/grid.h"

namespace flashattn::gpu::amd {

// Loads every kernel onto the current device, once, so that no launch has to allocate or wait.
void load_kernels(int device);

// `handle` is the kernel's address in host code. `arguments` points to each of its parameters.
void launch_kernel(const Queue& queue, const void* handle, Grid grid, void** arguments);

}  // namespace flashattn::gpu::amd
