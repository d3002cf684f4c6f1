// flashattn's streams, over the streams that PyTorch is using.
#pragma once

#include <cstdint>
#include <tuple>

#include "flashattn.h"

namespace flashattn::torch {

// Lends one caller a stream that queues on PyTorch's current one, on a tensor's device. Streams are
// kept for later callers, since closing one waits for the device.
class Stream {
 public:
  using Key = std::tuple<int32_t, int32_t, void*>;  // the device's type and number, and the handle

  explicit Stream(const flashattn_tensor& on);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  // Null if no back end serves the device.
  flashattn_stream* get() const { return stream_; }

 private:
  Key key_;
  flashattn_stream* stream_ = nullptr;
};

}  // namespace flashattn::torch
