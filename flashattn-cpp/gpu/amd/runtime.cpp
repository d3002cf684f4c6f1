#include "gpu/amd/runtime.h"

#include "common/hip_library.h"
#include "gpu/amd/kernels.h"
#include "gpu/device/runtime.h"

namespace flashattn::gpu::amd {
namespace {

// HIP 7 keeps a failure until someone asks for it. The caller's own HIP code must not find ours.
hip::Status forget(hip::Status status) {
  if (status != hip::kSuccess) FA_HIP(hipGetLastError)();
  return status;
}

struct Driver {
  using Scope = OnDevice;
  static constexpr const char* kKind = "rocm";
  static constexpr int kRelaxedCapture = hip::kCaptureModeRelaxed;

  static void exchange_capture_mode(int& mode) {
    forget(FA_HIP(hipThreadExchangeStreamCaptureMode)(&mode));
  }

  static bool is_captured(const Queue& queue) {
    int status = hip::kCaptureStatusNone;
    forget(FA_HIP(hipStreamIsCapturing)(queue.handle, &status));
    return status != hip::kCaptureStatusNone;
  }

  static Capture capture_of(const Queue& queue) {
    int status = hip::kCaptureStatusNone;
    unsigned long long id = 0;
    void* graph = nullptr;
    check(FA_HIP(hipStreamGetCaptureInfo_v2)(queue.handle, &status, &id, &graph, nullptr, nullptr),
          "asking about a capture");
    return {id, status == hip::kCaptureStatusActive ? graph : nullptr};
  }

  static void call_when_destroyed(void* graph, void (*callback)(void*), void* argument) {
    void* object = nullptr;
    if (forget(FA_HIP(hipUserObjectCreate)(&object, argument, callback, 1,
                                           hip::kUserObjectNoDestructorSync)) == hip::kSuccess) {
      forget(FA_HIP(hipGraphRetainUserObject)(graph, object, 1, hip::kGraphUserObjectMove));
    }
  }

  static void prepare(Queue& queue) {
    hip::DeviceProperties device{};
    check(FA_HIP(hipGetDevicePropertiesR0600)(&device, queue.device), "asking about the device");
    queue.multiprocessors = device.compute_units;
    queue.block_shared_bytes = kLdsBytes;
    queue.multiprocessor_shared_bytes = kLdsBytes;
    load_kernels(queue.device);
  }

  static void* allocate_pinned(size_t bytes) {
    constexpr unsigned kFlags =
        hip::kHostMallocMapped | hip::kHostMallocPortable | hip::kHostMallocCoherent;
    void* address = nullptr;
    check(FA_HIP(hipHostMalloc)(&address, bytes, kFlags), "allocating pinned memory");
    return address;
  }

  static void free_pinned(void* address) { forget(FA_HIP(hipHostFree)(address)); }

  static void* create_stream() {
    void* stream = nullptr;
    check(FA_HIP(hipStreamCreateWithFlags)(&stream, hip::kStreamNonBlocking), "creating a stream");
    return stream;
  }

  static void destroy_stream(const Queue& queue) { forget(FA_HIP(hipStreamDestroy)(queue.handle)); }

  static void synchronize(const Queue& queue) {
    check(FA_HIP(hipStreamSynchronize)(queue.handle), "waiting for a stream");
  }

  static void* create_event() {
    void* event = nullptr;
    check(FA_HIP(hipEventCreateWithFlags)(&event, hip::kEventDisableTiming), "creating an event");
    return event;
  }

  static void destroy_event(void* event) { forget(FA_HIP(hipEventDestroy)(event)); }

  static void record(const Queue& queue, void* event) {
    check(FA_HIP(hipEventRecord)(event, queue.handle), "recording an event");
  }

  static void await(const Queue& queue, void* event) {
    check(FA_HIP(hipStreamWaitEvent)(queue.handle, event, 0), "making a stream wait");
  }

  static bool is_done(void* event) {
    const hip::Status status = forget(FA_HIP(hipEventQuery)(event));
    if (status != hip::kNotReady) check(status, "asking about an event");
    return status == hip::kSuccess;
  }

  static void wait_for(void* event) {
    check(FA_HIP(hipEventSynchronize)(event), "waiting for an event");
  }

  static bool allocate(uint64_t bytes, void*& address) {
    const hip::Status status = forget(FA_HIP(hipMalloc)(&address, bytes));
    if (status != hip::kOutOfMemory) check(status, "allocating memory");
    return status == hip::kSuccess;
  }

  static Room room() {
    Room room;
    forget(FA_HIP(hipMemGetInfo)(&room.available, &room.total));
    return room;
  }

  static void release(void* address) { check(FA_HIP(hipFree)(address), "freeing memory"); }

  static Memory memory_at(const Queue& queue, const void* address) {
    hip::PointerAttributes memory{};
    const hip::Status status = forget(FA_HIP(hipPointerGetAttributes)(&memory, address));
    // HIP's header gives both this and kUnregistered for memory that it does not know.
    if (status == hip::kInvalidValue) return {false, false};
    check(status, "looking up an address");
    if (memory.type == hip::MemoryType::kUnregistered) return {false, false};
    return {true, memory.device_pointer == address &&
                      (memory.type != hip::MemoryType::kDevice || memory.device == queue.device)};
  }

  static void copy(const Queue& queue, void* to, const void* from, uint64_t bytes,
                   const char* doing) {
    check(FA_HIP(hipMemcpyAsync)(to, from, bytes, hip::kMemcpyDefault, queue.handle), doing);
  }
};

int32_t status_of(hip::Status error) {
  if (error == hip::kOutOfMemory) return FLASHATTN_OUT_OF_MEMORY;
  const bool lasts =
      error == hip::kIllegalAddress || error == hip::kLaunchTimeOut || error == hip::kLaunchFailure;
  return lasts ? FLASHATTN_DEVICE_LOST : FLASHATTN_FAILURE;
}

}  // namespace

void check(hip::Status status, const char* doing) {
  if (forget(status) == hip::kSuccess) return;
  fail(status_of(status), "HIP failed %s: %s (%s)", doing, FA_HIP(hipGetErrorString)(status),
       FA_HIP(hipGetErrorName)(status));
}

OnDevice::OnDevice(const Queue& queue) {
  check(FA_HIP(hipGetDevice)(&previous_), "asking for the current device");
  switched_ = previous_ != queue.device;
  if (switched_) check(FA_HIP(hipSetDevice)(queue.device), "selecting the device");
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has found hipSetDevice
OnDevice::~OnDevice() {
  if (switched_) forget(FA_HIP(hipSetDevice)(previous_));
}

void clear_memory(const Queue& queue, void* to, uint64_t bytes) {
  check(FA_HIP(hipMemsetAsync)(to, 0, bytes, queue.handle), "clearing memory");
}

void copy_memory(const Queue& queue, void* to, const void* from, uint64_t bytes) {
  Driver::copy(queue, to, from, bytes, "copying");
}

Backend runtime_backend() { return Runtime<Driver>::backend(); }

}  // namespace flashattn::gpu::amd
