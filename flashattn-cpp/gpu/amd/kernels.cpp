// clang embeds the GPU code of each source file as a bundle, and announces it and its kernels when
// the plug-in loads, through functions that HIP usually defines. They are defined here instead, so
// that the plug-in does not link HIP.
#include "gpu/amd/kernels.h"

#include <list>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "common/hip_library.h"
#include "gpu/amd/runtime.h"

namespace flashattn::gpu::amd {
namespace {

struct Kernel {
  const void* handle;
  const char* name;
};

struct Bundle {
  const void* image;
  std::vector<Kernel> kernels;
};

// What clang passes for a bundle.
struct BundleWrapper {
  uint32_t magic;
  uint32_t version;
  const void* image;
};

struct Loaded {
  std::mutex loading;
  size_t bundles = 0;  // a failed attempt is taken up from here
  // Complete, and so read without the lock, once the device has a queue.
  std::unordered_map<const void*, void*> functions;
};

// Neither is destroyed, since other threads may still be launching when the process exits.
std::list<Bundle>& bundles() {
  static auto* const all = new std::list<Bundle>;
  return *all;
}

Loaded& loaded_on(int device) {
  static auto* const all = [] {
    int count = 0;
    check(FA_HIP(hipGetDeviceCount)(&count), "counting devices");
    return new std::vector<Loaded>(count);
  }();
  return all->at(device);
}

}  // namespace

void load_kernels(int device) {
  Loaded& loaded = loaded_on(device);
  const std::lock_guard lock(loaded.loading);
  for (auto bundle = std::next(bundles().begin(), static_cast<ptrdiff_t>(loaded.bundles));
       bundle != bundles().end(); ++bundle, ++loaded.bundles) {
    if (bundle->kernels.empty()) continue;
    void* module = nullptr;
    check(FA_HIP(hipModuleLoadData)(&module, bundle->image), "loading the kernels");
    for (const Kernel& kernel : bundle->kernels) {
      check(FA_HIP(hipModuleGetFunction)(&loaded.functions[kernel.handle], module, kernel.name),
            "finding a kernel");
    }
  }
}

void launch_kernel(const Queue& queue, const void* handle, Grid grid, void** arguments) {
  // Not an invalid argument, since the call's earlier kernels may have run.
  if (int64_t{grid.blocks} * grid.threads > UINT32_MAX) {
    fail(FLASHATTN_FAILURE,
         "the call needs %d blocks of %d threads; expected under 2^32 threads, which is HIP's "
         "limit, so split the batch or the heads",
         grid.blocks, grid.threads);
  }
  void* kernel = loaded_on(queue.device).functions.at(handle);
  check(FA_HIP(hipModuleLaunchKernel)(kernel, grid.blocks, 1, 1, grid.threads, 1, 1,
                                      grid.shared_bytes, queue.handle, arguments, nullptr),
        "launching a kernel");
}

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

void* __hipRegisterFatBinary(const BundleWrapper* wrapper) {
  return &bundles().emplace_back(Bundle{wrapper->image, {}});
}

// clang passes six more arguments, which say nothing.
int __hipRegisterFunction(void* bundle, const void* handle, const char* /*host_name*/,
                          const char* name) {
  static_cast<Bundle*>(bundle)->kernels.push_back({handle, name});
  return 0;
}

void __hipRegisterVar() {}
void __hipUnregisterFatBinary() {}

// Only the stubs for <<<...>>> call these two, and nothing calls those.
int __hipPopCallConfiguration() { return hip::kInvalidConfiguration; }
int hipLaunchKernel() { return hip::kInvalidConfiguration; }
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace flashattn::gpu::amd
