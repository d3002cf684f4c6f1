// The back ends by their FLASHATTN_BACKEND_* number: what each needs, and its plug-in.
#pragma once

#include "common/backend.h"
#include "core/devices.h"

namespace flashattn {

// The device with the given number, if the back end suits it; else throws the reason.
Device probe_backend(int32_t backend, int32_t device_id);

void load_backend(int32_t backend, const char* path);

// Throws if the back end's plug-in has not been loaded.
const Backend& loaded_backend(int32_t backend);

}  // namespace flashattn
