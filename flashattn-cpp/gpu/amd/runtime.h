// Streams, memory and error handling on AMD GPUs.
#pragma once

#include "common/backend.h"
#include "common/hip.h"

namespace flashattn::gpu::amd {

// What a block may have on every supported GPU. gfx950 has more, which no kernel asks for.
inline constexpr int kLdsBytes = 64 * 1024;

// Throws, saying what was being done, unless `status` is success.
void check(hip::Status status, const char* doing);

// Makes a GPU current on this thread, and restores the one that was current before.
class OnDevice {
 public:
  explicit OnDevice(const Queue& queue);
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();

 private:
  int previous_ = 0;
  bool switched_ = false;
};

// Both add to the stream of a queue whose device is current.
void clear_memory(const Queue& queue, void* to, uint64_t bytes);
void copy_memory(const Queue& queue, void* to, const void* from, uint64_t bytes);

// A table with only streams and memory filled in.
Backend runtime_backend();

}  // namespace flashattn::gpu::amd
