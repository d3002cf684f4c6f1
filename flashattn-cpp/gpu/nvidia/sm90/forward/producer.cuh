// The forward kernel's producers: one thread schedules tiles and loads Q, one warp loads K and one
// V. Each waits only for its own buffers.
#pragma once

#include "gpu/nvidia/block_walk.cuh"
#include "gpu/nvidia/sm90/forward/block_source.cuh"
#include "gpu/nvidia/sm90/forward/shared.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// A tile visits every block that any of its warpgroups sees. So under a band, the tiles of a GQA
// group swap rows: each gets fewer queries in more heads, which see the same blocks.
template <class Config>
FA_DEVICE void mix_heads(const Attention& a, Job& job) {
  const bool mixes = a.is_banded() && !a.has_tile_map() &&
                     job.first_query + Config::kTileRows <= job.sequence.q_len;
  const unsigned heads = mixes ? a.group() : 1;
  const int first_head = mixes ? job.key_head * a.group() : job.head;
  // The warpgroups' rows are numbered by head first, then by query.
  const unsigned before = (job.head - first_head) * Config::kWarpgroups;
  unsigned head = before % heads;
  int query = job.first_query + static_cast<int>(before / heads) * kWarpgroupRows;
#pragma unroll
  for (int w = 0; w < Config::kWarpgroups; ++w) {
    job.rows[w] = {first_head + static_cast<int>(head), query};
    if (++head == heads) {
      head = 0;
      query += kWarpgroupRows;
    }
  }
}

template <class Config>
FA_DEVICE void describe_tile(const ForwardParams& params, int position, Job& job) {
  const TileId id = params.schedule.tiling.locate(params.a, position);
  const Sequence sequence = params.schedule.tiling.sequence(params.a, id.batch);
  const int rows = params.schedule.tiling.rows;
  job.batch = id.batch;
  job.head = id.head;
  job.key_head = id.head / params.a.group();
  job.first_query = id.index * rows;
  job.sequence = sequence;
  job.kept = {};
  job.starts_plain = true;
  job.careful = params.always_careful;
  if constexpr (Config::kMixesHeads) mix_heads<Config>(params.a, job);
  const int first = warpgroup_rows<Config>(job, 0).first_query;
  const int end = Config::kMixesHeads
                      ? job.rows[Config::kWarpgroups - 1].first_query + kWarpgroupRows
                      : first + rows;
  job.blocks =
      blocks_of<Config::kBlockKeys>(sequence.keys_of_any({first, lesser(end, sequence.q_len)}));
  if (Config::kSkipsBlocks && params.a.has_tile_map()) {
    job.kept = params.schedule.row_of(params.a, id);
    const Range span = job.kept.span();
    job.blocks = {span.begin, greater(span.end, 1)};
    if (span.size() == 0) job.sequence = without_keys(sequence);
    if (Config::kFeatured && params.a.survey) {
      job.starts_plain = span.size() == 0 || is_plain_tile(job.kept, span.begin);
      job.tables = TableRows::of(params.a, sequence, id.batch, id.head);
    }
  }
}

// `n` counts the tiles loaded before.
template <class Config>
FA_DEVICE void load_queries(const ForwardParams& params, Pipelines<Config>& shared, const Job& job,
                            uint32_t n) {
  using QueryTile = typename Pipelines<Config>::QueryTile;
  const auto corner = [&](int warpgroup) {
    const QueryRange rows = warpgroup_rows<Config>(job, warpgroup);
    return Corner(params.a.q, job.batch, job.sequence.q_start + rows.first_query, rows.head);
  };
  if constexpr (!Config::kQueriesInRegisters) {
    for (int w = 0; w < Config::kWarpgroups; ++w) prefetch_tile<QueryTile>(params.q, corner(w));
  }
#pragma unroll 1
  for (int w = 0; w < Config::kWarpgroups; ++w) {
    auto& ring = shared.q_ring[w];
    ring.acquire(n);
    load_tile(shared.q[w], params.q, corner(w), ring.barrier(n), CacheHint::EVICT_FIRST);
  }
}

// The tile scheduler's loop. describe(job, n) makes a job of the n-th tile, or returns false if
// there is none. Once a tile is published, follow(job, n) is called.
template <class Config, class JobType, class Describe, class Follow>
FA_DEVICE void publish_jobs(Pipelines<Config, JobType>& shared, const Describe& describe,
                            const Follow& follow) {
  uint32_t tiles = 0;
  // Any slot may come back overflowed, so it stops only after a whole ring of pauses.
  for (uint32_t n = 0, pauses = 0; pauses < shared.kJobs; ++n) {
    shared.job_ring.acquire(n);
    JobType& job = shared.job(n);
    if (job.overflowed) {
      job.careful = true;
      job.overflowed = false;
      pauses = 0;
    } else if (describe(job, tiles)) {
      job.kind = Message::kTile;
    } else {
      job.kind = ++pauses < shared.kJobs ? Message::kPause : Message::kStop;
    }
    shared.job_ring.barrier(n).arrive();
    if (pauses == 0) follow(job, tiles++);
  }
}

// A tile is claimed late, when the one before has few blocks left to load. So tiles start in the
// schedule's order, and those of a head pass through its keys close together, finding them in L2.
template <class Config, class Follow>
FA_DEVICE void schedule_jobs(const ForwardParams& params, Pipelines<Config>& shared,
                             const Follow& follow) {
  const int tiles = params.schedule.tiling.count(params.a);
  int position = static_cast<int>(blockIdx.x);
  const auto describe = [&](Job& job, uint32_t n) {
    if (n > 0 && position < tiles) {
      await_phase(shared.tile_ends, (n - 1) % 2);
      if (Config::kQueriesInRegisters) shared.q_ring[0].acquire(n);
      position = params.schedule.position_after(position);
    }
    if (position < tiles) describe_tile<Config>(params, position, job);
    return position < tiles;
  };
  publish_jobs(shared, describe, follow);
}

// With it, the loader of K tells the tile scheduler that a job nearly ends.
class Notice {
 public:
  FA_DEVICE explicit Notice(const Job& job)
      : block_(uniform(greater(job.blocks.end - kBlocks, job.blocks.begin))) {}

  // Call it for each block that is loaded.
  template <class Config>
  FA_DEVICE void give_if_due(Pipelines<Config>& shared, int key, BlockNote note) const {
    if (Range{key / Config::kBlockKeys, note.next_block()}.contains(block_))
      arrive_once(shared.tile_ends);
  }

 private:
  static constexpr int kBlocks = 6;  // for the scheduler to prepare the next job

  const int block_;
};

// A loader warp calls use(job) for each tile.
template <class Config, class JobType, class Use>
FA_DEVICE void for_each_tile(Pipelines<Config, JobType>& shared, const Use& use) {
  for (uint32_t n = 0;; ++n) {
    const Message::Kind kind = shared.await_job(n);
    if (kind == Message::kStop) return;
    if (kind == Message::kTile) use(shared.job(n));
    shared.release_job(n);
  }
}

// Calls load(first_key, note) for each of a job's blocks of keys, and counts them in `n`.
template <class Config, class JobType, class Load>
FA_DEVICE void for_each_block(const JobType& job, uint32_t& n, const Load& load) {
  const Range blocks{uniform(job.blocks.begin), uniform(job.blocks.end)};
  [[maybe_unused]] MapWalk walk;
  if constexpr (Config::kSkipsBlocks) walk.enter(job.kept, blocks.begin);
#pragma unroll 1
  for (int block = blocks.begin; block < blocks.end; ++n) {
    const int key = block * Config::kBlockKeys;
    int flags = 0;
    if constexpr (Config::kSkipsBlocks) {
      flags = walk.is_plain() ? 0 : BlockNote::kChanged;
      block = walk.after(job.kept, block, blocks.end);
      if (block < blocks.end && !walk.is_plain()) flags |= BlockNote::kNextIsChanged;
    } else {
      ++block;
    }
    load(key, BlockNote{block * BlockNote::kNextBlock + flags});
    __syncwarp();
  }
}

// Leaves the n-th block's note for the consumers, who get it with its keys.
template <class Config>
FA_DEVICE void post_note(const Attention& a, Pipelines<Config>& shared, const Job& job, int key,
                         uint32_t n, BlockNote note) {
  if (note.has(BlockNote::kChanged)) {
    const auto seen = SeenKeys::of<true>(a, job.batch, job.key_head, key);
    if (a.mask.data != nullptr || a.ranges ||
        !seen.template has_all<Config::kBlockKeys>(job.sequence.k_len - key))
      note.bits |= BlockNote::kHides;
  }
  shared.k_ring.acquire(n);
  if (cute::elect_one_sync()) shared.notes[shared.k_ring.stage(n)] = note;
  __syncwarp();
}

template <class Config>
FA_DEVICE void load_keys(const ForwardParams& params, Pipelines<Config>& shared) {
  auto& ring = shared.k_ring;
  uint32_t n = 0;
  for_each_tile(shared, [&](const Job& job) {
    BlockSource source(params, job, params.a.k, params.k);
    const Notice notice(job);
    for_each_block<Config>(job, n, [&](int key, BlockNote note) {
      if constexpr (Config::kSkipsBlocks) post_note(params.a, shared, job, key, n, note);
      notice.give_if_due(shared, key, note);
      source.load(shared.k[ring.stage(n)], key, ring, n, ring.barrier(n));
    });
  });
}

// Rows past a sequence's end, and those that no query sees, may hold NaN. The mask removes them
// from K, but 0 * NaN is NaN, so V's are zeroed here, unless TMA has done so at the end of the
// tensor.
template <class Params, class Config, class JobType>
FA_DEVICE void load_values(const Params& params, ForwardShared<Config, JobType>& shared) {
  const Attention& a = params.a;
  auto& ring = shared.v_ring;
  CleanLoader loader(shared.last_values);
  uint32_t n = 0;
  for_each_tile(shared, [&](const JobType& job) {
    BlockSource source(params, job, a.v, params.v);
    const int k_len = uniform(job.sequence.k_len);
    for_each_block<Config>(job, n, [&](int key, BlockNote /*note*/) {
      auto& tile = shared.v[ring.stage(n)];
      const int rows = k_len - key;
      const bool overhangs =
          rows < Config::kBlockKeys && (a.pages || job.sequence.k_start + k_len < a.k_tokens);
      const auto seen = SeenKeys::of<Config::kFeatured>(a, job.batch, job.key_head, key);
      loader.load(tile, overhangs, rows, seen, ring.barrier(n),
                  [&](Barrier& barrier) { source.load(tile, key, ring, n, barrier); });
    });
  });
}

}  // namespace flashattn::gpu::nvidia::sm90
