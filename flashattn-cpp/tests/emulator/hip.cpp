// The functions of libamdhip64 that the library uses, which refuse what the real ones refuse.
#include <cxxabi.h>

#include <cstdio>
#include <cstring>
#include <memory>
#include <mutex>
#include <utility>

#pragma GCC visibility push(default)
#include "tests/emulator/graphs.h"
#pragma GCC visibility pop

#include "tests/emulator/code_object.h"
#include "tests/emulator/grid.h"
#include "tests/emulator/image.h"
#include "tests/emulator/lds.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/settings.h"
#include "tests/emulator/streams.h"

namespace flashattn::hip {
namespace {

using namespace emulator;

// Few, so that the grids of persistent kernels stay small, but enough to split work between them.
constexpr int kComputeUnits = 3;

struct Function {
  KernelFacts facts;
  int device;
  const HostKernel* kernel = nullptr;
};

using Module = std::vector<Function>;

struct Thread {
  int device = 0;
  int capture_mode = 0;
  Status last = kSuccess;
  char cause[400] = {};
};

thread_local Thread thread;
std::mutex one_at_a_time;

template <class Body>
Status call(const Body& body) noexcept {
  const auto report = [](Status status, const char* cause) {
    (void)std::snprintf(thread.cause, sizeof thread.cause, "%s", cause);
    return thread.last = status;
  };
  try {
    const std::lock_guard lock(one_at_a_time);
    require(!settings().gpus.empty(), kNoDevice, "no ROCm-capable device is detected");
    body();
    return kSuccess;
  } catch (const Failure& failure) {
    return report(failure.status, failure.cause.c_str());
  } catch (const std::exception& error) {
    return report(kLaunchFailure, error.what());
  }
}

// For what allocates or waits.
template <class Body>
Status call_outside_captures(const Body& body) noexcept {
  return call([&] {
    if (thread.capture_mode != kCaptureModeRelaxed) Stream::disturb_captures();
    body();
  });
}

Stream& stream_of(void* handle) { return Stream::of(handle, thread.device); }

const std::string& architecture_of(int device) {
  require(static_cast<size_t>(device) < settings().gpus.size(), kInvalidDevice, "no such device");
  return settings().gpus[device];
}

// Whether an address is of device or pinned memory, which must then hold all the bytes.
bool is_registered(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) - memory::range >= memory::kRangeBytes) return false;
  require(memory::find(address, bytes) != nullptr, kInvalidValue, "not within one allocation");
  return true;
}

std::string demangled(const std::string& name) {
  const std::unique_ptr<char, void (*)(void*)> text(
      abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr), std::free);
  return text ? text.get() : name;
}

// Copies the arguments by the sizes that the code object gives, as HIP does.
Work launch_of(const Function& function, Launch launch, void** arguments) {
  const std::vector<Parameter>& parameters = function.facts.parameters;
  const size_t bytes = parameters.back().offset + parameters.back().bytes;
  std::vector<Quad> segment(bytes / sizeof(Quad) + 1);
  for (const Parameter& parameter : parameters) {
    std::memcpy(reinterpret_cast<char*>(segment.data()) + parameter.offset, *arguments++,
                parameter.bytes);
  }
  return [&function, launch, segment](int64_t& allowance) mutable {
    std::vector<void*> copies;
    copies.reserve(function.facts.parameters.size());
    for (const Parameter& parameter : function.facts.parameters) {
      copies.push_back(reinterpret_cast<char*>(segment.data()) + parameter.offset);
    }
    try {
      run(launch, copies.data(), allowance);
    } catch (const Failure& failure) {
      throw Failure{failure.status, failure.cause + " of " + demangled(function.facts.name)};
    }
  };
}

}  // namespace

const char* hipGetErrorName(Status status) {
  thread_local char name[32];
  (void)std::snprintf(name, sizeof name, "emulated error %d", status);
  return name;
}

// Says more than HIP would: the cause of the thread's last failure.
const char* hipGetErrorString(Status /*status*/) { return thread.cause; }

Status hipGetLastError() { return std::exchange(thread.last, kSuccess); }

Status hipRuntimeGetVersion(int* version) {
  *version = 7 * kVersionsPerMajor;
  return kSuccess;
}

Status hipGetDeviceCount(int* count) {
  return call([&] { *count = static_cast<int>(settings().gpus.size()); });
}

Status hipGetDevicePropertiesR0600(DeviceProperties* properties, int device) {
  return call([&] {
    *properties = {};
    architecture_of(device).copy(properties->architecture, sizeof properties->architecture - 1);
    (void)std::snprintf(properties->name, sizeof properties->name, "Emulated AMD GPU");
    properties->memory = memory::kDeviceBytes;
    properties->block_shared_bytes = lds::kBytes;
    properties->compute_units = kComputeUnits;
  });
}

Status hipGetDevice(int* device) {
  return call([&] { *device = thread.device; });
}

Status hipSetDevice(int device) {
  return call([&] {
    architecture_of(device);
    thread.device = device;
  });
}

Status hipStreamCreateWithFlags(void** stream, unsigned flags) {
  return call([&] {
    require(flags <= kStreamNonBlocking, kInvalidValue, "unknown flags");
    *stream = Stream::create(thread.device);
  });
}

Status hipStreamDestroy(void* stream) {
  return call([&] {
    require(stream != nullptr, kInvalidHandle, "the default stream cannot be destroyed");
    Stream::destroy(stream_of(stream));
  });
}

Status hipStreamSynchronize(void* stream) {
  return call_outside_captures([&] { stream_of(stream).wait(); });
}

Status hipStreamIsCapturing(void* stream, int* capture_status) {
  return call([&] { *capture_status = stream_of(stream).capture_status(); });
}

Status hipThreadExchangeStreamCaptureMode(int* mode) {
  return call([&] { std::swap(*mode, thread.capture_mode); });
}

Status hipStreamGetCaptureInfo_v2(void* stream, int* capture_status, unsigned long long* id,
                                  void** graph, void* const** dependencies, size_t* count) {
  return call([&] {
    require(dependencies == nullptr && count == nullptr, kInvalidValue, "nodes are not emulated");
    *capture_status = stream_of(stream).capture_status();
    *id = stream_of(stream).capture_id();
    *graph = stream_of(stream).captured();
  });
}

Status hipUserObjectCreate(void** object, void* argument, void (*destroy)(void*),
                           unsigned references, unsigned flags) {
  return call([&] {
    require(references == 1 && flags == kUserObjectNoDestructorSync, kInvalidValue,
            "only one reference is emulated");
    *object = new std::shared_ptr<void>(argument, destroy);
  });
}

// The object becomes a node that does nothing, which instances and launches copy.
Status hipGraphRetainUserObject(void* graph, void* object, unsigned references, unsigned flags) {
  return call([&] {
    require(references == 1 && flags == kGraphUserObjectMove, kInvalidValue,
            "only moving a reference is emulated");
    const std::unique_ptr<std::shared_ptr<void>> moved(static_cast<std::shared_ptr<void>*>(object));
    static_cast<Graph*>(graph)->emplace_back([kept = *moved](int64_t& /*allowance*/) {});
  });
}

Status hipEventCreateWithFlags(void** event, unsigned flags) {
  return call([&] {
    require(flags == kEventDisableTiming, kInvalidValue, "timing is not emulated");
    *event = new Stream::Mark;
  });
}

Status hipEventDestroy(void* event) {
  return call([&] { delete static_cast<Stream::Mark*>(event); });
}

Status hipEventRecord(void* event, void* stream) {
  return call([&] { *static_cast<Stream::Mark*>(event) = stream_of(stream).mark(); });
}

Status hipEventQuery(void* event) {
  return call_outside_captures([&] {
    require(static_cast<Stream::Mark*>(event)->is_reached(), kNotReady, "the work is not done");
  });
}

Status hipEventSynchronize(void* event) {
  return call_outside_captures([&] { static_cast<Stream::Mark*>(event)->reach(); });
}

Status hipStreamWaitEvent(void* stream, void* event, unsigned flags) {
  return call([&] {
    require(flags == 0, kInvalidValue, "unknown flags");
    const Stream::Mark mark = *static_cast<Stream::Mark*>(event);
    stream_of(stream).add([mark](int64_t& /*allowance*/) { mark.reach(); });
  });
}

Status hipMalloc(void** address, size_t bytes) {
  return call_outside_captures([&] { *address = memory::allocate(thread.device, bytes); });
}

Status hipHostMalloc(void** address, size_t bytes, unsigned /*flags*/) {
  return call_outside_captures([&] { *address = memory::allocate(memory::kPinned, bytes); });
}

Status hipFree(void* address) {
  return call_outside_captures([&] {
    Stream::finish_all();
    memory::release(address);
  });
}

Status hipHostFree(void* address) { return hipFree(address); }

Status hipMemGetInfo(size_t* available, size_t* total) {
  return call([&] {
    *available = memory::available(thread.device);
    *total = memory::kDeviceBytes;
  });
}

Status hipPointerGetAttributes(PointerAttributes* attributes, const void* address) {
  return call([&] {
    require(address != nullptr, kInvalidValue, "the address is null");
    *attributes = {};
    const memory::Granule* granule = memory::find(address);
    if (granule == nullptr) return;
    const bool pinned = granule->device == memory::kPinned;
    attributes->type = pinned ? MemoryType::kHost : MemoryType::kDevice;
    attributes->device = pinned ? 0 : granule->device;
    attributes->device_pointer = const_cast<void*>(address);
  });
}

Status hipMemcpyAsync(void* to, const void* from, size_t bytes, int kind, void* stream) {
  return call([&] {
    require(kind == kMemcpyDefault, kInvalidValue, "only hipMemcpyDefault is emulated");
    if (bytes == 0) return;
    require(to != nullptr && from != nullptr, kInvalidValue, "an address is null");
    const bool from_registered = is_registered(from, bytes);
    const bool to_registered = is_registered(to, bytes);
    stream_of(stream).add([=](int64_t& /*allowance*/) { std::memmove(to, from, bytes); });
    // HIP is done with ordinary host memory when it returns.
    if (!from_registered || !to_registered) stream_of(stream).wait();
  });
}

Status hipMemsetAsync(void* to, int byte, size_t bytes, void* stream) {
  return call([&] {
    if (bytes == 0) return;
    require(is_registered(to, bytes), kInvalidValue, "not device memory");
    stream_of(stream).add([=](int64_t& /*allowance*/) { std::memset(to, byte, bytes); });
  });
}

// Modules are never unloaded.
Status hipModuleLoadData(void** module, const void* image) {
  return call_outside_captures([&] {
    const std::string& architecture = architecture_of(thread.device);
    Module functions;
    for (KernelFacts& facts : read_bundle(image, architecture.substr(0, architecture.find(':')))) {
      functions.push_back({std::move(facts), thread.device});
    }
    *module = new Module(std::move(functions));
  });
}

Status hipModuleGetFunction(void** function, void* module, const char* name) {
  return call([&] {
    for (Function& candidate : *static_cast<Module*>(module)) {
      if (candidate.facts.name != name) continue;
      candidate.kernel = &host_kernel(name);
      uint64_t bytes = 0;
      for (const Parameter& parameter : candidate.facts.parameters) bytes += parameter.bytes;
      require(bytes == candidate.kernel->parameter_bytes, kInvalidImage,
              "a kernel's parameters have other sizes on the GPU than on the host");
      *function = &candidate;
      return;
    }
    throw Failure{kNotFound, std::string("the code object has no kernel ") + name};
  });
}

Status hipModuleLaunchKernel(void* function, unsigned blocks_x, unsigned blocks_y,
                             unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                             unsigned threads_z, unsigned shared_bytes, void* stream,
                             void** arguments, void** extra) {
  return call([&] {
    require(function != nullptr, kInvalidImage, "the function is null");
    const auto& kernel = *static_cast<const Function*>(function);
    require(arguments != nullptr && extra == nullptr, kInvalidValue, "`extra` is not emulated");
    require(blocks_y == 1 && blocks_z == 1 && threads_y == 1 && threads_z == 1, kInvalidValue,
            "only one dimension is emulated");
    const uint64_t threads = uint64_t{blocks_x} * threads_x;
    require(threads > 0 && threads <= UINT32_MAX && blocks_x <= INT32_MAX, kInvalidConfiguration,
            "a grid has 1 to 2^32 - 1 threads");
    require(threads_x <= kMostThreads, kInvalidValue, "a block has at most 1024 threads");
    require(threads_x <= kernel.facts.most_threads, kLaunchFailure, "over the launch bounds");
    require(kernel.facts.static_lds_bytes + shared_bytes <= lds::kBytes, kInvalidValue,
            "a block has at most 64 KiB of LDS");
    require(kernel.device == thread.device && stream_of(stream).device() == thread.device,
            kInvalidDevice, "the kernel and the stream must be the current device's");
    const Launch launch{kernel.kernel, blocks_x, threads_x, shared_bytes, thread.device};
    stream_of(stream).add(launch_of(kernel, launch, arguments));
  });
}

Status hipStreamBeginCapture(void* stream, int mode) {
  return call([&] {
    require(mode == 0, kInvalidValue, "only the global mode is emulated");
    require(stream != nullptr, kStreamCaptureUnsupported, "the default stream cannot be captured");
    stream_of(stream).begin_capture();
  });
}

Status hipStreamEndCapture(void* stream, void** graph) {
  return call([&] { *graph = new Graph(stream_of(stream).end_capture()); });
}

Status hipGraphInstantiateWithFlags(void** executable, void* graph, unsigned long long /*flags*/) {
  return call([&] { *executable = new Graph(*static_cast<Graph*>(graph)); });
}

Status hipGraphLaunch(void* executable, void* stream) {
  return call([&] {
    for (const Work& work : *static_cast<Graph*>(executable)) stream_of(stream).add(work);
  });
}

Status hipGraphDestroy(void* graph) {
  return call([&] { delete static_cast<Graph*>(graph); });
}

Status hipGraphExecDestroy(void* executable) { return hipGraphDestroy(executable); }

}  // namespace flashattn::hip
