// Streams, memory and error handling on NVIDIA GPUs.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include "common/backend.h"
#include "gpu/device/residency.h"

namespace flashattn::gpu::nvidia {

// Every supported card gives a block at least this much shared memory.
inline constexpr int kLeastSharedKib = 99;

// Throws, saying what was being done, unless `status` is success.
void check(cudaError_t status, const char* doing);

void* driver_symbol(const char* name);

// Finds a function of the driver API, which the plug-in does not link.
#define FA_DRIVER_FUNCTION(name) \
  reinterpret_cast<decltype(&name)>(::flashattn::gpu::nvidia::driver_symbol(#name))

// Makes a GPU current on this thread, and restores whatever was current before, even nothing.
class OnDevice {
 public:
  explicit OnDevice(const Queue& queue);
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();

 private:
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

inline cudaStream_t stream_of(const Queue& queue) {
  return static_cast<cudaStream_t>(queue.handle);
}

// Both add to the queue's stream. Its device is current.
void clear_memory(const Queue& queue, void* to, uint64_t bytes);
void copy_memory(const Queue& queue, void* to, const void* from, uint64_t bytes);

// A table with only streams and memory filled in.
Backend runtime_backend();

}  // namespace flashattn::gpu::nvidia
