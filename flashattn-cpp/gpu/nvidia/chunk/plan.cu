// The kernel that plans a call of chunks. Its first block chooses the split and queues the jobs,
// the longest first, while the others inspect the sequences.
#include "gpu/device/launch.cuh"
#include "gpu/nvidia/chunk/costs.cuh"
#include "gpu/nvidia/chunk/inspect.cuh"
#include "gpu/nvidia/chunk/spans.cuh"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kLanes;
constexpr int kClasses = kLanes / 2;  // of length, in each queue

// Adds up what the same lane of each warp has, always in one order.
template <class Sums>
FA_DEVICE Sums sum_over_warps(const Sums& own) {
  alignas(16) __shared__ float words[kThreads * sizeof(Sums) / sizeof(float)];
  auto* const each = reinterpret_cast<Sums*>(words);
  each[threadIdx.x] = own;
  __syncthreads();
  Sums total = each[lane_index()];
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) total.add(each[warp * kLanes + lane_index()]);
  return total;
}

FA_DEVICE Load sum_over_lanes(const Load& own) {
  return {sum_across<kLanes>(own.computed), sum_across<kLanes>(own.streamed),
          sum_across<kLanes>(own.read), largest_magnitude(own.longest_computed),
          largest_magnitude(own.longest_streamed)};
}

// Each lane lists `count` items of its span from `first` on. The warp helps with long lists.
FA_DEVICE void list_items(SpanItem* items, int first, int span, int count) {
  constexpr int kAlone = 8;
  for (int i = 0; i < lesser(count, kAlone); ++i) items[first + i] = {span, i};
  for (LaneMask rest = ballot(count > kAlone); rest != 0; rest &= rest - 1) {
    const int lane = lowest_one(rest);
    SpanItem* const list = items + shuffle(first, lane);
    const int owner = shuffle(span, lane);
    const int end = shuffle(count, lane);
    for (int i = kAlone + lane_index(); i < end; i += kLanes) list[i] = {owner, i};
  }
}

// Neighbouring spans go to different warps.
FA_DEVICE int own_index(int round) { return round + lane_index() * kWarps + warp_index(); }

FA_DEVICE Span own_span(const ChunkPlan& plan, int spans, int round) {
  const int index = own_index(round);
  return index < spans ? plan.spans[index] : Span{};
}

struct Counters {
  int jobs[2 * kClasses];
  int placed[2 * kClasses];
  int slots;
  int merged_queries;
  int most_parts;
};

class Planner {
 public:
  FA_DEVICE Planner(const ChunkParams& params, Counters& counters, int spans, const Span& first,
                    const Load& load)
      : params_(params),
        plan_(params.plan),
        counters_(counters),
        spans_(spans),
        first_(first),
        costs_(params, load),
        computed_(load.computed),
        time_(costs_.ideal()) {}

  FA_DEVICE void run() {
    // Tiles that are short beside the whole call balance as they are.
    if (!params_.a.batch_invariant && 4 * costs_.longest() > costs_.ideal()) choose_limit();
    for_each_span([&](int index, Span& span) { split(index, span); });
    __syncthreads();
    const int through = prefix_sum(counters_.jobs[lane_index()]);
    const int before = through - counters_.jobs[lane_index()];
    for_each_span([&](int index, const Span& span) { enqueue(index, span, before); });
    const int computing = shuffle(through, kClasses - 1);
    const int streaming = shuffle(through, kLanes - 1) - computing;
    if (threadIdx.x == 0) open_queues(computing, streaming);
  }

 private:
  // Whole warps make each call, and lanes past the last span get one without tiles.
  template <class Use>
  FA_DEVICE void for_each_span(const Use& use) {
#pragma unroll 1
    for (int round = 0; round < spans_; round += kThreads) {
      Span span = round == 0 ? first_ : own_span(plan_, spans_, round);
      use(own_index(round), span);
      if (round == 0) first_ = span;
    }
  }

  // Each lane tries a limit on a job's time: none, or from twice the ideal to a quarter of it.
  FA_DEVICE void choose_limit() {
    const float limit =
        lane_index() == 0 ? kNoLimit : costs_.ideal() * fast_exp2((11 - lane_index()) * 0.1F);
    Outcome own;
    for_each_span([&](int /*index*/, const Span& span) {
      // Spans of one extent are tried once.
      for (LaneMask rest = ballot(span.tiles > 0); rest != 0;) {
        const int lane = lowest_one(rest);
        const Extent extent{shuffle(span.tiles, lane), shuffle(span.steps, lane),
                            shuffle(span.mean_steps, lane)};
        const LaneMask alike = ballot(extent == Extent::of(span));
        own.add(costs_.outcome(extent, count_ones(alike), limit));
        rest &= ~alike;
      }
    });
    const auto time = bit_cast<uint32_t>(costs_.time(sum_over_warps(own)));
    const uint32_t least = min_of_lanes(time);
    limit_ = shuffle(limit, lowest_one(ballot(time == least)));
    time_ = bit_cast<float>(least);
  }

  FA_DEVICE int class_of(Extent span, int parts) const {
    const float longest = fminf(limit_, costs_.longest()) + 2 * Costs::kSetUp;
    const float length = fast_divide(costs_.job(span, span.steps, parts), longest);
    return (span.streams() ? kClasses : 0) +
           clamped(static_cast<int>(kClasses * (1 - length)), 0, kClasses - 1);
  }

  // Gives a span its parts and its slots, and counts its jobs.
  FA_DEVICE void split(int index, Span& span) const {
    const int queries = span.sequence.q_len;
    int merged = 0;
    int first_merged = 0;
    if (span.tiles > 0) {
      const int parts = costs_.parts(Extent::of(span), limit_);
      const bool is_own = index < params_.a.batch;
      const bool is_partial = parts > 1 || !is_own || span.parent >= 0;
      plan_.spans[index].parts = span.parts = parts;
      plan_.spans[index].first_slot =
          is_partial ? atomicAdd(&counters_.slots, parts * queries) : -1;
      atomicAdd(&counters_.jobs[class_of(Extent::of(span), parts)], span.tiles * parts);
      if (parts > 1) atomicMax(&counters_.most_parts, parts);
      if (is_partial && is_own) {
        merged = queries;
        first_merged = atomicAdd(&counters_.merged_queries, merged);
      }
    }
    list_items(plan_.merged_queries, first_merged, index, merged);
  }

  // Lane i has the jobs `before` class i.
  FA_DEVICE void enqueue(int index, const Span& span, int before) const {
    const int jobs = span.tiles * span.parts;
    const int own = jobs > 0 ? class_of(Extent::of(span), span.parts) : 0;
    const int placed = jobs > 0 ? atomicAdd(&counters_.placed[own], jobs) : 0;
    list_items(plan_.jobs, shuffle(before, own) + placed, index, jobs);
  }

  // As many workers start on computing jobs as finish them in whole waves within the call's time.
  FA_DEVICE void open_queues(int computing, int streaming) const {
    const int heads = params_.a.k_heads;
    const int workers = params_.shape.workers;
    const float each = fast_divide(computed_, greater(computing, 1)) + Costs::kSetUp;
    const int waves = greater(static_cast<int>(fast_divide(time_, each)), 1);
    const int starters = clamped(ceil_div(computing * heads, waves),
                                 greater(workers - streaming * heads, 0), workers);
    *plan_.queues = {{starters, workers - starters},
                     {computing * heads, streaming * heads},
                     {0, computing},
                     starters,
                     counters_.merged_queries,
                     counters_.most_parts};
  }

  static constexpr float kNoLimit = 0x1p100F;

  const ChunkParams& params_;
  const ChunkPlan& plan_;
  Counters& counters_;
  const int spans_;
  Span first_;  // the thread's, which it need not read again
  const Costs costs_;
  const float computed_;
  float limit_ = kNoLimit;
  float time_;
};

FA_DEVICE void plan(const ChunkParams& params) {
  __shared__ Counters counters;
  if (threadIdx.x < sizeof counters / sizeof(int))
    reinterpret_cast<int*>(&counters)[threadIdx.x] = 0;
  Load load;
  const int spans = SpanFinder<kThreads>(params).find(
      [&](const Span& span) { load.add(Load::of(Extent::of(span))); });
  __syncthreads();
  const Span first = own_span(params.plan, spans, 0);
  Planner(params, counters, spans, first, sum_over_lanes(sum_over_warps(load))).run();
}

FA_DEVICE void prefetch_lengths(const Attention& a) {
  const int b = lesser<int>(threadIdx.x, a.batch - 1);
  for (const auto& lengths : {a.cu_q, a.q_len, a.k_len}) {
    if (lengths) asm volatile("prefetch.global.L2 [%0];" ::"l"(&lengths[b]));
  }
}

__global__ void __launch_bounds__(kThreads)
    plan_kernel(const __grid_constant__ ChunkParams params, int planners) {
  prefetch_parameters(params);
  prefetch_lengths(params.a);
  await_predecessor();
  const int inspector = static_cast<int>(blockIdx.x) - planners;
  if (inspector < 0) return plan(params);
  for (int b = inspector; b < params.a.batch; b += static_cast<int>(gridDim.x) - planners)
    inspect<kThreads>(params, b);
}

}  // namespace

void launch_plan(const Queue& queue, const ChunkParams& params) {
  const int inspectors = lesser(params.a.batch, 4 * queue.multiprocessors);
  if (params.plan.shared_blocks == nullptr)
    return launch<plan_kernel>(queue, {1 + inspectors, kThreads}, params, 1);
  // The plan then needs what the inspection finds.
  launch<plan_kernel>(queue, {inspectors, kThreads}, params, 0);
  launch<plan_kernel>(queue, {1, kThreads}, params, 1);
}

}  // namespace flashattn::gpu::nvidia
