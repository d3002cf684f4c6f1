#include "core/devices.h"

#include "core/drivers.h"
#include "cpu/backend.h"

namespace flashattn {

std::string Device::label() const {
  if (*this == kCpu) return "cpu";
  const std::string number = ":" + std::to_string(id);
  if (type == FLASHATTN_DEVICE_CUDA) return "cuda" + number;
  if (type == FLASHATTN_DEVICE_ROCM) return "rocm" + number;
  return "device type " + std::to_string(type) + number;
}

int count_devices(int32_t type) {
  if (type == FLASHATTN_DEVICE_CPU) return 1;
  FA_REQUIRE(type == FLASHATTN_DEVICE_CUDA || type == FLASHATTN_DEVICE_ROCM,
             "device_type is %d; expected a FLASHATTN_DEVICE_*", type);
  return count_gpus(type);
}

DeviceFacts describe(Device device) {
  const int count = count_devices(device.type);
  if (device.id < 0 || device.id >= count) {
    fail(FLASHATTN_UNAVAILABLE, "there is no %s; devices of its kind are numbered 0 to %d",
         device.label().c_str(), count - 1);
  }
  return device == kCpu ? DeviceFacts{cpu::processor_name()} : describe_gpu(device);
}

}  // namespace flashattn
