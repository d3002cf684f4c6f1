#include "gpu/kernels/decode/split_call.h"

namespace flashattn::gpu {
namespace {

constexpr int kMostPartialRows = 1 << 30;

// One launch of the kernel, and of the merge if tiles may be split.
class Pass {
 public:
  Pass(const Attention& a, const Workers& workers, Split::Mode mode, Range query_counts) {
    params_.a = a;
    params_.k_by_token = scaled_by_token(a, a.k_quantisation.scales);
    params_.v_by_token = scaled_by_token(a, a.v_quantisation.scales);
    params_.block_warps = workers.block_warps;
    const int tile_heads = lesser(workers.group, workers.rows);
    const int tile_tokens = workers.tokens * workers.token_parts;
    const int head_parts = ceil_div(workers.group, workers.rows);
    const int columns = a.q_heads / workers.group * head_parts * workers.token_parts;
    params_.blocks_share_slots = columns % workers.block_warps == 0;
    const int fixed_parts = Split::fixed_parts(a.indices ? a.indices.size : a.k_tokens);
    const int64_t slots = mode == Split::kFixed ? int64_t{a.batch} * fixed_parts
                                                : greater(workers.resident / columns, 1);
    // Batch invariance: the split points must not depend on the rest of the batch.
    const int queries = mode == Split::kFixed ? tile_tokens : a.q_tokens;
    const int most_workers = kMostPartialRows / workers.rows;
    FA_REQUIRE(slots * columns <= most_workers,
               "batch_invariant takes %d sequences of this shape at most; got %d",
               most_workers / columns / fixed_parts, a.batch);
    params_.split = {
        mode,           query_counts,        static_cast<int>(slots),
        workers.group,  head_parts,          columns,
        tile_tokens,    tile_heads,          workers.step_keys,
        workers.tokens, workers.slack_steps, Split::most_keys_of_tile(a, tile_tokens, queries)};
    params_.partials.per_worker =
        mode == Split::kEven ? 2 : mode == Split::kFixed && fixed_parts > 1;
    params_.partials.rows = tile_heads * lesser(workers.tokens, a.q_tokens);
  }

  uint64_t workspace_bytes() const {
    if (partial_rows() == 0) return 0;
    return partial_rows() * (params_.a.value_size * sizeof(float) + sizeof(SoftmaxState)) +
           workers() * sizeof(MergeNote);
  }

  void run(const Queue& queue, DecodeLauncher launch_workers, void* workspace) {
    Partials& partials = params_.partials;
    if (partial_rows() > 0) {
      partials.outputs = static_cast<float*>(workspace);
      partials.states =
          reinterpret_cast<SoftmaxState*>(partials.outputs + partial_rows() * params_.a.value_size);
      partials.notes = reinterpret_cast<MergeNote*>(partials.states + partial_rows());
    }
    launch_workers(queue, params_);
    if (partial_rows() > 0) launch_merge(queue, params_);
  }

 private:
  uint64_t workers() const { return int64_t{params_.split.slots} * params_.split.columns; }
  uint64_t partial_rows() const {
    return workers() * params_.partials.per_worker * params_.partials.rows;
  }

  DecodeParams params_{};
};

template <class Use>
void for_each_pass(const Attention& a, const Workers& workers, int least_queries, int most_queries,
                   const Use& use) {
  const Range possible{a.has_query_lengths() ? least_queries : a.q_tokens,
                       lesser(a.q_tokens, most_queries) + 1};
  const auto pass = [&](Split::Mode mode, Range counts) {
    if (counts.size() > 0) use(Pass(a, workers, mode, counts));
  };
  if (a.batch_invariant) {
    const int past_one_tile = workers.tokens * workers.token_parts + 1;
    pass(Split::kFixed, {possible.begin, lesser(possible.end, past_one_tile)});
    pass(Split::kWhole, {greater(possible.begin, past_one_tile), possible.end});
  } else {
    pass(Split::kEven, possible);
  }
}

}  // namespace

uint64_t split_workspace(const Attention& a, const Workers& workers, int most_queries,
                         int least_queries) {
  uint64_t bytes = 0;
  for_each_pass(a, workers, least_queries, most_queries,
                [&](const Pass& pass) { bytes = greater(bytes, pass.workspace_bytes()); });
  return bytes;
}

void run_split(const Queue& queue, const Attention& a, const Workers& workers, int most_queries,
               DecodeLauncher launch_workers, void* workspace, int least_queries) {
  for_each_pass(a, workers, least_queries, most_queries,
                [&](Pass pass) { pass.run(queue, launch_workers, workspace); });
}

}  // namespace flashattn::gpu
