// Streams and their capture into graphs. Work runs only when someone waits for it, so a missing
// wait shows.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "tests/emulator/failure.h"

namespace flashattn::emulator {

// It takes what it does off the stream's allowance, and may throw Failure.
using Work = std::function<void(int64_t& allowance)>;
using Graph = std::vector<Work>;

class Stream {
 public:
  // The end of what a stream had queued at some time. It may outlive the stream.
  class Mark {
   public:
    bool is_reached() const { return finished_ == nullptr || *finished_ >= position_; }
    // Runs the stream's work up to here, and no further.
    void reach() const;

   private:
    friend class Stream;
    Stream* stream_ = nullptr;
    std::shared_ptr<const uint64_t> finished_;
    uint64_t position_ = 0;
  };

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
  Mark mark();

  void begin_capture();
  Graph end_capture();
  Graph* captured() { return captured_ ? &*captured_ : nullptr; }
  uint64_t capture_id() const { return capture_id_; }
  // hipStreamCaptureStatus
  int capture_status() const { return ruined_ ? 2 : static_cast<int>(captured_.has_value()); }

 private:
  explicit Stream(int device);
  void finish() { run_until(added_); }
  void run_until(uint64_t position);

  int device_;
  int64_t allowance_;
  std::deque<Work> queued_;
  uint64_t added_ = 0;
  std::shared_ptr<uint64_t> finished_ = std::make_shared<uint64_t>(0);
  std::optional<Failure> failure_;
  std::optional<Graph> captured_;
  uint64_t capture_id_ = 0;
  bool ruined_ = false;
};

}  // namespace flashattn::emulator
