#include <cstdlib>

#include "gpu/device/runtime.h"
#include "gpu/nvidia/runtime.h"

namespace flashattn::gpu::nvidia {
namespace {

struct Contexts {
  decltype(&cuCtxGetCurrent) get = FA_DRIVER_FUNCTION(cuCtxGetCurrent);
  decltype(&cuCtxSetCurrent) set = FA_DRIVER_FUNCTION(cuCtxSetCurrent);
};

const Contexts& contexts() {
  static const Contexts functions;
  return functions;
}

int attribute_of(const Queue& queue, cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, queue.device), "asking about the device");
  return value;
}

// FLASHATTN_SHARED_MEMORY_KIB makes the card act like one that gives a block only so much.
void cap_shared_memory(Queue& queue) {
  const char* text = std::getenv("FLASHATTN_SHARED_MEMORY_KIB");
  if (text == nullptr || *text == 0) return;
  char* end = nullptr;
  const long kib = std::strtol(text, &end, 10);
  FA_REQUIRE(*end == 0 && kib >= kLeastSharedKib,
             "FLASHATTN_SHARED_MEMORY_KIB is '%.40s'; expected a whole number from %d on", text,
             kLeastSharedKib);
  if (kib >= queue.block_shared_bytes / 1024) return;
  queue.block_shared_bytes = static_cast<int>(kib) * 1024;
  queue.multiprocessor_shared_bytes = queue.block_shared_bytes + kReservedSharedBytes;
}

struct Driver {
  using Scope = OnDevice;
  static constexpr const char* kKind = "cuda";
  static constexpr cudaStreamCaptureMode kRelaxedCapture = cudaStreamCaptureModeRelaxed;

  static void exchange_capture_mode(cudaStreamCaptureMode& mode) {
    cudaThreadExchangeStreamCaptureMode(&mode);
  }

  static bool is_captured(const Queue& queue) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    cudaStreamIsCapturing(stream_of(queue), &status);
    return status != cudaStreamCaptureStatusNone;
  }

  static Capture capture_of(const Queue& queue) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long id = 0;
    cudaGraph_t graph = nullptr;
    check(cudaStreamGetCaptureInfo(stream_of(queue), &status, &id, &graph),
          "asking about a capture");
    return {id, status == cudaStreamCaptureStatusActive ? graph : nullptr};
  }

  // A graph's copies and instances share its user objects, and launches keep them until they end.
  static void call_when_destroyed(void* graph, void (*callback)(void*), void* argument) {
    cudaUserObject_t object = nullptr;
    if (cudaUserObjectCreate(&object, argument, callback, 1, cudaUserObjectNoDestructorSync) ==
        cudaSuccess) {
      cudaGraphRetainUserObject(static_cast<cudaGraph_t>(graph), object, 1,
                                cudaGraphUserObjectMove);
    }
  }

  static void prepare(Queue& queue) {
    queue.multiprocessors = attribute_of(queue, cudaDevAttrMultiProcessorCount);
    queue.block_shared_bytes = attribute_of(queue, cudaDevAttrMaxSharedMemoryPerBlockOptin);
    queue.multiprocessor_shared_bytes =
        attribute_of(queue, cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    cap_shared_memory(queue);
  }

  static void* allocate_pinned(size_t bytes) {
    void* address = nullptr;
    check(cudaHostAlloc(&address, bytes, cudaHostAllocMapped | cudaHostAllocPortable),
          "allocating pinned memory");
    return address;
  }

  static void free_pinned(void* address) { cudaFreeHost(address); }

  static void* create_stream() {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    return stream;
  }

  static void destroy_stream(const Queue& queue) { cudaStreamDestroy(stream_of(queue)); }

  static void synchronize(const Queue& queue) {
    check(cudaStreamSynchronize(stream_of(queue)), "waiting for a stream");
  }

  static void* create_event() {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    return event;
  }

  static void destroy_event(void* event) { cudaEventDestroy(static_cast<cudaEvent_t>(event)); }

  static void record(const Queue& queue, void* event) {
    check(cudaEventRecord(static_cast<cudaEvent_t>(event), stream_of(queue)), "recording an event");
  }

  static void await(const Queue& queue, void* event) {
    check(cudaStreamWaitEvent(stream_of(queue), static_cast<cudaEvent_t>(event), 0),
          "making a stream wait");
  }

  static bool is_done(void* event) {
    const cudaError_t status = cudaEventQuery(static_cast<cudaEvent_t>(event));
    if (status != cudaErrorNotReady) check(status, "asking about an event");
    return status == cudaSuccess;
  }

  static void wait_for(void* event) {
    check(cudaEventSynchronize(static_cast<cudaEvent_t>(event)), "waiting for an event");
  }

  static bool allocate(uint64_t bytes, void*& address) {
    const cudaError_t status = cudaMalloc(&address, bytes);
    if (status != cudaErrorMemoryAllocation) check(status, "allocating memory");
    return status == cudaSuccess;
  }

  static Room room() {
    Room room;
    cudaMemGetInfo(&room.available, &room.total);
    return room;
  }

  static void release(void* address) { check(cudaFree(address), "freeing memory"); }

  static Memory memory_at(const Queue& queue, const void* address) {
    cudaPointerAttributes memory{};
    check(cudaPointerGetAttributes(&memory, address), "looking up an address");
    if (memory.type == cudaMemoryTypeUnregistered) return {false, false};
    return {true, memory.devicePointer == address &&
                      (memory.type != cudaMemoryTypeDevice || memory.device == queue.device)};
  }

  static void copy(const Queue& queue, void* to, const void* from, uint64_t bytes,
                   const char* doing) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(queue)), doing);
  }
};

int32_t status_of(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return FLASHATTN_OUT_OF_MEMORY;
    // After these, every call in the context fails.
    case cudaErrorECCUncorrectable:
    case cudaErrorNvlinkUncorrectable:
    case cudaErrorIllegalAddress:
    case cudaErrorLaunchTimeout:
    case cudaErrorContextIsDestroyed:
    case cudaErrorAssert:
    case cudaErrorHardwareStackError:
    case cudaErrorIllegalInstruction:
    case cudaErrorMisalignedAddress:
    case cudaErrorInvalidAddressSpace:
    case cudaErrorInvalidPc:
    case cudaErrorLaunchFailure:
    case cudaErrorExternalDevice:
      return FLASHATTN_DEVICE_LOST;
    default:
      return FLASHATTN_FAILURE;
  }
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  fail(status_of(status), "CUDA failed %s: %s (%s)", doing, cudaGetErrorString(status),
       cudaGetErrorName(status));
}

void* driver_symbol(const char* name) {
  void* symbol = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &symbol, 12000, cudaEnableDefault),
        "opening the driver");
  if (symbol == nullptr) fail(FLASHATTN_UNAVAILABLE, "the NVIDIA driver has no function %s", name);
  return symbol;
}

OnDevice::OnDevice(const Queue& queue) {
  CUcontext current = nullptr;
  contexts().get(&previous_);
  check(cudaSetDevice(queue.device), "selecting the device");
  contexts().get(&current);
  switched_ = current != previous_;
}

OnDevice::~OnDevice() {
  if (switched_) contexts().set(previous_);
}

void clear_memory(const Queue& queue, void* to, uint64_t bytes) {
  check(cudaMemsetAsync(to, 0, bytes, stream_of(queue)), "clearing memory");
}

void copy_memory(const Queue& queue, void* to, const void* from, uint64_t bytes) {
  Driver::copy(queue, to, from, bytes, "copying");
}

Backend runtime_backend() { return Runtime<Driver>::backend(); }

}  // namespace flashattn::gpu::nvidia
