#include "core/backends.h"

#include <atomic>

#include "core/drivers.h"
#include "cpu/backend.h"

namespace flashattn {
namespace {

// CUDA 12's runtime works with any driver from 12.0 on.
constexpr int kOldestCudaDriver = 12000;
// But a driver compiles no PTX from a later toolkit than its own.
constexpr int kOldestPtxDriver = 12090;

struct Plugin {
  const char* name;
  int32_t device_type;
  int architecture;   // the compute capability of NVIDIA cards
  bool serves_newer;  // cards, through its PTX
  std::atomic<const Backend*> table;
};

Plugin& plugin(int32_t backend) {
  static Plugin sm80{"sm80", FLASHATTN_DEVICE_CUDA, 80, true, nullptr};
  static Plugin sm90{"sm90", FLASHATTN_DEVICE_CUDA, 90, false, nullptr};
  static Plugin rocm{"rocm", FLASHATTN_DEVICE_ROCM, 0, false, nullptr};
  if (backend == FLASHATTN_BACKEND_ROCM) return rocm;
  if (backend == FLASHATTN_BACKEND_SM80) return sm80;
  FA_REQUIRE(backend == FLASHATTN_BACKEND_SM90, "backend is %d; expected a FLASHATTN_BACKEND_*",
             backend);
  return sm90;
}

// Whether a released plug-in has only PTX for a card that it serves. See
// gpu/nvidia/sm80/CMakeLists.txt.
bool runs_from_ptx(const Plugin& wanted, int architecture) {
  return wanted.serves_newer && architecture / 10 != 8 && architecture / 10 != 12;
}

void require_nvidia(const Plugin& wanted, Device device, const DeviceFacts& facts) {
  if (wanted.serves_newer ? facts.architecture < wanted.architecture
                          : facts.architecture != wanted.architecture) {
    fail(FLASHATTN_UNAVAILABLE, "%s (%s) has compute capability %d.%d; %s needs %d.%d%s",
         device.label().c_str(), facts.name.c_str(), facts.architecture / 10,
         facts.architecture % 10, wanted.name, wanted.architecture / 10, wanted.architecture % 10,
         wanted.serves_newer ? " or later" : "");
  }
  const bool from_ptx = runs_from_ptx(wanted, facts.architecture);
  if (facts.driver_version < (from_ptx ? kOldestPtxDriver : kOldestCudaDriver)) {
    fail(FLASHATTN_UNAVAILABLE,
         "the NVIDIA driver is too old: it supports CUDA %d.%d, and %s needs %s",
         facts.driver_version / 1000, facts.driver_version % 1000 / 10, wanted.name,
         from_ptx ? "12.9 (driver 575) on this card, for which the driver has to compile its PTX"
                  : "12.0 (driver 525)");
  }
}

void require_instinct(Device device, const DeviceFacts& facts) {
  if (facts.target == "gfx90a" || facts.target == "gfx942" || facts.target == "gfx950") return;
  fail(FLASHATTN_UNAVAILABLE, "%s (%s) is a %s; rocm needs gfx90a, gfx942 or gfx950",
       device.label().c_str(), facts.name.c_str(), facts.target.c_str());
}

}  // namespace

Device probe_backend(int32_t backend, int32_t device_id) {
  if (backend == FLASHATTN_BACKEND_CPU) {
    FA_REQUIRE(device_id == 0, "device_id is %d; expected 0 for the CPU", device_id);
    return kCpu;
  }
  const Plugin& wanted = plugin(backend);
  const Device device{wanted.device_type, device_id};
  const DeviceFacts facts = describe(device);
  if (device.type == FLASHATTN_DEVICE_ROCM) {
    require_instinct(device, facts);
  } else {
    require_nvidia(wanted, device, facts);
  }
  return device;
}

void load_backend(int32_t backend, const char* path) {
  if (backend == FLASHATTN_BACKEND_CPU) return;
  Plugin& wanted = plugin(backend);
  if (wanted.table.load() != nullptr) return;
  FA_REQUIRE(path != nullptr, "path is NULL; expected the file of the %s plug-in", wanted.name);
  const Backend* table = open_plugin(wanted.name, path);
  if (table->version != kBackendVersion) {
    fail(FLASHATTN_UNAVAILABLE, "%s is from another release: its interface is %d; expected %d",
         path, table->version, kBackendVersion);
  }
  const Backend* none = nullptr;
  wanted.table.compare_exchange_strong(none, table);
}

const Backend& loaded_backend(int32_t backend) {
  if (backend == FLASHATTN_BACKEND_CPU) return cpu::backend();
  const Plugin& wanted = plugin(backend);
  const Backend* table = wanted.table.load();
  if (table == nullptr) {
    fail(FLASHATTN_UNAVAILABLE, "the %s plug-in is not loaded; call flashattn_backend_load first",
         wanted.name);
  }
  return *table;
}

}  // namespace flashattn
