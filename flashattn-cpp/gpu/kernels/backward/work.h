// The parameters and workspace of every backward kernel, and its preprocessing.
#pragma once

#include "common/backend.h"
#include "gpu/dispatch/kernel.h"
#include "gpu/kernels/block_map.h"
#include "gpu/math/split_lse.cuh"

namespace flashattn::gpu {

// Serialises the jobs that add to one sum. Low half: turns begun. High half: turns ended.
using TurnCounter = unsigned long long;

// fp32 accumulators for several jobs (nvidia/backward/sums.cuh). Null if one job does each sum.
struct SharedSums {
  TurnCounter* counters;
  float* values;
};

// Of queries or of keys, in all heads. So there are no more jobs either.
inline constexpr int kMostPieces = 1 << 30;

// The counters per 16 keys: one for each half of the columns of dk, and of dv.
inline constexpr int kKeyCounters = 4;

// A backward kernel's tile sizes and occupancy.
struct BackwardCut {
  int tile_keys;
  int block_queries;
  int head_size;  // padded; 0 for a kernel without SharedSums that takes any d_out
  int value_size;
  int resident_blocks;
  bool shares_sums = true;  // false if the kernel has a head size but its own accumulators
};

// The jobs that share a tile of keys in one key head.
struct JobDivision {
  int groups;  // of its query heads
  int slices;  // of the blocks of queries, in each group
};

// `ordered` is as in BackwardTiling.
JobDivision divide_jobs(const Attention& a, const BackwardCut& cut, bool ordered);

// A "unit" is one block of queries in one head: backward's query tile.
struct Unit {
  int batch;
  int head;
  int block;  // in its sequence
  Sequence sequence;
  Range queries;  // those that exist

  // A row's index on q's token axis.
  FA_INLINE int token(int row) const { return sequence.q_start + queries.begin + row; }
};

// Stored as every lse in a unit's row_terms if one is coarse, to say "use split_lse". Subtracting
// it changes nothing, and a true zero is stored as +0.
inline constexpr float kCoarseUnit = -0.0F;

// The largest finite magnitudes in one key head of a sequence. Together they bound dS.
struct Magnitudes {
  float d_out;  // summed over a row's channels
  float delta;
  float value;

  // The power of two that scales that bound to just under 2^15. Unscaled, dS could overflow or
  // underflow in fp16 even where dq and dk do not.
  FA_INLINE float gain(const Dropout& dropout) const {
    const uint32_t exponent = bit_cast<uint32_t>(dropout.gain * d_out * value + delta) >> 23;
    return bit_cast<float>((127 + 141 - clamped(exponent, 141U - 40, 141U + 40)) << 23);
  }
};

// A tuned kernel may cut the sums of d_bias into parts, each of which has a tile of 64 x 64.
inline constexpr int kBiasTileValues = 64 * 64;

// The most such parts: enough to fill a GPU, but none with less than a tile of scores.
inline int bias_part_tiles(const Backward& call) {
  const Attention& a = call.a;
  const double tiles =
      1.0 * a.batch * a.q_heads * ceil_div(a.q_tokens, 64) * ceil_div(a.k_tokens, 64);
  return call.d_bias ? static_cast<int>(lesser(tiles, 1024.0)) : 0;
}

struct BackwardWork {
  Backward call;  // with rows of d_out that are aligned to 16 bytes, if the cut has a head size
  BackwardTiling tiling;
  int* claimed;  // the tile scheduler's counters, one for each of up to two passes
  // Per unit: each query's lse in base 2, and then each one's delta, rowsum(d_out * out) - d_lse. A
  // query that sees no key, or does not exist, has +inf and 0.
  float* row_terms;
  SplitLse* split_lse;  // for each unit's queries
  bool* coarse_units;   // whether a unit has a query whose lse is coarse
  // Both only for a tuned kernel in fp16.
  float* d_out_norms;      // for each unit's queries
  Magnitudes* magnitudes;  // for each sequence's key heads
  SharedSums queries;      // a counter and block_queries * head_size values for each unit
  SharedSums keys;    // for dk and then dv, counters and values for every 16 keys of a tile's head
  BlockMap by_block;  // both only for a tuned kernel, if the call has_tile_map
  BlockMap by_tile;
  float* bias_parts;
  float scale_log2;
  int blocks;  // to launch

  FA_INLINE int64_t unit(int block_in_batch, int head) const {
    return int64_t{block_in_batch} * call.a.q_heads + head;
  }

  FA_INLINE int units() const { return tiling.blocks.first(call.a.batch) * call.a.q_heads; }
  // An upper bound, since the host does not know the lengths.
  int most_units() const { return tiling.blocks.most * call.a.q_heads; }

  FA_INLINE Unit unit_at(int index) const {
    const Attention& a = call.a;
    const int b = tiling.blocks.sequence_of(index / a.q_heads, a.batch);
    const int block = index / a.q_heads - tiling.blocks.first(b);
    const Sequence sequence = tiling.sequence(a, b);
    return {b, index % a.q_heads, block, sequence, tiling.blocks.tokens(block, sequence.q_len)};
  }

  FA_INLINE float* terms_of(int64_t unit) const {
    return row_terms + unit * 2 * tiling.blocks.size;
  }
  FA_INLINE SplitLse* split_lse_of(int64_t unit) const {
    return split_lse + unit * tiling.blocks.size;
  }
  FA_INLINE Magnitudes& magnitudes_of(int b, int key_head) const {
    return magnitudes[int64_t{b} * call.a.k_heads + key_head];
  }

  // A job's heads share their row of the map.
  FA_INLINE MapRow blocks_of(const KeyJob& job) const {
    MapRow row = by_tile.row(job.first_tile + job.tile, job.heads.begin);
    row.run_count = 0;  // as it is anyway, but this the compiler can see
    return row;
  }

  template <Type kType, bool kMayHaveMap>
  FA_INLINE KeyJob job_at(int position) const {
    KeyJob job = tiling.locate(call.a, position);
    if (kMayHaveMap && by_tile.words != nullptr) job.blocks = blocks_of(job).span();
    if (kType == Type::kFp16)
      job.gain = magnitudes_of(job.batch, job.key_head).gain(call.a.dropout);
    return job;
  }
};

// Why the tuned kernels cannot take a call, apart from its inputs' layout.
Obstacle backward_obstacle(const Backward& call);

// A kernel's own last step of preprocessing. At least it refines each coarse lse.
using RowTermsStep = void (*)(const Queue&, const BackwardWork&);

// A pure function of the call, until `start`.
class BackwardPlan {
 public:
  BackwardPlan(const Backward& call, const BackwardCut& cut);

  uint64_t workspace_bytes() const;
  int most_units() const { return work_.most_units(); }

  // Queues the kernels that check the lengths, fill in the row terms and d_sinks, and zero the
  // counters and the gradients that no job writes: dq of padding and of blocks that see no key, and
  // all three of ragged tokens outside the sequences. A ragged sequence with fewer than
  // `least_tokens` queries and keys is left alone.
  BackwardWork start(const Queue& queue, void* workspace, RowTermsStep complete,
                     int least_tokens = 1) const;

 private:
  // Lays the workspace out from `base` on, and returns its size.
  uint64_t lay_out(uintptr_t base, BackwardWork& work) const;

  BackwardWork work_{};
  BackwardCut cut_;
};

// `d_out` is the caller's. It is copied to work.call.d_out if that is another tensor.
void launch_preparation(const Queue& queue, const BackwardWork& work, const Rows& d_out,
                        int64_t key_counters, RowTermsStep complete, int least_tokens);

}  // namespace flashattn::gpu
