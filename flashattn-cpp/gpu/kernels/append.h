#pragma once

#include "common/backend.h"

namespace flashattn::gpu {

void append(const Queue& queue, const Append& a);

}  // namespace flashattn::gpu
