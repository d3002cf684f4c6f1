#include <cinttypes>
#include <cmath>
#include <type_traits>

#include "gpu/kernels/backward/work.h"

namespace flashattn::gpu {
namespace {

// Longer jobs drift apart, and then no longer hit each other's queries in L2.
constexpr int kPreferredSteps = 128;
// What the sums of dk and dv cost, in steps: once, and again for each wave of jobs.
constexpr double kSumSteps = 3.5;
constexpr int kMostSlicedWaves = 3;
constexpr int kMostSlices = 32;

int64_t most_pieces(int size, bool ragged, int tokens, const Attention& a) {
  return ragged ? int64_t{tokens} / size + a.batch : int64_t{a.batch} * ceil_div(tokens, size);
}

Pieces cut_into(const char* name, int size, bool ragged, int tokens, const Attention& a) {
  const int64_t most = most_pieces(size, ragged, tokens, a);
  FA_REQUIRE(most <= kMostPieces / a.q_heads,
             "%s has %" PRId64
             " blocks of %d tokens for each of %d heads; expected 2^30 in all at most",
             name, most, size, a.q_heads);
  return {size, ceil_div(tokens, size), nullptr, static_cast<int>(most)};
}

}  // namespace

// More jobs for a tile cost a reduction of dk and dv through memory, so there are only as many as
// fill the GPU and keep jobs short. Heads are divided first, and then the blocks of queries.
JobDivision divide_jobs(const Attention& a, const BackwardCut& cut, bool ordered) {
  if (cut.head_size == 0 || !cut.shares_sums) return {1, 1};
  const int64_t whole_jobs = most_pieces(cut.tile_keys, !!a.cu_k, a.k_tokens, a) * a.k_heads;
  const int64_t blocks =
      most_pieces(cut.block_queries, !!a.cu_q, a.q_tokens, a) / greater(a.batch, 1);
  int groups = a.has_tile_map() && heads_alike(a) < a.group() ? a.group() : 1;
  while (groups < a.group() &&
         (a.group() % groups != 0 || whole_jobs * groups < cut.resident_blocks ||
          blocks * (a.group() / groups) > kPreferredSteps)) {
    ++groups;
  }
  // Tables get their map with the survey, which may be yet to come.
  if (ordered || a.has_tile_map() || a.has_tables()) return {groups, 1};

  const int64_t band =
      ceil_div<int64_t>(a.window_left + a.window_right + cut.tile_keys, cut.block_queries);
  const bool slopes = a.is_banded() && band > blocks && 2 * a.mean_queries() > a.mean_keys();
  const auto longest = static_cast<double>(lesser(blocks, band) * (a.group() / groups));
  const double waves = static_cast<double>(whole_jobs * groups) / cut.resident_blocks;
  const auto steps_with = [&](int slices) {
    const double sums = groups * slices > 1 ? kSumSteps * (1 + waves * slices) : 0;
    const double own = std::ceil(longest / slices);
    return sums + (slopes ? greater(own, longest / 2 * waves) : own * std::ceil(waves * slices));
  };
  int best = 1;
  for (int slices = 2; slices <= kMostSlices && waves * slices <= kMostSlicedWaves; ++slices) {
    if (steps_with(slices) < steps_with(best)) best = slices;
  }
  return {groups, best};
}

Obstacle backward_obstacle(const Backward& call) {
  if (const Obstacle obstacle = size_obstacle(call.a)) return obstacle;
  if (call.a.batch == 0 || call.a.q_tokens == 0) return {"q", "is empty"};
  const auto obstacle = [](const Rows& t) { return t.data ? alignment_obstacle(t) : nullptr; };
  if (const char* why = obstacle(call.dq)) return {"dq", why};
  if (const char* why = obstacle(call.dk)) return {"dk", why};
  return {"dv", obstacle(call.dv)};
}

BackwardPlan::BackwardPlan(const Backward& call, const BackwardCut& cut) : cut_(cut) {
  const Attention& a = call.a;
  BackwardTiling& tiling = work_.tiling;
  tiling.tiles = cut_into("k", cut.tile_keys, static_cast<bool>(a.cu_k), a.k_tokens, a);
  tiling.blocks = cut_into("q", cut.block_queries, static_cast<bool>(a.cu_q), a.q_tokens, a);
  const JobDivision division = divide_jobs(a, cut, call.deterministic);
  tiling.parts = division.groups * division.slices;
  tiling.slices = division.slices;
  tiling.ordered = call.deterministic;
  // Jobs that accumulate in a fixed order wait less if other heads' jobs start between them.
  tiling.section_tiles = may_slope(a) || tiling.ordered ? ceil_div(cut.resident_blocks, 3) : 1;
  work_.call = call;
  work_.scale_log2 = a.scale * kLog2E;
  work_.blocks = lesser(tiling.tiles.most * a.k_heads * tiling.parts, cut.resident_blocks);
}

uint64_t BackwardPlan::lay_out(uintptr_t base, BackwardWork& work) const {
  uint64_t used = 0;
  const auto take = [&](auto*& pointer, int64_t count) {
    pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(base + used);
    used += round_up<uint64_t>(count * sizeof *pointer, 256);
  };
  const Attention& a = work.call.a;
  BackwardTiling& tiling = work.tiling;
  const int64_t units = work.unit(tiling.blocks.most, 0);
  take(work.claimed, 2);
  if (a.has_lengths()) take(tiling.sequences, a.batch);
  if (a.cu_k) take(tiling.tiles.before, a.batch + 1);
  if (a.cu_q) take(tiling.blocks.before, a.batch + 1);
  take(work.row_terms, units * 2 * cut_.block_queries);
  take(work.split_lse, units * cut_.block_queries);
  take(work.coarse_units, units);
  if (cut_.head_size == 0) return used;

  if (a.q.type == Type::kFp16) {
    take(work.d_out_norms, units * cut_.block_queries);
    take(work.magnitudes, int64_t{a.batch} * a.k_heads);
  }
  take(work.bias_parts, int64_t{bias_part_tiles(work.call)} * kBiasTileValues);
  if (cut_.shares_sums && a.has_tile_map()) {
    work.by_block = size_map(a, lesser(a.k_tokens, a.most_keys), cut_.tile_keys);
    work.by_tile = size_map(a, lesser(a.q_tokens, a.most_queries), cut_.block_queries);
    take(work.by_block.words, work.by_block.word_count(tiling.blocks.most));
    take(work.by_tile.words, work.by_tile.word_count(tiling.tiles.most));
  }
  if (cut_.shares_sums && a.k_tokens > cut_.tile_keys) {
    take(work.queries.counters, units);
    take(work.queries.values, units * cut_.block_queries * cut_.head_size);
  }
  if (tiling.parts > 1) {
    const int64_t keys = int64_t{tiling.tiles.most} * a.k_heads * cut_.tile_keys;
    take(work.keys.counters, keys / 16 * kKeyCounters);
    take(work.keys.values, keys * (cut_.head_size + cut_.value_size));
  }
  // Frameworks often pass a broadcast scalar as d_out. A copy lets the tuned kernel take it.
  Rows& d_out = work.call.d_out;
  if (alignment_obstacle(d_out) != nullptr || (d_out.token_stride == 0 && a.q_tokens > 1)) {
    const int64_t token = int64_t{a.q_heads} * a.value_size;
    uint16_t* copy = nullptr;
    take(copy, (a.cu_q ? 1 : a.batch) * token * a.q_tokens);
    d_out = {copy, d_out.type, a.cu_q ? 0 : token * a.q_tokens, token, a.value_size, 1};
  }
  return used;
}

uint64_t BackwardPlan::workspace_bytes() const {
  BackwardWork work = work_;
  return lay_out(0, work);
}

BackwardWork BackwardPlan::start(const Queue& queue, void* workspace, RowTermsStep complete,
                                 int least_tokens) const {
  BackwardWork work = work_;
  lay_out(reinterpret_cast<uintptr_t>(workspace), work);
  const int64_t keys = int64_t{work.tiling.tiles.most} * work.call.a.k_heads * cut_.tile_keys;
  launch_preparation(queue, work, work_.call.d_out,
                     work.tiling.parts > 1 ? keys / 16 * kKeyCounters : 0, complete, least_tokens);
  return work;
}

}  // namespace flashattn::gpu
