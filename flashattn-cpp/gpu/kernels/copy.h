#pragma once

#include "common/backend.h"

namespace flashattn::gpu {

void copy(const Queue& queue, const Copy& copy);

}  // namespace flashattn::gpu
