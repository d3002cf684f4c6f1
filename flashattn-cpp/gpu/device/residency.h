// Occupancy, as shared memory limits it.
#pragma once

#include "common/backend.h"
#include "gpu/device/warp.cuh"

namespace flashattn::gpu {

// How many blocks that each ask for `shared_bytes` fit a multiprocessor, up to `most`.
inline int blocks_that_fit(const Queue& queue, int shared_bytes, int most) {
  const int reserved = kReservesSharedMemory ? kReservedSharedBytes : 0;
  return lesser(queue.multiprocessor_shared_bytes / (shared_bytes + reserved), most);
}

}  // namespace flashattn::gpu
