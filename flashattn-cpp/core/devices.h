// What hardware is present, found by asking its driver and without any plug-in.
#pragma once

#include <string>

#include "flashattn.h"

namespace flashattn {

struct Device {
  int32_t type;
  int32_t id;

  bool operator==(Device other) const { return type == other.type && id == other.id; }
  bool operator!=(Device other) const { return !(*this == other); }
  // "cpu", "cuda:0" or "rocm:0".
  std::string label() const;
};

inline constexpr Device kCpu{FLASHATTN_DEVICE_CPU, 0};

struct DeviceFacts {
  std::string name;
  uint64_t memory = 0;
  int architecture = 0;     // 90 for compute capability 9.0
  int driver_version = 0;   // 12040 for a driver that supports CUDA 12.4
  std::string target = {};  // of an AMD GPU, such as gfx942
};

// Both throw FLASHATTN_UNAVAILABLE, with the reason, if there is no such device.
int count_devices(int32_t type);
DeviceFacts describe(Device device);

}  // namespace flashattn
