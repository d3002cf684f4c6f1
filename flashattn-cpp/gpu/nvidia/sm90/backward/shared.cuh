// The backward kernel's shared memory.
#pragma once

#include "gpu/nvidia/backward/sums.cuh"
#include "gpu/nvidia/sm90/backward/backward.h"
#include "gpu/nvidia/sm90/tma.cuh"
#include "gpu/nvidia/sm90/wgmma.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// A block of queries in one head.
struct alignas(16) Step {
  int head;
  int block;
  bool last;   // of its job
  bool plain;  // whether the tables leave its scores as they are
};

// What the tile scheduler tells the consumers about a step, in a call with options.
struct StepNote {
  Step step;
  TableRows tables;  // unless it is plain
  Nonce nonce;       // only with kDrops
};

template <class Config>
struct BackwardShared {
  static constexpr int kJobs = 2;
  static constexpr int kTurns = Config::kLooksAhead ? 2 : 1;
  static constexpr int kValueColumns = round_up(Config::kValueSize, kPanelColumns);
  using KeyTile = SharedTile<kBackwardTileKeys, Config::kKeyColumns>;
  using ValueTile = SharedTile<kBackwardTileKeys, kValueColumns>;
  using QueryTile = SharedTile<Config::kBlockQueries, Config::kKeyColumns>;
  template <class Tile>
  using IfMakesKeys = std::conditional_t<Config::kMakesKeys, Tile, char>;

  KeyTile k[Config::kKeyStages];
  QueryTile q[Config::kStages];
  SharedTile<Config::kBlockQueries, kValueColumns> d_out[Config::kStages];
  IfMakesKeys<ValueTile> v;
  IfMakesKeys<SharedTile<kBackwardTileKeys, Config::kBlockQueries>> d_scores[2];
  std::conditional_t<Config::kStagesBias, SharedTile<Config::kBlockQueries, kBackwardTileKeys>,
                     char>
      bias;
  alignas(16) float row_terms[Config::kStages][2][Config::kBlockQueries];  // lse and delta
  StepNote notes[Config::kStages];  // handed over by first_ring
  KeyJob jobs[kJobs];               // no heads: stop
  QueryTurn turns[kTurns];          // no rows: stop
  float* open_sums[kTurns];         // those of a turn that is neither first nor last, or else null

  Ring<kJobs> job_ring;
  Ring<Config::kKeyStages> k_ring;
  Ring<1> v_ring;
  Ring<Config::kStages> q_ring;
  Ring<Config::kStages> own_d_out_ring;
  Ring<2> d_scores_ring;   // never released: a warp that has seen item n + 1 may overwrite item n
  Ring<kTurns> turn_ring;  // consumers read it, and the warp that ends turns releases it
  Ring<kTurns> added_ring;
  Ring<1> bias_ring;  // it counts the steps that are not plain
  Barrier unclean_queries;
  Barrier unclean_keys;

  FA_DEVICE void init() {
    job_ring.init(Config::kConsumerWarps + (Config::kMakesKeys ? 2 : 1));
    k_ring.init(Config::kConsumerWarps);
    v_ring.init(Config::kConsumerWarps);
    q_ring.init(Config::kConsumerWarps, Config::kDefersQueries ? 2 : 1);
    own_d_out_ring.init(Config::kConsumerWarps);
    d_scores_ring.init(1, Config::kConsumerWarps);
    turn_ring.init(1);
    added_ring.init(1, Config::kConsumerWarps);
    if (Config::kStagesBias) bias_ring.init(Config::kConsumerWarps);
    unclean_queries.init(1);
    unclean_keys.init(1);
    cutlass::arch::fence_barrier_init();
  }

  // Steps that defer dQ hold Q and dO equally long, so one wait does for both.
  FA_DEVICE auto& d_out_ring() { return Config::kDefersQueries ? q_ring : own_d_out_ring; }

  // That of the operand which a step needs first, and which is thus loaded first.
  FA_DEVICE auto& first_ring() { return Config::kMakesKeys ? d_out_ring() : q_ring; }

  // Calls use(job) for each. Job n + 2 is not claimed while any warp holds job n.
  template <class Use>
  FA_DEVICE void for_each_job(const Use& use) {
#pragma unroll 1
    for (uint32_t n = 0;; ++n) {
      job_ring.await(n);
      const KeyJob& job = jobs[job_ring.stage(n)];
      if (uniform(job.heads.size()) == 0) return;
      use(job);
      job_ring.release(n);
    }
  }
};

// Calls use(step) for each of a job's steps.
template <class Config, class Use>
FA_DEVICE void for_each_step(const BackwardWork& work, const KeyJob& job, const Use& use) {
  const Range blocks{uniform(job.blocks.begin), uniform(job.blocks.end)};
  const int last_head = uniform(job.heads.end - 1);
  int head = uniform(job.heads.begin);
  int block = blocks.begin;
  MapWalk walk;
#pragma unroll 1
  for (bool last = blocks.size() == 0; !last;) {
    const bool wraps = block + 1 == blocks.end;
    last = wraps && head == last_head;
    if (Config::kFeatured && block == blocks.begin) walk.enter(work.blocks_of(job), block);
    use(Step{head, block, last, !Config::kFeatured || walk.is_plain()});
    head += wraps ? 1 : 0;
    block = wraps               ? blocks.begin
            : Config::kFeatured ? walk.after(work.blocks_of(job), block, blocks.end)
                                : block + 1;
  }
  __syncwarp();
}

}  // namespace flashattn::gpu::nvidia::sm90
