#include <cinttypes>
#include <cstdlib>
#include <cstring>

#include "cuda/runtime.h"
#include "gpu/append.h"
#include "gpu/copy.h"

namespace flashattn::cuda {
namespace {

struct Contexts {
  decltype(&cuCtxGetCurrent) get = FA_DRIVER_FUNCTION(cuCtxGetCurrent);
  decltype(&cuCtxSetCurrent) set = FA_DRIVER_FUNCTION(cuCtxSetCurrent);
};

const Contexts& contexts() {
  static const Contexts functions;
  return functions;
}

// For calls that allocate or wait. Without the relaxed mode, they would break any graph capture
// that is under way on another stream.
class OutsideGraphs {
 public:
  explicit OutsideGraphs(const Queue& queue) : device_(queue) {
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }
  OutsideGraphs(const OutsideGraphs&) = delete;
  OutsideGraphs& operator=(const OutsideGraphs&) = delete;
  ~OutsideGraphs() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  OnDevice device_;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

void refuse_during_capture(const Queue& queue, const char* action) {
  const OnDevice device(queue);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(stream_of(queue), &status);
  if (status != cudaStreamCaptureStatusNone) {
    fail(FLASHATTN_INVALID_STATE, "cannot %s while the stream is captured into a graph", action);
  }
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

void open(Queue& queue) {
  const OutsideGraphs scope(queue);
  queue.multiprocessors = attribute_of(queue, cudaDevAttrMultiProcessorCount);
  queue.block_shared_bytes = attribute_of(queue, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  queue.multiprocessor_shared_bytes =
      attribute_of(queue, cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  cap_shared_memory(queue);
  check(cudaHostAlloc(&queue.faults, sizeof(Faults), cudaHostAllocMapped | cudaHostAllocPortable),
        "allocating a stream's fault flags");
  new (queue.faults) Faults{};
  if (queue.borrowed) return;
  cudaStream_t stream = nullptr;
  const cudaError_t status = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  if (status != cudaSuccess) cudaFreeHost(queue.faults);
  check(status, "creating a stream");
  queue.handle = stream;
}

void close(Queue& queue) {
  const OutsideGraphs scope(queue);
  refuse_during_capture(queue, "close");
  const cudaError_t status = cudaStreamSynchronize(stream_of(queue));
  if (!queue.borrowed) cudaStreamDestroy(stream_of(queue));
  cudaFreeHost(queue.faults);
  check(status, "waiting for a stream");
}

void wait(const Queue& queue) {
  const OutsideGraphs scope(queue);
  refuse_during_capture(queue, "wait");
  check(cudaStreamSynchronize(stream_of(queue)), "waiting for a stream");
}

void allocate(const Queue& queue, uint64_t bytes, void*& address) {
  const OutsideGraphs scope(queue);
  const cudaError_t status = cudaMalloc(&address, bytes);
  if (status == cudaErrorMemoryAllocation) {
    size_t available = 0;
    size_t total = 0;
    cudaMemGetInfo(&available, &total);
    fail(FLASHATTN_OUT_OF_MEMORY, "cuda:%d has no room for %" PRIu64 " bytes; %zu of %zu are free",
         queue.device, bytes, available, total);
  }
  check(status, "allocating memory");
}

// cudaFree waits for the whole device, so work on other streams is safe too.
void release(const Queue& queue, void* address) {
  const OutsideGraphs scope(queue);
  refuse_during_capture(queue, "free memory");
  check(cudaFree(address), "freeing memory");
}

cudaPointerAttributes attributes_of(const void* address) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, address), "looking up an address");
  return attributes;
}

void check_memory(const Queue& queue, const void* address, uint64_t bytes) {
  const OutsideGraphs scope(queue);
  const auto first = reinterpret_cast<uintptr_t>(address);
  FA_REQUIRE(first != 0 && bytes <= UINTPTR_MAX - first,
             "the %" PRIu64 " bytes at %p are not memory of cuda:%d", bytes, address, queue.device);
  for (const uintptr_t end : {first, first + bytes - 1}) {
    const auto* byte = reinterpret_cast<const void*>(end);
    const cudaPointerAttributes memory = attributes_of(byte);
    FA_REQUIRE(memory.type != cudaMemoryTypeUnregistered && memory.devicePointer == byte &&
                   (memory.type != cudaMemoryTypeDevice || memory.device == queue.device),
               "the %" PRIu64 " bytes at %p are not all memory of cuda:%d", bytes, address,
               queue.device);
  }
}

void upload(const Queue& queue, void* to, const void* from, uint64_t bytes) {
  const OutsideGraphs scope(queue);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(queue)), "uploading");
  // The driver has staged ordinary memory by now, but reads pinned memory only when the copy runs.
  if (attributes_of(from).type != cudaMemoryTypeUnregistered) wait(queue);
}

void download(const Queue& queue, void* to, const void* from, uint64_t bytes) {
  const OutsideGraphs scope(queue);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(queue)), "downloading");
  wait(queue);
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  fail(status == cudaErrorMemoryAllocation ? FLASHATTN_OUT_OF_MEMORY : FLASHATTN_FAILURE,
       "CUDA failed %s: %s (%s)", doing, cudaGetErrorString(status), cudaGetErrorName(status));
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
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(queue)), "copying");
}

Backend runtime_backend() {
  Backend backend;
  backend.open.bind<open>();
  backend.close.bind<close>();
  backend.wait.bind<wait>();
  backend.allocate.bind<allocate>();
  backend.free.bind<release>();
  backend.check_memory.bind<check_memory>();
  backend.refuse_during_capture.bind<refuse_during_capture>();
  backend.upload.bind<upload>();
  backend.download.bind<download>();
  backend.copy.bind<copy>();
  backend.append.bind<append>();
  return backend;
}

}  // namespace flashattn::cuda
