// Copies between tensors, within a device or between it and the CPU.
#pragma once

#include "core/stream.h"

namespace flashattn {

void copy_tensor(flashattn_stream& stream, const flashattn_tensor* to,
                 const flashattn_tensor* from);

}  // namespace flashattn
