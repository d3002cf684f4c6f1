// Streams, events and memory for any vendor: the rules for graph capture, and the error messages.
#pragma once

#include <cinttypes>
#include <initializer_list>
#include <type_traits>

#include "common/backend.h"
#include "gpu/device/live_graphs.h"

namespace flashattn::gpu {

// What a vendor's runtime knows about an address.
struct Memory {
  bool registered;  // false for ordinary host memory
  bool reachable;   // by the queue's kernels, at that address
};

struct Room {
  size_t available = 0;
  size_t total = 0;
};

// A stream's capture. `graph` is null if an error has ruined it.
struct Capture {
  uint64_t id;
  void* graph;
};

// Driver wraps one vendor's API. Its functions expect the queue's device to be current, and throw
// on failure, except those that clean up.
template <class Driver>
class Runtime {
 public:
  // A table with only streams and memory filled in.
  static Backend backend() {
    Backend table;
    table.open.bind<open>();
    table.close.bind<close>();
    table.wait.bind<wait>();
    table.allocate.bind<allocate>();
    table.free.bind<release>();
    table.check_memory.bind<check_memory>();
    table.refuse_during_capture.bind<refuse_during_capture>();
    table.upload.bind<upload>();
    table.download.bind<download>();
    table.allocate_pinned.bind<allocate_pinned>();
    table.free_pinned.bind<free_pinned>();
    table.captured_graph.bind<captured_graph>();
    table.graph_exists.bind<graph_exists>();
    table.record_event.bind<record_event>();
    table.await_event.bind<await_event>();
    table.query_event.bind<query_event>();
    table.wait_for_event.bind<wait_for_event>();
    table.destroy_event.bind<destroy_event>();
    return table;
  }

 private:
  // For calls that allocate or wait. Without the relaxed mode, they would break any graph capture
  // that is under way on another stream.
  class OutsideGraphs {
   public:
    explicit OutsideGraphs(const Queue& queue) : device_(queue) {
      Driver::exchange_capture_mode(mode_);
    }
    OutsideGraphs(const OutsideGraphs&) = delete;
    OutsideGraphs& operator=(const OutsideGraphs&) = delete;
    // NOLINTNEXTLINE(bugprone-exception-escape): the constructor has found the driver's function
    ~OutsideGraphs() { Driver::exchange_capture_mode(mode_); }

   private:
    typename Driver::Scope device_;
    std::remove_const_t<decltype(Driver::kRelaxedCapture)> mode_ = Driver::kRelaxedCapture;
  };

  static void refuse_during_capture(const Queue& queue, const char* action) {
    const typename Driver::Scope device(queue);
    if (Driver::is_captured(queue)) {
      fail(FLASHATTN_INVALID_STATE, "cannot %s while the stream is captured into a graph", action);
    }
  }

  static void open(Queue& queue) {
    const OutsideGraphs scope(queue);
    Driver::prepare(queue);
    queue.faults = new (Driver::allocate_pinned(sizeof(Faults))) Faults{};
    if (queue.borrowed) return;
    try {
      queue.handle = Driver::create_stream();
    } catch (const Error&) {
      Driver::free_pinned(queue.faults);
      throw;
    }
  }

  static void discard(const Queue& queue) {
    if (!queue.borrowed) Driver::destroy_stream(queue);
    Driver::free_pinned(queue.faults);
  }

  static void close(Queue& queue) {
    const OutsideGraphs scope(queue);
    refuse_during_capture(queue, "close");
    try {
      Driver::synchronize(queue);
    } catch (const Error&) {
      discard(queue);
      throw;
    }
    discard(queue);
  }

  static void wait(const Queue& queue) {
    const OutsideGraphs scope(queue);
    refuse_during_capture(queue, "wait");
    Driver::synchronize(queue);
  }

  static void allocate(const Queue& queue, uint64_t bytes, void*& address) {
    const OutsideGraphs scope(queue);
    if (Driver::allocate(bytes, address)) return;
    const Room room = Driver::room();
    fail(FLASHATTN_OUT_OF_MEMORY, "%s:%d has no room for %" PRIu64 " bytes; %zu of %zu are free",
         Driver::kKind, queue.device, bytes, room.available, room.total);
  }

  // Freeing waits for the whole device, so work on other streams is safe too.
  static void release(const Queue& queue, void* address) {
    const OutsideGraphs scope(queue);
    refuse_during_capture(queue, "free memory");
    Driver::release(address);
  }

  static void allocate_pinned(const Queue& queue, uint64_t bytes, void*& address) {
    const OutsideGraphs scope(queue);
    address = Driver::allocate_pinned(bytes);
  }

  static void free_pinned(const Queue& queue, void* address) {
    const OutsideGraphs scope(queue);
    refuse_during_capture(queue, "free memory");
    Driver::free_pinned(address);
  }

  static void captured_graph(const Queue& queue, uint64_t& graph) {
    const typename Driver::Scope device(queue);
    graph = 0;
    if (!Driver::is_captured(queue)) return;
    const OutsideGraphs scope(queue);
    const Capture capture = Driver::capture_of(queue);
    // A ruined capture gives no graph, so its number is one that never exists.
    graph = capture.graph == nullptr ? UINT64_MAX : capture.id + 1;
    if (capture.graph != nullptr && LiveGraphs::add(graph)) {
      // If the driver refuses, the graph is taken to exist for ever.
      Driver::call_when_destroyed(capture.graph, LiveGraphs::remove, LiveGraphs::token(graph));
    }
  }

  static void graph_exists(uint64_t graph, bool& exists) { exists = LiveGraphs::contains(graph); }

  static void record_event(const Queue& queue, void*& event) {
    const OutsideGraphs scope(queue);
    constexpr const char* kAction = "mark the end of its work";
    refuse_during_capture(queue, kAction);
    event = Driver::create_event();
    try {
      Driver::record(queue, event);
      // The stream's owner may have begun a capture meanwhile, on another thread.
      refuse_during_capture(queue, kAction);
    } catch (const Error&) {
      Driver::destroy_event(event);
      throw;
    }
  }

  static void await_event(const Queue& queue, void* event) {
    const OutsideGraphs scope(queue);
    Driver::await(queue, event);
  }

  static void query_event(const Queue& queue, void* event, bool& done) {
    const OutsideGraphs scope(queue);
    done = Driver::is_done(event);
  }

  static void wait_for_event(const Queue& queue, void* event) {
    const OutsideGraphs scope(queue);
    Driver::wait_for(event);
  }

  static void destroy_event(const Queue& queue, void* event) {
    const OutsideGraphs scope(queue);
    Driver::destroy_event(event);
  }

  static void check_memory(const Queue& queue, const void* address, uint64_t bytes) {
    const OutsideGraphs scope(queue);
    FA_REQUIRE(address != nullptr && bytes <= UINTPTR_MAX - reinterpret_cast<uintptr_t>(address),
               "the %" PRIu64 " bytes at %p are not memory of %s:%d", bytes, address, Driver::kKind,
               queue.device);
    const auto* first = static_cast<const char*>(address);
    for (const char* end : {first, first + (bytes - 1)}) {
      FA_REQUIRE(Driver::memory_at(queue, end).reachable,
                 "the %" PRIu64 " bytes at %p are not all memory of %s:%d", bytes, address,
                 Driver::kKind, queue.device);
    }
  }

  static void upload(const Queue& queue, void* to, const void* from, uint64_t bytes) {
    const OutsideGraphs scope(queue);
    Driver::copy(queue, to, from, bytes, "uploading");
    // The driver is done with ordinary memory by now, but reads pinned memory when the copy runs.
    if (Driver::memory_at(queue, from).registered) wait(queue);
  }

  static void download(const Queue& queue, void* to, const void* from, uint64_t bytes) {
    const OutsideGraphs scope(queue);
    Driver::copy(queue, to, from, bytes, "downloading");
    wait(queue);
  }
};

}  // namespace flashattn::gpu
