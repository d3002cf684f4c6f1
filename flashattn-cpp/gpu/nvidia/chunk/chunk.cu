#include "gpu/dispatch/carver.h"
#include "gpu/kernels/decode/decode.h"
#include "gpu/nvidia/chunk/chunk.h"

namespace flashattn::gpu::nvidia {
namespace {

// With batch_invariant, longer sequences go to the forward kernel.
constexpr int kMostInvariantQueries = 256;
// The jobs for each worker into which a call may be split.
constexpr int kMostSplitJobs = 5;
// What the plan, the merge and a job's set-up cost, in steps of one worker.
constexpr double kOverheadSteps = 7;
// What merging costs beyond that, once the tiles are a quarter as many as the workers.
constexpr double kMergeSteps = 6;
constexpr double kTileSteps = 0.7;
// Decoding reads so many bytes in that time, even if it reads each key several times.
constexpr double kFewBytes = 24 << 20;

int64_t all_tokens(const Attention& a) { return int64_t{a.cu_q ? 1 : a.batch} * a.q_tokens; }

// The most keys that some consecutive queries see.
int keys_seen(const Attention& a, int queries) {
  const int keys = Split::most_keys_of_tile(a, queries, a.q_tokens);
  return static_cast<int>(lesser<int64_t>(lesser(keys, a.k_tokens),
                                          a.chunk != 0 ? int64_t{a.chunk} + queries : kMaxTokens));
}

bool is_small(const Attention& a) {
  const int tokens = tile_tokens(a);
  const double tiles =
      a.cu_q ? a.q_tokens / tokens + a.batch : 1.0 * a.batch * ceil_div(a.q_tokens, tokens);
  const double bytes = 2.0 * keys_seen(a, tokens) * (a.head_size + a.value_size);
  return tiles * ceil_div(a.group(), kDecodeRows) * a.k_heads * bytes <= kFewBytes;
}

// Compares the two kernels' times in steps, for sequences that fill q and k.
bool beats_forward(const Attention& a, ChunkShape shape) {
  const double most = ceil_div(keys_seen(a, shape.tile_rows), shape.block_keys) + kTileSteps;
  const bool slopes = a.window_right < kUnbounded && a.q_tokens > shape.tile_rows;
  const double first = (a.k_tokens - a.q_tokens + shape.tile_rows) / shape.block_keys + kTileSteps;
  const double least = slopes ? clamped(first, 1.0, most) : most;
  const auto share = [&](double tiles) { return tiles * (least + most) / 2 / shape.workers; };

  const double tiles = 1.0 * a.batch * a.q_heads * ceil_div(a.q_tokens, shape.tile_rows);
  const double forward =
      greater(greater(share(tiles), most), std::ceil(tiles / shape.workers) * least);
  const double packed =
      greater(std::ceil(1.0 * a.q_tokens * a.group() / shape.tile_rows),
              lesser(1.0 * shape.balance_rows / shape.tile_rows, 1.0 * a.group()));
  const double packed_tiles = packed * a.batch * a.k_heads;
  const double merge = kMergeSteps * lesser(4 * packed_tiles / shape.workers, 1.0);
  return 1.12 * share(packed_tiles) + kOverheadSteps + merge < forward;
}

}  // namespace

bool shares_prefixes(const Attention& a) {
  const bool by_position = a.alibi || a.has_tables();
  const int64_t least_rows = int64_t{a.cu_q ? 1 : a.q_tokens} * a.group();
  return a.shared_prefix && a.batch > 1 && !by_position && least_rows <= kMostSharingRows;
}

Obstacle chunk_obstacle(const Attention& a) {
  if (const Obstacle obstacle = size_obstacle(a)) return obstacle;
  if (a.parents && a.alibi) return {"parents", "is set together with alibi"};
  if ((all_tokens(a) + a.batch) * a.q_heads > kMaxTokens / 16) return {"q", "has too many rows"};
  if (const Obstacle obstacle = input_obstacle(a)) return obstacle;
  return {"out", alignment_obstacle(a.out)};
}

bool chunks_relieve_decoding(const Attention& a) {
  if (a.precision == Precision::kInt8 || a.precision == Precision::kFp8) return false;
  if ((a.batch_invariant || a.has_query_lengths()) && !a.k_len) return false;
  return (a.batch_invariant || !is_small(a)) && !(features_of(a) - kChunkFeatures) &&
         !chunk_obstacle(a);
}

bool is_mixed_step(const Attention& a) {
  return a.cu_q && !a.batch_invariant && chunks_relieve_decoding(a) &&
         a.q_tokens > int64_t{a.batch} * tile_tokens(a);
}

bool chunks_pay(const Attention& a, ChunkShape shape) {
  if (a.parents || shares_prefixes(a)) return true;
  // No size but a sequence's own may then decide.
  if (a.batch_invariant)
    return a.k_len && (a.has_query_lengths() || a.q_tokens <= kMostInvariantQueries);
  // Without a cache, ragged sequences are prompts.
  if (a.has_query_lengths()) return a.k_len && !is_small(a);
  // Only the forward kernel skips tiles, and a prompt's tables are likely to hide many.
  if (a.has_tables() && a.q_tokens > shape.tile_rows && a.q_tokens > a.k_tokens / 2) return false;
  return beats_forward(a, shape);
}

int most_chunk_queries(const Attention& a) {
  const bool leaves_some = a.batch_invariant && !a.parents && a.q_tokens > kMostInvariantQueries;
  return leaves_some ? kMostInvariantQueries : kMaxTokens;
}

ChunkCall::ChunkCall(const AttentionTask& task, ChunkShape shape, void* workspace) {
  const Attention& a = task.call;
  const int64_t tokens = all_tokens(a);
  const int group = a.group();
  const bool shares = shares_prefixes(a);
  const int64_t sharing =
      shares ? lesser<int64_t>(tokens, int64_t{a.batch} * kMostSharingRows / group) : 0;

  const int64_t split_jobs = a.batch_invariant
                                 ? int64_t{a.batch} * Split::kMostFixedParts
                                 : ceil_div(kMostSplitJobs * shape.workers, a.k_heads);
  const int most_parts = a.batch_invariant ? Split::fixed_parts(a.k_tokens + 2 * shape.block_keys)
                                           : ceil_div(a.k_tokens, shape.block_keys);
  const int64_t spanned = tokens + kMostSharedLevels * sharing;
  const int64_t spans = (shares ? 2 : 1) * int64_t{a.batch};
  const int64_t slots = (kMostSharedLevels + 1) * sharing +
                        lesser(split_jobs * shape.tile_rows / group, spanned * most_parts);

  Carver carver(workspace);
  params = {{carver.take<JobQueues>(1), carver.take<int>(a.batch),
             shares ? carver.take<int>(a.batch) : nullptr, carver.take<Span>(spans),
             carver.take<SpanItem>(spanned * group / shape.tile_rows + spans + split_jobs),
             carver.take<SpanItem>(tokens), carver.take<uint16_t>(slots * a.q_heads * a.value_size),
             carver.take<SoftmaxState>(slots * a.q_heads)},
            task.queries,
            shape,
            static_cast<int>(lesser<int64_t>(split_jobs, kMaxTokens)),
            shape.block_keys,
            group,
            a.q_tokens,
            a.k_heads,
            a.scale * kLog2E,
            a};
  workspace_bytes = carver.bytes();
}

}  // namespace flashattn::gpu::nvidia
