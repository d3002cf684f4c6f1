// The instantiations of the decoding kernel.
#pragma once

#include "common/split.h"
#include "gpu/kernels/decode/decode.h"
#include "gpu/nvidia/runtime.h"

namespace flashattn::gpu::nvidia {

// plugin.cmake builds each of these for every cache type but int8, which shares uint8's kernel.
inline constexpr int kDecodeHeadSizes[] = {64, 128, 256};

inline constexpr int kDecodeWarps = 4;  // in a block at most; each is a worker

struct DecodeShape {
  Type cache;
  int head_size;

  constexpr int row_bytes() const {
    return head_size * bytes_of(cache) / channels_per_element(cache);
  }
  constexpr int step_keys() const { return is_quantised(cache) || head_size == 64 ? 32 : 16; }
  constexpr int stage_bytes() const { return 2 * step_keys() * row_bytes(); }
  constexpr bool queries_in_registers() const { return head_size <= 128; }
  constexpr int stages() const { return stage_bytes() < 8192 ? 3 : 2; }
  // A worker's shared memory.
  constexpr int worker_bytes() const {
    const int queries = queries_in_registers() ? 0 : kDecodeRows * head_size * 2;
    constexpr int kSlots = 32 * sizeof(Slot);  // one for each lane
    const int scales = is_quantised(cache) ? 2 * (stages() * step_keys() + head_size) : 0;
    return queries + stages() * (stage_bytes() + kSlots) + scales * static_cast<int>(sizeof(float));
  }
  // Blocks of kDecodeWarps warps, if shared memory allows.
  constexpr int blocks_per_multiprocessor() const {
    return head_size == 64 && !is_quantised(cache) ? 2 : 3 - head_size / 128;
  }
  // Per thread. Two blocks of the plain kernel leave room for one of the merge.
  constexpr int registers(bool options) const {
    if (blocks_per_multiprocessor() == 2 && !options) return 192;
    return lesser(512 / blocks_per_multiprocessor() / 8 * 8, 255);
  }
};

// A shape as a template parameter.
template <Type kCacheType, int kSize>
struct DecodeConfig {
  static constexpr DecodeShape kShape{kCacheType, kSize};
  static constexpr Type kCache = kCacheType;
  static constexpr bool kQuantised = is_quantised(kCache);
  // What the tensor cores multiply. fp16 holds every quantised number exactly.
  static constexpr Type kOperand = kQuantised ? Type::kFp16 : kCache;
  static constexpr int kHeadSize = kSize;
  static constexpr int kRowBytes = kShape.row_bytes();
  static constexpr int kPacking = 2 * kHeadSize / kRowBytes;  // channels in 16 bits
  static constexpr int kStepKeys = kShape.step_keys();
  static constexpr bool kQueriesInRegisters = kShape.queries_in_registers();
  static constexpr int kStages = kShape.stages();
};

}  // namespace flashattn::gpu::nvidia
