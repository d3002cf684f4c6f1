#include "core/event.h"

#include <memory>

namespace flashattn {
namespace {

// The stream may be gone.
Queue place_of(const flashattn_event& event) {
  Queue queue{};
  queue.device = event.device.id;
  return queue;
}

}  // namespace

flashattn_event* record_event(const flashattn_stream& stream) {
  auto event =
      std::make_unique<flashattn_event>(flashattn_event{stream.backend, stream.device, nullptr});
  if (stream.device != kCpu) stream.backend.record_event(stream.queue, event->handle);
  return event.release();
}

void destroy_event(flashattn_event* event) {
  const std::unique_ptr<flashattn_event> owner(event);
  if (event->handle != nullptr) event->backend.destroy_event(place_of(*event), event->handle);
}

bool is_done(const flashattn_event& event) {
  bool done = true;
  if (event.handle != nullptr) event.backend.query_event(place_of(event), event.handle, done);
  return done;
}

void wait_for(const flashattn_event& event) {
  if (event.handle != nullptr) event.backend.wait_for_event(place_of(event), event.handle);
}

void await_event(const flashattn_stream& stream, const flashattn_event& event) {
  if (stream.device != kCpu) {
    stream.backend.refuse_during_capture(stream.queue, "wait for another stream");
  }
  if (event.handle != nullptr && event.device.type == stream.device.type) {
    stream.backend.await_event(stream.queue, event.handle);
  } else {
    wait_for(event);
  }
}

}  // namespace flashattn
