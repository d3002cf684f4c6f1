#pragma once

#include "common/backend.h"

namespace flashattn::gpu {

void plan_quantize(const Queue& queue, const Quantize& z, flashattn_plan& plan);
void quantize(const Queue& queue, const Quantize& z, Workspace workspace);

}  // namespace flashattn::gpu
