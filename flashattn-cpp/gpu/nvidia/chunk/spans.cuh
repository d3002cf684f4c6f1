// Finds a call's spans. One block takes the batch a thread for each sequence, and sequences share
// prefixes among those that it takes at once.
#pragma once

#include "gpu/device/block.cuh"
#include "gpu/nvidia/chunk/tile.cuh"

namespace flashattn::gpu::nvidia {

template <int kThreads>
class SpanFinder {
 public:
  FA_DEVICE explicit SpanFinder(const ChunkParams& params)
      : params_(params), a_(params.a), count_(params.a.batch) {}

  // Writes the spans, calls found(span) for each in some thread, and returns their number.
  template <class Found>
  FA_DEVICE int find(const Found& found) {
    const ChunkPlan& plan = params_.plan;
    const auto add = [&](int index, Span span) {
      measure(span);
      plan.spans[index] = span;
      found(span);
    };
    for (int first = 0; first < a_.batch; first += kThreads) {
      const int b = first + thread();
      const bool shares = plan.shared_blocks != nullptr && b > first && b < a_.batch;
      const int common = shares ? plan.shared_blocks[b] : 0;
      Span own{read(b), b, 0, -1};
      if (plan.shared_blocks != nullptr) {
        for (int level = 0; level < kMostSharedLevels; ++level) {
          if (!share(own, own.sequence.q_len > 0 ? common : 0, add)) break;
        }
      }
      if (b < a_.batch) add(b, own);
    }
    return count_;
  }

 private:
  // Fewer are not worth a job and a merge.
  static constexpr int kLeastSharedKeys = 256;

  FA_DEVICE static int thread() { return static_cast<int>(threadIdx.x); }

  FA_DEVICE Sequence read(int b) {
    Sequence sequence = b < a_.batch ? read_sequence(a_, b) : Sequence{};
    if (!params_.query_counts.contains(sequence.q_len)) sequence = {};
    if (!a_.cu_q) return sequence;
    // Offsets that have raised a fault may give sequences more tokens than the plan has room for.
    int64_t total = 0;
    const int64_t through = tokens_ + block_prefix_sum<kThreads, int64_t>(sequence.q_len, total);
    tokens_ += total;
    return through <= a_.q_tokens ? sequence : Sequence{};
  }

  // Gives each run of neighbours that have further blocks in common a span of those, and moves
  // their own spans past it. `common` is with the neighbour before. Returns whether there was any.
  template <class Add>
  FA_DEVICE bool share(Span& own, int common, const Add& add) {
    __shared__ bool joins[kThreads];
    __shared__ int run_blocks[kThreads / 2];
    __shared__ int run_end[kThreads / 2];
    const int block_keys = params_.block_keys;
    const bool follows = (common - own.first_block) * block_keys >= kLeastSharedKeys;
    joins[thread()] = follows;
    if (!any_thread(follows)) return false;
    const bool is_followed = thread() + 1 < kThreads && joins[thread() + 1];
    const bool leads = is_followed && !follows;
    if (thread() < kThreads / 2) run_blocks[thread()] = INT32_MAX;
    int runs = 0;
    const int run = block_prefix_sum<kThreads, int>(leads ? 1 : 0, runs) - 1;

    const int token = a_.cu_q ? own.sequence.q_start : own.batch * a_.q_tokens;
    if (follows) atomicMin(&run_blocks[run], common);
    if (follows && !is_followed)
      run_end[run] = token + (a_.cu_q ? own.sequence.q_len : a_.q_tokens);
    __syncthreads();
    if (leads) {
      const int queries = run_end[run] - token;
      const int keys = run_blocks[run] * block_keys;
      add(count_ + run, Span{{own.sequence.q_start, queries, 0, keys, -queries, keys, 0, 0},
                             own.batch,
                             own.first_block,
                             own.parent});
    }
    if (leads || follows) {
      own.first_block = run_blocks[run];
      own.parent = count_ + run;
    }
    count_ += runs;
    return true;
  }

  FA_DEVICE void measure(Span& span) const {
    span.tiles = ceil_div(span.sequence.q_len * params_.group, params_.shape.tile_rows);
    if (span.tiles == 0) return;
    const int first = blocks_of_tile(params_, span, 0).size();
    const int last = blocks_of_tile(params_, span, span.tiles - 1).size();
    span.steps = greater(greater(first, last), 1);
    span.mean_steps = greater((first + last + 1) / 2, 1);
  }

  const ChunkParams& params_;
  const Attention& a_;
  int count_;
  int64_t tokens_ = 0;  // of the sequences read so far
};

}  // namespace flashattn::gpu::nvidia
