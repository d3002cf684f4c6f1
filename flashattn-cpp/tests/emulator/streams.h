// Streams and their capture into graphs. Work runs only when someone waits for it, so a missing
// wait shows.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "tests/emulator/failure.h"

namespace flashattn::emulator {

// It takes what it does off the stream's allowance, and may throw Failure.
using Work = std::function<void(int64_t& allowance)>;
using Graph = std::vector<Work>;

class Stream {
 public:
  static Stream* create(int device);
  // Null stands for the device's default stream.
  static Stream& of(void* handle, int device);
  static void destroy(Stream& stream);
  // Each stream keeps its failure for its own next `wait`.
  static void finish_all();

  // Called by what allocates or waits, unless the thread is in the relaxed mode: such a call fails
  // during any capture, and ruins it.
  static void disturb_captures();

  int device() const { return device_; }
  void add(Work work);
  void wait();

  void begin_capture();
  Graph end_capture();
  // hipStreamCaptureStatus
  int capture_status() const { return ruined_ ? 2 : static_cast<int>(captured_.has_value()); }

 private:
  explicit Stream(int device);
  void finish();

  int device_;
  int64_t allowance_;
  Graph queued_;
  std::optional<Failure> failure_;
  std::optional<Graph> captured_;
  bool ruined_ = false;
};

}  // namespace flashattn::emulator
