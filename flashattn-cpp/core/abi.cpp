// The exported functions: each checks its pointers, and turns exceptions into a status.
#include "core/append.h"
#include "core/attention.h"
#include "core/backends.h"
#include "core/backward.h"
#include "core/copy.h"
#include "core/event.h"
#include "core/prepared_mask.h"
#include "core/quantize.h"
#include "core/selection.h"
#include "core/sized.h"
#include "core/softmax.h"
#include "cpu/backend.h"

namespace fa = flashattn;

namespace {

template <class T>
T& required(const char* name, T* pointer) {
  FA_REQUIRE(pointer != nullptr, "%s is NULL", name);
  return *pointer;
}

fa::Workspace checked_workspace(void* data, uint64_t bytes) {
  FA_REQUIRE(bytes == 0 || (data != nullptr && reinterpret_cast<uintptr_t>(data) % 256 == 0),
             "workspace is at %p; expected an address aligned to 256 bytes", data);
  return {data, bytes};
}

// Queues an operation. On the CPU that finishes it, so bad data is reported at once.
template <class Args>
int32_t launch(flashattn_stream* stream, const Args* args, void* workspace,
               uint64_t workspace_bytes, flashattn_error* error,
               void (*run)(flashattn_stream&, const Args&, fa::Workspace)) {
  return fa::guarded(error, [&] {
    flashattn_stream& s = required("stream", stream);
    run(s, fa::read_sized("args", args), checked_workspace(workspace, workspace_bytes));
    if (s.device == fa::kCpu) fa::report_faults(s);
  });
}

}  // namespace

int32_t flashattn_device_count(int32_t device_type, int32_t* count, flashattn_error* error) {
  return fa::guarded(error, [&] {
    required("count", count) = 0;
    *count = fa::count_devices(device_type);
  });
}

int32_t flashattn_device_describe(int32_t device_type, int32_t device_id,
                                  flashattn_device_info* info, flashattn_error* error) {
  return fa::guarded(error, [&] {
    const fa::DeviceFacts facts = fa::describe({device_type, device_id});
    flashattn_device_info described{0, "", facts.memory};
    facts.name.copy(described.name, sizeof described.name - 1);
    fa::write_sized("info", info, described);
  });
}

int32_t flashattn_backend_probe(int32_t backend, int32_t device_id, flashattn_error* error) {
  return fa::guarded(error, [&] { fa::probe_backend(backend, device_id); });
}

int32_t flashattn_backend_load(int32_t backend, const char* path, flashattn_error* error) {
  return fa::guarded(error, [&] { fa::load_backend(backend, path); });
}

int32_t flashattn_cpu_set_threads(int32_t threads, flashattn_error* error) {
  return fa::guarded(error, [&] { fa::cpu::set_threads(threads); });
}

int32_t flashattn_cpu_threads() { return fa::cpu::threads(); }

int32_t flashattn_cpu_set_instruction_set(const char* name, flashattn_error* error) {
  return fa::guarded(error, [&] { fa::cpu::set_instruction_set(name); });
}

const char* flashattn_cpu_instruction_set() { return fa::cpu::instruction_set(); }

int32_t flashattn_stream_create(int32_t backend, int32_t device_id, flashattn_stream** stream,
                                flashattn_error* error) {
  return fa::guarded(error, [&] {
    required("stream", stream) = nullptr;
    *stream = fa::open_stream(backend, device_id, false, nullptr);
  });
}

int32_t flashattn_stream_wrap(int32_t backend, int32_t device_id, void* handle,
                              flashattn_stream** stream, flashattn_error* error) {
  return fa::guarded(error, [&] {
    required("stream", stream) = nullptr;
    *stream = fa::open_stream(backend, device_id, true, handle);
  });
}

void* flashattn_stream_handle(const flashattn_stream* stream) {
  return stream != nullptr ? stream->queue.handle : nullptr;
}

int32_t flashattn_stream_synchronize(flashattn_stream* stream, flashattn_error* error) {
  return fa::guarded(error, [&] {
    flashattn_stream& s = required("stream", stream);
    s.backend.wait(s.queue);
    fa::report_faults(s);
  });
}

int32_t flashattn_stream_check(flashattn_stream* stream, flashattn_error* error) {
  return fa::guarded(error, [&] { fa::report_faults(required("stream", stream)); });
}

int32_t flashattn_stream_destroy(flashattn_stream* stream, flashattn_error* error) {
  return fa::guarded(error, [&] {
    if (stream != nullptr) fa::close_stream(stream);
  });
}

int32_t flashattn_stream_capture(flashattn_stream* stream, uint64_t* graph,
                                 flashattn_error* error) {
  return fa::guarded(error, [&] {
    required("graph", graph) = 0;
    const flashattn_stream& s = required("stream", stream);
    if (s.device != fa::kCpu) s.backend.captured_graph(s.queue, *graph);
  });
}

int32_t flashattn_graph_exists(flashattn_stream* stream, uint64_t graph, int32_t* exists,
                               flashattn_error* error) {
  return fa::guarded(error, [&] {
    const flashattn_stream& s = required("stream", stream);
    bool found = false;
    if (s.device != fa::kCpu) s.backend.graph_exists(graph, found);
    required("exists", exists) = found ? 1 : 0;
  });
}

int32_t flashattn_event_record(flashattn_stream* stream, flashattn_event** event,
                               flashattn_error* error) {
  return fa::guarded(error, [&] {
    required("event", event) = nullptr;
    *event = fa::record_event(required("stream", stream));
  });
}

int32_t flashattn_event_query(const flashattn_event* event, int32_t* done, flashattn_error* error) {
  return fa::guarded(
      error, [&] { required("done", done) = fa::is_done(required("event", event)) ? 1 : 0; });
}

int32_t flashattn_event_synchronize(const flashattn_event* event, flashattn_error* error) {
  return fa::guarded(error, [&] { fa::wait_for(required("event", event)); });
}

int32_t flashattn_stream_await(flashattn_stream* stream, const flashattn_event* event,
                               flashattn_error* error) {
  return fa::guarded(
      error, [&] { fa::await_event(required("stream", stream), required("event", event)); });
}

int32_t flashattn_event_destroy(flashattn_event* event, flashattn_error* error) {
  return fa::guarded(error, [&] {
    if (event != nullptr) fa::destroy_event(event);
  });
}

int32_t flashattn_allocate(flashattn_stream* stream, uint64_t bytes, void** address,
                           flashattn_error* error) {
  return fa::guarded(error, [&] {
    required("address", address) = nullptr;
    const flashattn_stream& s = required("stream", stream);
    if (bytes > 0) s.backend.allocate(s.queue, bytes, *address);
  });
}

int32_t flashattn_free(flashattn_stream* stream, void* address, flashattn_error* error) {
  return fa::guarded(error, [&] {
    const flashattn_stream& s = required("stream", stream);
    if (address != nullptr) s.backend.free(s.queue, address);
  });
}

int32_t flashattn_allocate_pinned(flashattn_stream* stream, uint64_t bytes, void** address,
                                  flashattn_error* error) {
  return fa::guarded(error, [&] {
    required("address", address) = nullptr;
    const flashattn_stream& s = required("stream", stream);
    if (bytes > 0) s.backend.allocate_pinned(s.queue, bytes, *address);
  });
}

int32_t flashattn_free_pinned(flashattn_stream* stream, void* address, flashattn_error* error) {
  return fa::guarded(error, [&] {
    const flashattn_stream& s = required("stream", stream);
    if (address != nullptr) s.backend.free_pinned(s.queue, address);
  });
}

int32_t flashattn_check_memory(flashattn_stream* stream, const void* address, uint64_t bytes,
                               flashattn_error* error) {
  return fa::guarded(error, [&] {
    const flashattn_stream& s = required("stream", stream);
    if (bytes > 0) s.backend.check_memory(s.queue, address, bytes);
  });
}

int32_t flashattn_copy(flashattn_stream* stream, const flashattn_tensor* to,
                       const flashattn_tensor* from, flashattn_error* error) {
  return fa::guarded(error, [&] { fa::copy_tensor(required("stream", stream), to, from); });
}

int32_t flashattn_add(flashattn_stream* stream, const flashattn_tensor* to,
                      const flashattn_tensor* from, flashattn_error* error) {
  return fa::guarded(error, [&] { fa::add_tensor(required("stream", stream), to, from); });
}

int32_t flashattn_copy_rows(flashattn_stream* stream, const flashattn_tensor* to,
                            const int32_t* to_rows, const flashattn_tensor* from,
                            const int32_t* from_rows, int32_t count, flashattn_error* error) {
  return fa::guarded(error, [&] {
    fa::copy_rows(required("stream", stream), {to, to_rows}, {from, from_rows}, count);
  });
}

// Defines flashattn_<name>_plan and flashattn_<name>, from the core's plan_<core> and run_<core>.
#define FA_OPERATION(name, core)                                                                  \
  int32_t flashattn_##name##_plan(flashattn_stream* stream, const flashattn_##name##_args* args,  \
                                  flashattn_plan* plan, flashattn_error* error) {                 \
    return fa::guarded(error, [&] {                                                               \
      fa::write_sized("plan", plan,                                                               \
                      fa::plan_##core(required("stream", stream), fa::read_sized("args", args))); \
    });                                                                                           \
  }                                                                                               \
  int32_t flashattn_##name(flashattn_stream* stream, const flashattn_##name##_args* args,         \
                           void* workspace, uint64_t workspace_bytes, flashattn_error* error) {   \
    return launch(stream, args, workspace, workspace_bytes, error, fa::run_##core);               \
  }

using flashattn_prepare_mask_args = flashattn_attention_args;

FA_OPERATION(attention, attention)
FA_OPERATION(prepare_mask, prepare_mask)
FA_OPERATION(backward, backward)
FA_OPERATION(append, append)
FA_OPERATION(quantize, quantize)
FA_OPERATION(summarize, summarize)
FA_OPERATION(select, select)
FA_OPERATION(softmax, softmax)
FA_OPERATION(softmax_extend, softmax)
FA_OPERATION(softmax_matmul, softmax)
FA_OPERATION(merge, merge)
