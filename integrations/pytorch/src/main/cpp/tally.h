// Counts the calls that were taken, and by reason those that were not.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

namespace flashattn::torch {

class Tally {
 public:
  using Entry = std::pair<const char*, uint64_t>;

  void take() { ++taken_; }
  uint64_t taken() const { return taken_; }

  // The reason is a static text.
  void pass_on(const char* reason) {
    const std::lock_guard<std::mutex> lock(mutex_);
    const auto found = std::find_if(passed_.begin(), passed_.end(),
                                    [&](const Entry& entry) { return entry.first == reason; });
    ++(found != passed_.end() ? *found : passed_.emplace_back(reason, 0)).second;
  }

  // After the last entry, the reason is null.
  Entry passed_on(size_t index) {
    const std::lock_guard<std::mutex> lock(mutex_);
    return index < passed_.size() ? passed_[index] : Entry{nullptr, 0};
  }

  void clear() {
    const std::lock_guard<std::mutex> lock(mutex_);
    taken_ = 0;
    passed_.clear();
  }

 private:
  std::atomic<uint64_t> taken_{0};
  std::mutex mutex_;
  std::vector<Entry> passed_;
};

// Never destroyed, since other threads may still attend while the process exits.
inline Tally& tally() {
  static Tally& instance = *new Tally;
  return instance;
}

}  // namespace flashattn::torch
