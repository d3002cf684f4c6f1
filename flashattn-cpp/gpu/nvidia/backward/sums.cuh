// Accumulates a gradient across jobs, each of which takes a "turn": the first stores its term in
// fp32, the next add theirs atomically, and the last reads the sum and writes the gradient. So no
// kernel has to zero the accumulators or convert them.
//
// Turns go by arrival: each waits for the first, and the last for all. In deterministic mode each
// waits for the one before, in a fixed order. Neither can deadlock: a turn waits only for jobs that
// were claimed earlier, provided that a block claims jobs, and asks for turns, in order.
#pragma once

#include "gpu/kernels/backward/work.h"
#include "gpu/nvidia/block_walk.cuh"

namespace flashattn::gpu::nvidia {

struct Turn {
  bool first;
  bool last;
};

// One thread waits for a turn among `count`, and a barrier then releases the threads that add. With
// kWarp the whole warp waits: after a one-lane spin loop, ptxas cannot prove that the warp is
// converged, and stops using uniform registers.
template <bool kWarp = false>
FA_DEVICE Turn await_turn(TurnCounter* counter, bool ordered, int rank, int count) {
  const auto agreed = [](int x) { return kWarp ? uniform(x) : x; };
  count = agreed(count);
  if (count == 1) return {true, true};
  TurnCounter seen = 0;
  if (!ordered && (!kWarp || lane_index() == 0)) {
    asm volatile("atom.acquire.gpu.global.add.u64 %0, [%1], 1;"
                 : "=l"(seen)
                 : "l"(counter)
                 : "memory");
    rank = static_cast<int>(seen);
  }
  rank = agreed(rank);
  const int needed = ordered || rank == count - 1 ? rank : lesser(rank, 1);
  while (agreed(static_cast<int>(seen >> 32) < needed) != 0) {
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(counter) : "memory");
  }
  return {rank == 0, rank == count - 1};
}

// One thread ends a turn, after a barrier with those that have added.
FA_DEVICE void end_turn(TurnCounter* counter, Turn turn) {
  if (turn.last) return;
  asm volatile("red.release.gpu.global.add.u64 [%0], 0x100000000;" ::"l"(counter) : "memory");
}

// The widest atomic add of floats that the GPU has.
#if __CUDA_ARCH__ >= 900
struct SumPiece {
  static constexpr int kSize = 4;

  FA_DEVICE static void store(float* sum, const float* x) {
    __stcg(reinterpret_cast<float4*>(sum), {x[0], x[1], x[2], x[3]});
  }
  FA_DEVICE static void add(float* sum, const float* x) {
    asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sum), "f"(x[0]),
                 "f"(x[1]), "f"(x[2]), "f"(x[3]));
  }
  FA_DEVICE static void collect(const float* sum, float* x) {
    const float4 y = __ldcg(reinterpret_cast<const float4*>(sum));
    x[0] += y.x;
    x[1] += y.y;
    x[2] += y.z;
    x[3] += y.w;
  }
};
#else
struct SumPiece {
  static constexpr int kSize = 1;

  FA_DEVICE static void store(float* sum, const float* x) { __stcg(sum, *x); }
  FA_DEVICE static void add(float* sum, const float* x) {
    asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(sum), "f"(*x));
  }
  FA_DEVICE static void collect(const float* sum, float* x) { *x += __ldcg(sum); }
};
#endif

// A warp adds its term to the 16 * kColumns values at `sums`, as far as `columns` reaches. In the
// last turn it is left holding the total instead.
template <int kColumns>
FA_DEVICE void contribute(Fragment<kColumns>& term, float* sums, Turn turn, int columns,
                          unsigned lane = lane_index()) {
  float* own = sums + SumPiece::kSize * lane;
  const auto for_each = [&](int end, const auto& use) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 32) {
      if (column >= end) break;
#pragma unroll
      for (int i = column / 2; i < column / 2 + 16; i += SumPiece::kSize) {
        use(own + i * kLanes, &term.x[i]);
      }
    }
  };
  if (!turn.first && !turn.last) {
    for_each(columns, [](float* sum, float* x) { SumPiece::add(sum, x); });
  } else if (!turn.last) {
    for_each(columns, [](float* sum, float* x) { SumPiece::store(sum, x); });
  } else if (!turn.first) {
    // Without branches, so that all reads are in flight together.
    for_each(kColumns, [](float* sum, float* x) { SumPiece::collect(sum, x); });
  }
}

// The factor on dq and dk: the softmax scale, over the gain that dS has in fp16.
template <Type kType>
FA_DEVICE float gradient_factor(const Attention& a, float gain) {
  return kType == Type::kFp16 ? __fdividef(a.scale, gain) : a.scale;
}

// A job's turn at the dq of one unit.
struct QueryTurn {
  TurnCounter* counter;
  float* sums;
  uint16_t* gradient;  // of the block's first query
  int rows;            // that exist, from there on
  float gain;          // of the job, and of all others that add
  Turn turn;

  // One thread waits for it, or one warp. A unit has kValues accumulators.
  template <int kValues, bool kMayHaveMap, bool kWarp = false>
  FA_DEVICE static QueryTurn await(const BackwardWork& work, const KeyJob& job, int head,
                                   int block) {
    const int64_t unit = work.unit(job.first_block + block, head);
    const Range tiles = work.tiling.tiles_of(job.sequence, block);
    int rank = tiles.end - 1 - job.tile;
    int count = tiles.size();
    if (kMayHaveMap && work.by_block.words != nullptr) {
      const MapRow kept = work.by_block.row(job.first_block + block, head);
      count = kept.count();
      if (work.tiling.ordered) rank = count_after(kept, job.tile);
    }
    const int query = block * work.tiling.blocks.size;
    const Rows& dq = work.call.dq;
    TurnCounter* counter = work.queries.counters + unit;
    return {
        counter,
        work.queries.values + unit * kValues,
        static_cast<uint16_t*>(dq.data) + dq.offset(job.batch, job.sequence.q_start + query, head),
        job.sequence.q_len - query,
        job.gain,
        await_turn<kWarp>(counter, work.tiling.ordered, rank, count)};
  }

  // The sums of 16 rows from a column on.
  template <int kHeadSize>
  FA_DEVICE static float* place(float* sums, int row, int column) {
    return sums + row * kHeadSize + kWarpRows * column;
  }

  // A warp adds its 16 rows of some columns of dS * K. A block has kHeadSize columns in all.
  template <Type kType, int kHeadSize, int kColumns>
  FA_DEVICE void add(const Backward& call, Fragment<kColumns>& term, int row, int column) const {
    const Turn own{uniform(turn.first) != 0, uniform(turn.last) != 0};
    const int columns = call.a.head_size - column;
    contribute(term, place<kHeadSize>(sums, row, column), own, columns);
    if (!own.last) return;
    store_fragment<kType>(term, gradient_factor<kType>(call.a, gain),
                          gradient + row * call.dq.token_stride + column, call.dq.token_stride,
                          rows - row, columns);
  }
};

// The epilogue of dk, or with kOfValues of dv, for the slab at `row` of the key tile. The warp has
// all or half of its kSize columns, from `column` on. kBothSizes is the padded head size plus value
// size.
template <Type kType, bool kOfValues, int kBothSizes, int kColumns, int kSize = kColumns>
FA_DEVICE void finish_keys(const BackwardWork& work, const KeyJob& job, Fragment<kColumns>& term,
                           int row, int column = 0) {
  static_assert(kSize == kColumns || kSize == 2 * kColumns);
  const Attention& a = work.call.a;
  const BackwardTiling& tiling = work.tiling;
  const int columns = (kOfValues ? a.value_size : a.head_size) - column;
  if (tiling.parts > 1) {
    const int64_t tile = int64_t{job.first_tile + job.tile} * a.k_heads + job.key_head;
    const int64_t first = tile * tiling.tiles.size + row;
    TurnCounter* counter =
        work.keys.counters + first / kWarpRows * kKeyCounters + 2 * kOfValues + column / kColumns;
    const Turn turn = await_turn<true>(counter, tiling.ordered, job.part, tiling.parts);
    __syncwarp();
    const int before = kWarpRows * ((kOfValues ? kBothSizes - kSize : 0) + column);
    contribute(term, work.keys.values + first * kBothSizes + before, turn, columns);
    __syncwarp();
    if (lane_index() == 0) end_turn(counter, turn);
    __syncwarp();
    if (!turn.last) return;
  }
  const Rows& t = kOfValues ? work.call.dv : work.call.dk;
  const int key = job.tile * tiling.tiles.size + row;
  store_fragment<kType>(term, kOfValues ? a.dropout.gain : gradient_factor<kType>(a, job.gain),
                        static_cast<uint16_t*>(t.data) + column +
                            t.offset(job.batch, job.sequence.k_start + key, job.key_head),
                        t.token_stride, (a.cu_k ? job.sequence.k_len : a.k_tokens) - key, columns);
}

}  // namespace flashattn::gpu::nvidia
