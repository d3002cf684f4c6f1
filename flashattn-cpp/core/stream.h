// The stream object of the C ABI.
#pragma once

#include "common/backend.h"
#include "core/devices.h"

struct flashattn_stream {
  const flashattn::Backend& backend;
  flashattn::Device device;
  flashattn::Queue queue;
};

namespace flashattn {

flashattn_stream* open_stream(int32_t backend, int32_t device_id, bool borrowed, void* handle);

// Frees the stream, then throws any pending error. Only FLASHATTN_INVALID_STATE leaves it open.
void close_stream(flashattn_stream* stream);

// Throws FLASHATTN_INVALID_DATA if kernels have raised faults, and clears them.
void report_faults(flashattn_stream& stream);

}  // namespace flashattn
