// The event object of the C ABI.
#pragma once

#include "core/stream.h"

struct flashattn_event {
  const flashattn::Backend& backend;
  flashattn::Device device;
  void* handle;  // null on the CPU, whose work is always done
};

namespace flashattn {

flashattn_event* record_event(const flashattn_stream& stream);
void destroy_event(flashattn_event* event);

bool is_done(const flashattn_event& event);
void wait_for(const flashattn_event& event);
void await_event(const flashattn_stream& stream, const flashattn_event& event);

}  // namespace flashattn
