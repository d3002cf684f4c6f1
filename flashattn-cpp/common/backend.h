// The table of functions through which the core drives a back end.
#pragma once

#include "common/append.h"
#include "common/attention.h"
#include "common/backward.h"
#include "common/copy.h"
#include "common/error.h"
#include "common/plan.h"
#include "common/quantize.h"
#include "common/selection.h"
#include "common/softmax.h"

namespace flashattn {

// One function of a back end. A plug-in has a C++ runtime of its own, so an Error crosses the
// boundary as a status and is thrown again on the caller's side.
template <class... Args>
class Entry {
 public:
  template <void (*kFunction)(Args...)>
  void bind() {
    function_ = [](flashattn_error* cause, Args... args) {
      return guarded(cause, [&] { kFunction(args...); });
    };
  }

  void operator()(Args... args) const {
    flashattn_error cause;
    const int32_t status = function_(&cause, args...);
    if (status != FLASHATTN_OK) throw Error{status, cause};
  }

 private:
  int32_t (*function_)(flashattn_error*, Args...) = nullptr;
};

inline constexpr int kReservedSharedBytes = 1024;

// A back end's side of a stream.
struct Queue {
  int device;
  bool borrowed;  // whether `handle` is the caller's
  void* handle;
  Faults* faults;
  int multiprocessors;
  // The bytes of shared memory that a block may ask for, and that a multiprocessor has. Each
  // resident block takes kReservedSharedBytes of the latter beyond what it asks for.
  int block_shared_bytes;
  int multiprocessor_shared_bytes;
};

struct Workspace {
  void* data;
  uint64_t bytes;
};

// Raise with every change to Backend or to a type that it passes.
inline constexpr int32_t kBackendVersion = 12;

struct Backend {
  int32_t version = kBackendVersion;

  // Completes a queue of which `device`, `borrowed` and, if borrowed, `handle` are set.
  Entry<Queue&> open;
  Entry<Queue&> close;
  Entry<const Queue&> wait;

  Entry<const Queue&, uint64_t, void*&> allocate;
  Entry<const Queue&, void*> free;
  Entry<const Queue&, uint64_t, void*&> allocate_pinned;
  Entry<const Queue&, void*> free_pinned;
  Entry<const Queue&, const void*, uint64_t> check_memory;
  Entry<const Queue&, const Copy&> copy;

  // GPUs only. Throws FLASHATTN_INVALID_STATE, naming the action, if a graph is being captured.
  Entry<const Queue&, const char*> refuse_during_capture;
  // (to, from, bytes). Both are done with the host's memory when they return.
  Entry<const Queue&, void*, const void*, uint64_t> upload;
  Entry<const Queue&, void*, const void*, uint64_t> download;
  Entry<const Queue&, const RowCopy&> copy_rows;
  // The number of the graph that is being captured, or 0; and whether such a graph can still run.
  Entry<const Queue&, uint64_t&> captured_graph;
  Entry<uint64_t, bool&> graph_exists;
  // Makes an event, and has a queue wait for one.
  Entry<const Queue&, void*&> record_event;
  Entry<const Queue&, void*> await_event;
  // These use only the queue's `device`.
  Entry<const Queue&, void*, bool&> query_event;
  Entry<const Queue&, void*> wait_for_event;
  Entry<const Queue&, void*> destroy_event;

  // Fills in a zeroed plan.
  Entry<const Queue&, const Attention&, flashattn_plan&> plan_attention;
  // Refuses a workspace that is too small, by require_workspace.
  Entry<const Queue&, const Attention&, Workspace> attention;
  // For a call with tables and queries: the bytes of survey.prepared, and what writes them.
  Entry<const Attention&, uint64_t&> measure_tables;
  Entry<const Queue&, const Attention&> prepare_tables;
  // Writes the results of the rows that attention leaves out; see padding.h. The batch may be 0.
  Entry<const Queue&, const Attention&> blank_padding;
  Entry<const Queue&, const Backward&, flashattn_plan&> plan_backward;
  Entry<const Queue&, const Backward&, Workspace> backward;
  Entry<const Queue&, const Append&> append;
  Entry<const Queue&, const Summarize&> summarize;
  Entry<const Queue&, const Select&, flashattn_plan&> plan_select;
  Entry<const Queue&, const Select&, Workspace> select;
  Entry<const Queue&, const Quantize&, flashattn_plan&> plan_quantize;
  Entry<const Queue&, const Quantize&, Workspace> quantize;
  Entry<const Queue&, const RowSoftmax&, flashattn_plan&> plan_softmax;
  Entry<const Queue&, const RowSoftmax&, Workspace> softmax;
  Entry<const Queue&, const SoftmaxMatmul&, flashattn_plan&> plan_softmax_matmul;
  Entry<const Queue&, const SoftmaxMatmul&, Workspace> softmax_matmul;
  Entry<const Queue&, const Merge&, flashattn_plan&> plan_merge;
  Entry<const Queue&, const Merge&, Workspace> merge;
};

inline void require_workspace(Workspace workspace, uint64_t bytes) {
  FA_REQUIRE(workspace.bytes >= bytes, "workspace has %llu bytes; expected at least %llu",
             static_cast<unsigned long long>(workspace.bytes),
             static_cast<unsigned long long>(bytes));
}

// A plug-in's only export is a `const Backend* ()` named by this and the back end, such as sm90.
inline constexpr const char* kPluginSymbolPrefix = "flashattn_plugin_";

}  // namespace flashattn
