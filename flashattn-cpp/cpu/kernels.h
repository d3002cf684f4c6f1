// What the kernels of one instruction set offer, and the memory that they work in.
#pragma once

#include "common/sequence.h"

namespace flashattn::cpu {

// Keys are fetched, and the softmax advances, a tile at a time.
inline constexpr int kTileKeys = 96;
inline constexpr int kSoftmaxStep = 4;  // keys at once
inline constexpr int kMaxLanes = 16;
inline constexpr int kMaxPanelRows = 2 * kMaxLanes;
inline constexpr int kMaxBlockRows = 512;

// One thread's piece of work: neighbouring rows of a sequence that read the same key head. Row r is
// query r / group under the key head's query head r % group. `first_row` starts a panel.
struct Block {
  Sequence sequence;
  int batch;
  int k_head;
  int64_t first_row;
  int rows;
};

// The parts of a thread's scratch memory, in floats from its start. It is the same for every
// instruction set, so that a plan outlives a change of kernels.
struct ScratchLayout {
  int64_t head_size;   // rounded up to whole vectors
  int64_t value_size;  // likewise
  int block_rows;      // the most rows that a block may have
  int key_pitch;       // from one key of a tile to the next
  int value_pitch;     // from one value to the next
  int queries;
  int outputs;
  int keys;
  int values;
  int scores;
  int staging;  // a vector's worth of rows, on their way into or out of the lanes
  int floats;
};

// `count` elements of `type` that lie `stride` elements apart.
struct Strip {
  void* data;
  Type type;
  int64_t stride;
  int count;
};

struct Kernels {
  int panel_rows;
  // `next` is the thread's next block, to prefetch; null if it is not known.
  void (*forward)(const Attention&, const Block& block, const Block* next, const ScratchLayout&,
                  float* scratch);
  // Convert floating-point numbers to and from packed fp32.
  void (*read)(const Strip& from, float* to);
  void (*write)(const Strip& to, const float* from);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kAvx512Bf16Kernels;

}  // namespace flashattn::cpu
