// The backward kernel's shared memory, and its loads.
#pragma once

#include "gpu/nvidia/backward/sums.cuh"
#include "gpu/nvidia/shown.cuh"
#include "gpu/nvidia/sm80/backward/backward.h"
#include "gpu/nvidia/tile.cuh"

namespace flashattn::gpu::nvidia::sm80 {

// A block of queries in one head. A job goes through the blocks of each head in order.
struct Step {
  int head;
  int block;

  FA_DEVICE bool operator==(Step other) const { return head == other.head && block == other.block; }
};

FA_DEVICE Step first_step(const KeyJob& job) { return {job.heads.begin, job.blocks.begin}; }

FA_DEVICE bool is_last(const KeyJob& job, Step step) {
  return step.block + 1 == job.blocks.end && step.head + 1 == job.heads.end;
}

// The whole warp makes the call.
template <bool kMayHaveMap>
FA_DEVICE Step step_after(const BackwardParams& work, const KeyJob& job, Step step) {
  const int next =
      kMayHaveMap ? next_tile(work.blocks_of(job), step.block, job.blocks.end) : step.block + 1;
  const bool wraps = next == job.blocks.end;
  return {step.head + (wraps ? 1 : 0), wraps ? job.blocks.begin : next};
}

struct alignas(128) JobState {
  KeyJob job;
  KeyJob next;
  bool has_next;
  QueryTurn turns[2];  // of even and odd steps
};

template <class Config>
struct BackwardShared {
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kQueries = Config::kBlockQueries;
  static_assert(2 * kQueries <= kThreads);
  using KeyTile = Tile<Config::kTileKeys, Config::kHeadSize>;
  using QueryTile = Tile<kQueries, Config::kHeadSize>;
  using ScoreTile = Tile<Config::kTileKeys, kQueries>;

  KeyTile k;
  KeyTile v;
  ScoreTile weights;    // P
  ScoreTile gradients;  // dS
  QueryTile q;
  QueryTile d_out;
  alignas(128) float terms[2 * kQueries];  // lse, then deltas
  JobState state;

  FA_DEVICE void load_keys(const Attention& a, const KeyJob& job) {
    const int key = job.tile * Config::kTileKeys;
    const int token = job.sequence.k_start + key;
    const int rows = job.sequence.k_len - key;
    const unsigned thread = thread_index();
    const auto seen = SeenKeys::of<Config::kFeatured>(a, job.batch, job.key_head, key);
    const auto load = [&](KeyTile& tile, const Rows& t, int columns) {
      const auto loader = loader_of<kThreads>(tile, thread, columns);
      const uint16_t* first = row_of(t, job.batch, token, job.key_head);
      if constexpr (Config::kFeatured) {
        seen.load(loader, first, t.token_stride, rows);
      } else {
        loader.load(first, t.token_stride, rows);
      }
    };
    load(k, a.k, a.head_size);
    load(v, a.v, a.value_size);
  }

  // Returns a function that starts the step's loads, so that computing the addresses overlaps other
  // work. Past the job's end it reads nothing.
  FA_DEVICE auto query_loader(const BackwardParams& work, const KeyJob& job, Step step) {
    const Attention& a = work.call.a;
    const int query = step.block * kQueries;
    const int token = job.sequence.q_start + query;
    const int rows = step.head < job.heads.end ? job.sequence.q_len - query : 0;
    const unsigned thread = thread_index();
    const uint16_t* first_q = row_of(a.q, job.batch, token, step.head);
    const uint16_t* first_d_out = row_of(work.call.d_out, job.batch, token, step.head);
    const float* first_term =
        work.row_terms + work.unit(job.first_block + step.block, step.head) * 2 * kQueries;
    return [=, &a, &work] {
      loader_of<kThreads>(q, thread, a.head_size).load(first_q, a.q.token_stride, rows);
      loader_of<kThreads>(d_out, thread, a.value_size)
          .load(first_d_out, work.call.d_out.token_stride, rows);
      if (thread < 2 * kQueries) copy_async<4>(&terms[thread], first_term + thread, rows > 0);
    };
  }
};

}  // namespace flashattn::gpu::nvidia::sm80
