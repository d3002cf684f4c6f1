// What every backward kernel is given, and the small kernels that run before and after it.
#pragma once

#include "common/backend.h"
#include "gpu/dispatch/kernel.h"
#include "gpu/kernels/block_map.h"
#include "gpu/math/split_lse.cuh"

namespace flashattn::gpu {

// Counts the turns taken at a sum in its low half, and the turns ended in its high half.
using TurnCounter = unsigned long long;

// A sum in fp32 that several jobs add to; see sums.cuh. Null if no sum has more than one term.
struct SharedSums {
  TurnCounter* counters;
  float* values;
};

// 16 keys have a counter for each half of the columns of dk, and of dv.
inline constexpr int kKeyCounters = 4;

// Kernels cut the work in these sizes.
struct BackwardCut {
  int tile_keys;
  int block_queries;
  int head_size;  // as rounded up; 0 for a kernel that shares no sums and takes any d_out
  int value_size;
  int resident_blocks;
  bool shares_sums = true;  // false for a kernel that has a head size, but sums of its own
};

// A block of queries in one head.
struct Unit {
  int batch;
  int head;
  int block;  // in its sequence
  Sequence sequence;
  Range queries;  // those that exist

  // A row's place on q's token axis.
  FA_INLINE int token(int row) const { return sequence.q_start + queries.begin + row; }
};

// In place of every lse among a unit's row terms: one of them is coarse, so use split_lse.
// Subtracting it changes nothing. Any other term that is zero is +0.
inline constexpr float kCoarseUnit = -0.0F;

// The largest finite ones in a key head of a sequence. Together they bound dS.
struct Magnitudes {
  float d_out;  // summed over a row's channels
  float delta;
  float value;

  // The power of two that puts the bound under 2^15. In fp16, dS could otherwise overflow or vanish
  // although the gradients that are made of it do not.
  FA_INLINE float gain(const Dropout& dropout) const {
    const uint32_t exponent = bit_cast<uint32_t>(dropout.gain * d_out * value + delta) >> 23;
    return bit_cast<float>((127 + 141 - clamped(exponent, 141U - 40, 141U + 40)) << 23);
  }
};

struct BackwardWork {
  Backward call;  // with rows of d_out that are aligned to 16 bytes, if the cut has a head size
  BackwardTiling tiling;
  int* claimed;  // two counters of jobs, for a kernel of two passes
  // For each unit, its queries' lse in base 2 and then their deltas: the sums of d_out * out, less
  // d_lse. A query that sees nothing, or does not exist, has +inf and 0.
  float* row_terms;
  SplitLse* split_lse;  // for each unit's queries
  bool* coarse_units;   // whether a unit has a query whose lse is coarse
  // Both only for a tuned kernel in fp16.
  float* d_out_norms;      // for each unit's queries
  Magnitudes* magnitudes;  // for each sequence's key heads
  SharedSums queries;      // a counter and block_queries * head_size values for each unit
  SharedSums keys;    // for dk and then dv, counters and values for every 16 keys of a tile's head
  BlockMap by_block;  // both only for a tuned kernel, if the call keeps only some blocks
  BlockMap by_tile;
  float scale_log2;
  int blocks;  // to launch

  FA_INLINE int64_t unit(int block_in_batch, int head) const {
    return int64_t{block_in_batch} * call.a.q_heads + head;
  }

  FA_INLINE int units() const { return tiling.blocks.first(call.a.batch) * call.a.q_heads; }
  // As far as the host can tell.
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

  // With a map, a job has one head.
  FA_INLINE MapRow blocks_of(const KeyJob& job) const {
    return by_tile.row(call.a, job.first_tile + job.tile, job.heads.begin);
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

// What the tuned kernels ask of a call, other than of its inputs' layout.
Obstacle backward_obstacle(const Backward& call);

// Queues what a kind of kernel adds to the row terms: at least it splits each coarse lse.
using RowTermsStep = void (*)(const Queue&, const BackwardWork&);

// A pure function of the call, until `start`.
class BackwardPlan {
 public:
  BackwardPlan(const Backward& call, const BackwardCut& cut);

  uint64_t workspace_bytes() const;

  // Queues the kernels that check the lengths, fill in the row terms and d_sinks, and zero the
  // counters and the gradients that no job writes: dq of padding and of blocks that see no key, and
  // all three of ragged tokens outside the sequences.
  BackwardWork start(const Queue& queue, void* workspace, RowTermsStep complete) const;

 private:
  // Gives the work its memory from `base` on, and returns how many bytes that takes.
  uint64_t lay_out(uintptr_t base, BackwardWork& work) const;

  BackwardWork work_{};
  BackwardCut cut_;
};

// `d_out` is the caller's. It is copied to work.call.d_out if that is another tensor.
void launch_preparation(const Queue& queue, const BackwardWork& work, const Rows& d_out,
                        int64_t key_counters, RowTermsStep complete);

}  // namespace flashattn::gpu
