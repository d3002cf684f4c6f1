// The decoding kernel's launcher, which kernel.cuh defines.
#pragma once

#include "gpu/kernels/decode/decode.h"
#include "gpu/nvidia/decode/config.h"

namespace flashattn::gpu::nvidia {

template <class Config>
void launch_decode(const Queue& queue, const DecodeParams& params);

}  // namespace flashattn::gpu::nvidia
