#include "stream.h"

#include <map>
#include <mutex>
#include <vector>

#include "common/error.h"
#include "libtorch.h"

namespace flashattn::torch {
namespace {

struct Idle {
  std::mutex mutex;
  std::map<Stream::Key, std::vector<flashattn_stream*>> streams;
};

// Never destroyed, since other threads may still attend while the process exits.
Idle& idle() {
  static Idle& instance = *new Idle;
  return instance;
}

void* current_handle(const flashattn_tensor& on) {
  void* handle = nullptr;
  if (on.device_type == FLASHATTN_DEVICE_CUDA && current_cuda_stream()(on.device_id, &handle)) {
    fail(FLASHATTN_FAILURE, "PyTorch does not tell the current stream of cuda:%d", on.device_id);
  }
  return handle;
}

flashattn_stream* open(const Stream::Key& key) {
  const auto [device_type, device, handle] = key;
  flashattn_stream* stream = nullptr;
  if (device_type == FLASHATTN_DEVICE_CPU) {
    flashattn_stream_create(FLASHATTN_BACKEND_CPU, 0, &stream, nullptr);
    return stream;
  }
  for (const int32_t backend : {FLASHATTN_BACKEND_SM90, FLASHATTN_BACKEND_SM80}) {
    if (flashattn_stream_wrap(backend, device, handle, &stream, nullptr) == FLASHATTN_OK) {
      return stream;
    }
  }
  return nullptr;
}

}  // namespace

Stream::Stream(const flashattn_tensor& on)
    : key_(on.device_type, on.device_id, current_handle(on)) {
  {
    const std::lock_guard<std::mutex> lock(idle().mutex);
    std::vector<flashattn_stream*>& streams = idle().streams[key_];
    if (!streams.empty()) {
      stream_ = streams.back();
      streams.pop_back();
      return;
    }
  }
  stream_ = open(key_);
}

Stream::~Stream() {
  if (stream_ == nullptr) return;
  const std::lock_guard<std::mutex> lock(idle().mutex);
  idle().streams[key_].push_back(stream_);
}

}  // namespace flashattn::torch
