#pragma once

#include "common/backend.h"

namespace flashattn::gpu {

void blank_padding(const Queue& queue, const Attention& a);

}  // namespace flashattn::gpu
