// The backward kernel's producer warps: two load, and two begin and end the *turns* in which jobs
// add to dQ (see gpu/nvidia/backward/sums.cuh). Each waits only for its own buffers.
#pragma once

#include "gpu/nvidia/sm90/backward/shared.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// The bias has one stage, so it comes into L2 while the consumers still read the one before.
template <class Config>
FA_DEVICE void load_bias(const BackwardParams& params, BackwardShared<Config>& shared,
                         const KeyJob& job, Step step, uint32_t n) {
  const Corner corner(params.work.call.a.bias, job.batch, step.block * Config::kBlockQueries,
                      step.head, job.tile * kBackwardTileKeys);
  if (cute::elect_one_sync()) prefetch_tile<decltype(shared.bias)>(params.bias, corner);
  __syncwarp();
  shared.bias_ring.acquire(n);
  if (cute::elect_one_sync()) {
    load_tile(shared.bias, params.bias, corner, shared.bias_ring.barrier(n),
              CacheHint::EVICT_NORMAL);
  }
  __syncwarp();
}

// The tile scheduler: claims a job, issues its loads of Q, dO and any bias, and only then claims
// the next.
template <class Config>
FA_DEVICE void load_steps(const BackwardParams& params, BackwardShared<Config>& shared) {
  const BackwardWork& work = params.work;
  const Attention& a = work.call.a;
  CleanLoader loader(shared.unclean_queries);
  uint32_t steps = 0;
  uint32_t biases = 0;
#pragma unroll 1
  for (uint32_t n = 0;; ++n) {
    KeyJob& job = shared.jobs[shared.job_ring.stage(n)];
    shared.job_ring.acquire(n);
    if (lane_index() == 0) {
      const int position = atomicAdd(work.claimed + Config::kMakesKeys, 1);
      if (position < work.tiling.jobs(a)) {
        job = work.job_at<Config::kType, Config::kFeatured>(position);
      } else {
        job.heads = {};
      }
      shared.job_ring.barrier(n).arrive();
    }
    __syncwarp();
    if (job.heads.size() == 0) return;

    for_each_step<Config>(work, job, [&](Step step) {
      const int head = step.head;
      const int block = step.block;
      const int query = block * Config::kBlockQueries;
      const int token = job.sequence.q_start + query;
      const int rows = job.sequence.q_len - query;
      const bool overhangs = rows < Config::kBlockQueries && token + rows < a.q_tokens;
      const uint32_t stage = shared.q_ring.stage(steps);
      const Corner q_corner(a.q, job.batch, token, head);
      const Corner d_out_corner(work.call.d_out, job.batch, token, head);

      const auto load_d_out = [&] {
        loader.load(shared.d_out[stage], overhangs, rows, {}, shared.d_out_ring().barrier(steps),
                    [&](Barrier& barrier) {
                      if (!cute::elect_one_sync()) return;
                      load_tile(shared.d_out[stage], params.d_out, d_out_corner, barrier,
                                CacheHint::EVICT_NORMAL);
                      if (Config::kStages == 1) {
                        prefetch_tile<typename BackwardShared<Config>::QueryTile>(params.q,
                                                                                  q_corner);
                      }
                    });
        __syncwarp();
      };
      const auto load_q = [&] {
        loader.load(shared.q[stage], overhangs, rows, {}, shared.q_ring.barrier(steps),
                    [&](Barrier& barrier) {
                      if (!cute::elect_one_sync()) return;
                      auto& terms = shared.row_terms[stage];
                      barrier.expect_tx(sizeof terms);
                      load_tile(shared.q[stage], params.q, q_corner, barrier,
                                CacheHint::EVICT_NORMAL);
                      cute::SM90_BULK_COPY_G2S::copy(
                          work.row_terms +
                              work.unit(job.first_block + block, head) * 2 * Config::kBlockQueries,
                          reinterpret_cast<uint64_t*>(&barrier), terms, sizeof terms);
                    });
        __syncwarp();
      };

      shared.first_ring().acquire(steps);
      if constexpr (Config::kFeatured) {
        if (cute::elect_one_sync()) {
          shared.notes[stage].step = step;
          if (Config::kDrops) shared.notes[stage].nonce = a.dropout.nonce(job.batch, head);
          if (!step.plain)
            shared.notes[stage].tables =
                TableRows::of(a, job.sequence, job.batch, head, /*zeroes_unseen=*/true);
        }
        __syncwarp();
      }
      if constexpr (Config::kMakesKeys) {
        load_d_out();
        if (!Config::kDefersQueries) shared.q_ring.acquire(steps);
        load_q();
      } else {
        load_q();
        shared.d_out_ring().acquire(steps);
        load_d_out();
      }
      if constexpr (Config::kStagesBias) {
        if (!step.plain) load_bias(params, shared, job, step, biases++);
      }
      ++steps;
    });
  }
}

template <class Config>
FA_DEVICE void load_tiles(const BackwardParams& params, BackwardShared<Config>& shared) {
  using Shared = BackwardShared<Config>;
  const Attention& a = params.work.call.a;
  CleanLoader loader(shared.unclean_keys);
  uint32_t tiles = 0;
  shared.for_each_job([&](const KeyJob& job) {
    if (job.blocks.size() == 0) return;
    const int key = job.tile * kBackwardTileKeys;
    const int token = job.sequence.k_start + key;
    const int rows = job.sequence.k_len - key;
    const bool overhangs = rows < kBackwardTileKeys && token + rows < a.k_tokens;
    const auto corner = [&](const Rows& t) { return Corner(t, job.batch, token, job.key_head); };
    const auto seen = SeenKeys::of<Config::kFeatured>(a, job.batch, job.key_head, key);
    const auto load = [&](auto& tile, auto& ring, const CUtensorMap& map, const Rows& t) {
      ring.acquire(tiles);
      loader.load(tile, overhangs, rows, seen, ring.barrier(tiles), [&](Barrier& barrier) {
        if (cute::elect_one_sync()) {
          load_tile(tile, map, corner(t), barrier, CacheHint::EVICT_FIRST);
        }
      });
      __syncwarp();
    };
    if (cute::elect_one_sync()) {
      if (Config::kKeyStages == 1) prefetch_tile<typename Shared::KeyTile>(params.k, corner(a.k));
      if (Config::kMakesKeys) prefetch_tile<typename Shared::ValueTile>(params.v, corner(a.v));
    }
    __syncwarp();
    // In the order in which their buffers come free.
    if constexpr (Config::kPass == Pass::kKeysAndQueries)
      load(shared.v, shared.v_ring, params.v, a.v);
    load(shared.k[shared.k_ring.stage(tiles)], shared.k_ring, params.k, a.k);
    if constexpr (Config::kPass == Pass::kWhole) load(shared.v, shared.v_ring, params.v, a.v);
    ++tiles;
  });
}

// Waits for each step's turn at dq, ahead of the consumers.
template <class Config>
FA_DEVICE void await_turns(const BackwardWork& work, BackwardShared<Config>& shared) {
  uint32_t steps = 0;
  shared.for_each_job([&](const KeyJob& job) {
    for_each_step<Config>(work, job, [&](Step step) {
      shared.turn_ring.acquire(steps);
      if (lane_index() == 0) {
        const uint32_t stage = shared.turn_ring.stage(steps);
        const QueryTurn& own = shared.turns[stage] =
            QueryTurn::await<Config::kBlockQueries * Config::kKeyColumns, Config::kFeatured>(
                work, job, step.head, step.block);
        shared.open_sums[stage] = own.turn.first || own.turn.last ? nullptr : own.sums;
        shared.turn_ring.barrier(steps).arrive();
      }
      __syncwarp();
      ++steps;
    });
  });
  shared.turn_ring.acquire(steps);
  if (lane_index() == 0) {
    shared.turns[shared.turn_ring.stage(steps)].rows = 0;
    shared.turn_ring.barrier(steps).arrive();
  }
}

// Tells L2 not to write back a sum that is no longer needed.
template <int kValues>
FA_DEVICE void discard(float* sums) {
  constexpr int kLine = 128 / sizeof(float);
#pragma unroll
  for (int i = 0; i < kValues; i += kLine * kLanes) {
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(sums + i + kLine * lane_index()) : "memory");
  }
}

// Ends each turn once the consumers have added. Its fence would stall them too long.
template <class Config>
FA_DEVICE void end_turns(BackwardShared<Config>& shared) {
#pragma unroll 1
  for (uint32_t step = 0;; ++step) {
    shared.turn_ring.await(step);
    const QueryTurn turn = shared.turns[shared.turn_ring.stage(step)];
    if (turn.rows == 0) return;
    shared.added_ring.await(step);
    shared.turn_ring.release(step);
    if (lane_index() == 0) end_turn(turn.counter, turn.turn);
    if (turn.turn.last && !turn.turn.first)
      discard<Config::kBlockQueries * Config::kKeyColumns>(turn.sums);
    __syncwarp();
  }
}

}  // namespace flashattn::gpu::nvidia::sm90
