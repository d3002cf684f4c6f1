#include "core/drivers.h"

#include <array>
#include <cstring>

#include "common/hip_library.h"

namespace flashattn {
namespace {

// The few calls of NVIDIA's driver API that the core needs. None of them creates a context.
class CudaDriver {
 public:
  static const CudaDriver& get() {
    static const CudaDriver driver;
    return driver;
  }

  int count() const {
    int devices = 0;
    call("cuDeviceGetCount", &devices);
    return devices;
  }

  DeviceFacts describe(int ordinal) const {
    constexpr int kMajorAttribute = 75;
    constexpr int kMinorAttribute = 76;
    int device = 0;
    int major = 0;
    int minor = 0;
    size_t memory = 0;
    std::array<char, 128> name{};
    DeviceFacts facts;
    call("cuDeviceGet", &device, ordinal);
    call("cuDeviceGetName", name.data(), static_cast<int>(name.size() - 1), device);
    call("cuDeviceTotalMem_v2", &memory, device);
    call("cuDeviceGetAttribute", &major, kMajorAttribute, device);
    call("cuDeviceGetAttribute", &minor, kMinorAttribute, device);
    call("cuDriverGetVersion", &facts.driver_version);
    facts.name = name.data();
    facts.memory = memory;
    facts.architecture = 10 * major + minor;
    return facts;
  }

 private:
  CudaDriver() : library_("libcuda.so.1", "NVIDIA driver") { call("cuInit", 0U); }

  template <class... Args>
  void call(const char* name, Args... args) const {
    const int status = library_.find<int(Args...)>(name)(args...);
    if (status == 0) return;
    const char* cause = nullptr;
    library_.find<int(int, const char**)>("cuGetErrorString")(status, &cause);
    fail(FLASHATTN_UNAVAILABLE, "the NVIDIA driver's %s failed with error %d: %s", name, status,
         cause != nullptr ? cause : "unknown cause");
  }

  Library library_;
};

void check_hip(hip::Status status, const char* doing) {
  if (status == hip::kSuccess) return;
  FA_HIP(hipGetLastError)();
  if (status == hip::kNoDevice) fail(FLASHATTN_UNAVAILABLE, "the HIP runtime finds no GPU");
  fail(FLASHATTN_UNAVAILABLE, "the HIP runtime failed %s, with error %d: %s", doing, status,
       FA_HIP(hipGetErrorString)(status));
}

int count_amd_gpus() {
  int count = 0;
  const hip::Status status = FA_HIP(hipGetDeviceCount)(&count);
  check_hip(status == hip::kSuccess && count == 0 ? hip::kNoDevice : status, "counting GPUs");
  return count;
}

DeviceFacts describe_amd_gpu(int ordinal) {
  hip::DeviceProperties device{};
  check_hip(FA_HIP(hipGetDevicePropertiesR0600)(&device, ordinal), "describing a GPU");
  DeviceFacts facts{device.name, device.memory};
  facts.target.assign(device.architecture, std::strcspn(device.architecture, ":"));
  if (facts.name.empty()) facts.name = facts.target;
  return facts;
}

}  // namespace

int count_gpus(int32_t type) {
  if (type == FLASHATTN_DEVICE_ROCM) return count_amd_gpus();
  const int count = CudaDriver::get().count();
  if (count == 0) fail(FLASHATTN_UNAVAILABLE, "the NVIDIA driver finds no GPU");
  return count;
}

DeviceFacts describe_gpu(Device device) {
  return device.type == FLASHATTN_DEVICE_ROCM ? describe_amd_gpu(device.id)
                                              : CudaDriver::get().describe(device.id);
}

const Backend* open_plugin(const char* name, const char* path) {
  const std::string symbol = std::string(kPluginSymbolPrefix) + name;
  return Library(path, "plug-in").find<const Backend*()>(symbol.c_str())();
}

}  // namespace flashattn
