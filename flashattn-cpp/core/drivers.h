// What the core asks of GPU drivers and plug-ins. Each function throws FLASHATTN_UNAVAILABLE, with
// the reason, if it cannot be had. drivers.cpp serves Linux, and no_drivers.cpp other systems.
#pragma once

#include "common/backend.h"
#include "core/devices.h"

namespace flashattn {

// At least 1. `type` is FLASHATTN_DEVICE_CUDA or FLASHATTN_DEVICE_ROCM.
int count_gpus(int32_t type);
DeviceFacts describe_gpu(Device device);
const Backend* open_plugin(const char* name, const char* path);

}  // namespace flashattn
