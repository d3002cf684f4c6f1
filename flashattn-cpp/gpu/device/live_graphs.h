// The numbers of the captured graphs that the driver has not destroyed yet.
#pragma once

#include <cstdint>
#include <mutex>
#include <unordered_set>

namespace flashattn::gpu {

class LiveGraphs {
 public:
  // Returns whether the graph is new.
  static bool add(uint64_t graph) {
    const std::lock_guard lock(state().mutex);
    return state().graphs.insert(graph).second;
  }

  static bool contains(uint64_t graph) {
    const std::lock_guard lock(state().mutex);
    return state().graphs.count(graph) != 0;
  }

  // The driver calls `remove` with this, on a thread of its own.
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it is never dereferenced
  static void* token(uint64_t graph) { return reinterpret_cast<void*>(graph); }

  static void remove(void* token) {
    const std::lock_guard lock(state().mutex);
    state().graphs.erase(reinterpret_cast<uint64_t>(token));
  }

 private:
  struct State {
    std::mutex mutex;
    std::unordered_set<uint64_t> graphs;
  };

  // It is never destroyed, since the driver may destroy graphs while the process exits.
  static State& state() {
    static auto* const only = new State;
    return *only;
  }
};

}  // namespace flashattn::gpu
