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

// Decoding takes rows in quads, and keys in tiles of its own. One head's rows fall into few sets of
// the L1 cache, so those of a larger tile would evict each other.
inline constexpr int kQuadRows = 4;
inline constexpr int kDecodeKeys = 16;
inline constexpr int kMaxBundleRows = 64;
inline constexpr int kMaxSplits = 32;  // of a sequence's keys

// What the decoding kernel works on: all rows of some neighbouring key heads of a sequence.
struct Bundle {
  Sequence sequence;
  int batch;
  Range k_heads;
  int rows;  // of each key head

  FA_INLINE int quads_per_head() const { return ceil_div(rows, kQuadRows); }
};

// The sizes of decoding's memory, in floats; the same for every instruction set.
struct DecodeLayout {
  int64_t query_floats;    // of a quad's queries
  int64_t quad_floats;     // of a quad's partial result
  int64_t partial_floats;  // of a bundle's
  int64_t staging;         // where a tile as fp32 follows the queries in a thread's scratch memory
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
  // Computes a bundle's partial result over some of its keys, of which there may be none.
  void (*decode)(const Attention&, const Bundle&, Range keys, const DecodeLayout&, float* scratch,
                 float* partial);
  // Merges `count` partial results that follow each other, in order, and writes out and lse.
  void (*merge)(const Attention&, const Bundle&, const DecodeLayout&, const float* partials,
                int count);
  // Convert floating-point numbers to and from packed fp32.
  void (*read)(const Strip& from, float* to);
  void (*write)(const Strip& to, const float* from);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kAvx512Bf16Kernels;

}  // namespace flashattn::cpu
