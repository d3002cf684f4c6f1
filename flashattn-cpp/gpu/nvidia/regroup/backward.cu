// Backward over regrouped lists (pairs.h). A job takes one key tile of a block through a batch of
// pairs, and adds to dq, dk and dv with fp32 atomics, in no fixed order.
#include "gpu/nvidia/backward/row_terms.h"
#include "gpu/nvidia/backward/sums.cuh"
#include "gpu/nvidia/kernels.h"
#include "gpu/nvidia/regroup/gather.cuh"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia {
namespace regroup {
namespace {

constexpr int kBatchSize = 1024;
constexpr int kUnitQueries = 64;  // see BackwardWork
constexpr int kRoundThreads = 256;
constexpr int64_t kMostBlocks = 1 << 20;  // in a grid

// One pass's accumulators. Rows have the padded size, and channels in the order of `place_of`.
struct Sums {
  float* dq;  // by row
  float* dk;  // by key head and token, as is dv
  float* dv;
  int64_t tokens;  // in all of k
};

struct BackwardParams {
  Pairs pairs;
  Sums sums;
  const float* row_terms;
  const SplitLse* split_lse;
  const Magnitudes* magnitudes;
  Rows d_out, dq, dk, dv;
  int tiles;  // in a block of keys
};

// Permutes a row's columns, so that a lane's elements are adjacent and take one vector atomic.
FA_DEVICE int place_of(int column) {
  const int i = column / 8 * 2 + column % 2;
  return (i / SumPiece::kSize * 4 + column % 8 / 2) * SumPiece::kSize + i % SumPiece::kSize;
}

template <int kColumns>
FA_DEVICE void add_row(float* sums, Fragment<kColumns>& terms, int r, float factor) {
  float* own = sums + lane_index() % 4 * SumPiece::kSize;
#pragma unroll
  for (int i = 0; i < terms.kPerRow; i += SumPiece::kSize) {
    float piece[SumPiece::kSize];
#pragma unroll
    for (int j = 0; j < SumPiece::kSize; ++j) piece[j] = terms.at(r, i + j) * factor;
    SumPiece::add(own + 4 * i, piece);
  }
}

// What a step needs of the query row in one slot.
struct RowTerms {
  Range visible;
  SplitLse lse;
  float delta;
  int index;  // in the pass; negative past the batch's end
};

template <Type kElementType, int kPaddedSize>
struct BackwardConfig {
  static constexpr Type kType = kElementType;
  static constexpr int kSize = kPaddedSize;
  static constexpr int kSide = kSize <= 128 ? 64 : 32;  // a tile's keys, and a step's pairs
  // Two warps divide each slab of a product.
  static constexpr int kThreads = 2 * kSide / kWarpRows * kLanes;

  struct Shared {
    Tile<kSide, kSize> k, v, q, d_out;
    Tile<kSide, kSide> weights, gradients;  // P and dS
    RowTerms terms[2][kSide];               // of even and odd steps
  };
};

template <class Config>
class BackwardJob {
 public:
  FA_DEVICE BackwardJob(const BackwardParams& params, typename Config::Shared& shared, int batch,
                        int tile)
      : params_(params),
        a_(params.pairs.a),
        shared_(shared),
        job_(params.pairs, batch),
        key_((job_.keys.begin / kSide + tile) * kSide),
        row_(warp_index() / 2 * kWarpRows),
        half_(warp_index() % 2),
        gain_(
            kType == Type::kFp16
                ? params.magnitudes[int64_t{job_.batch.sequence} * a_.k_heads + job_.batch.key_head]
                      .gain(a_.dropout)
                : 1.0F) {}

  // Ends in a barrier, so that the next job may reuse the tiles.
  FA_DEVICE void run() {
    if (key_ >= job_.keys.end) return;
    const Range slots = job_.batch.slots;
    job_.load_keys(shared_.k, a_.k, a_.head_size, key_);
    job_.load_keys(shared_.v, a_.v, a_.value_size, key_);
    load_step(slots.begin, shared_.terms[0]);
#pragma unroll 1
    for (int slot = slots.begin, parity = 0; slot < slots.end; slot += kSide, parity ^= 1) {
      await_tiles();
      differentiate(shared_.terms[parity]);
      __syncthreads();
      add_to_keys();
      __syncthreads();
      if (slot + kSide < slots.end) load_step(slot + kSide, shared_.terms[parity ^ 1]);
      add_to_queries(shared_.terms[parity]);
    }
    finish_keys();
    __syncthreads();
  }

 private:
  static constexpr Type kType = Config::kType;
  static constexpr int kSize = Config::kSize;
  static constexpr int kSide = Config::kSide;

  FA_DEVICE void load_step(int first_slot, RowTerms* terms) const {
    job_.load_queries(shared_.q, a_.q, a_.head_size, first_slot);
    job_.load_queries(shared_.d_out, params_.d_out, a_.value_size, first_slot);
    if (threadIdx.x < kSide) {
      terms[threadIdx.x] = read_terms(first_slot + static_cast<int>(threadIdx.x));
    }
    __syncwarp();
  }

  FA_DEVICE RowTerms read_terms(int slot) const {
    if (slot >= job_.batch.slots.end) return {{0, 0}, SplitLse::of(-kInfinity), 0, -1};
    const Pairs& pairs = params_.pairs;
    const Row row = job_.row_in(slot);
    const int64_t unit =
        int64_t{pairs.queries.first(row.b) + row.query / kUnitQueries} * a_.q_heads + row.head;
    const int place = row.query % kUnitQueries;
    return {job_.sequence.keys_of(row.query), params_.split_lse[unit * kUnitQueries + place],
            params_.row_terms[(2 * unit + 1) * kUnitQueries + place],
            pairs.row_in[slot] - pairs.rows.begin};
  }

  // Computes the tiles of P and dS from q * k^T and d_out * v^T.
  FA_DEVICE void differentiate(const RowTerms* terms) const {
    const int lane = lane_index();
    const int column = half_ * (kSide / 2);
    Fragment<kSide / 2> scores[1] = {};
    Fragment<kSide / 2> gradients[1] = {};
    multiply<kType, kSize>(scores, left<Over::kColumns>(shared_.q, lane, row_),
                           right<Over::kColumns>(shared_.k, lane, column));
    multiply<kType, kSize>(gradients, left<Over::kColumns>(shared_.d_out, lane, row_),
                           right<Over::kColumns>(shared_.v, lane, column));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const RowTerms own = terms[row_ + fragment_row(r)];
#pragma unroll
      for (int i = 0; i < scores->kPerRow; ++i) {
        scores->at(r, i) = own.lse.exponent(unfused_product(scores->at(r, i), a_.scale)) * kLog2E;
      }
      hide_keys(*scores, r, own.visible, key_ + column);
#pragma unroll
      for (int i = 0; i < scores->kPerRow; ++i) {
        scores->at(r, i) = fast_exp2(scores->at(r, i));
        gradients->at(r, i) =
            scores->at(r, i) * fmaf(gradients->at(r, i), gain_, -own.delta * gain_);
      }
    }
    write_fragment<kType>(shared_.weights, lane, row_, column, *scores);
    write_fragment<kType>(shared_.gradients, lane, row_, column, *gradients);
  }

  FA_DEVICE bool sums_values() const { return half_ != 0; }

  // dv += P^T * d_out, or dk += dS^T * q.
  FA_DEVICE void add_to_keys() {
    const int lane = lane_index();
    multiply<kType, kSide>(
        key_sums_,
        left<Over::kRows>(sums_values() ? shared_.weights : shared_.gradients, lane, row_),
        right<Over::kRows>(sums_values() ? shared_.d_out : shared_.q, lane));
  }

  // dq += dS * k.
  FA_DEVICE void add_to_queries(const RowTerms* terms) const {
    constexpr int kColumns = 32;
#pragma unroll 1
    for (int column = half_ * kColumns; column < a_.head_size; column += 2 * kColumns) {
      const int lane = lane_index();
      Fragment<kColumns> product[1] = {};
      multiply<kType, kSide>(product, left<Over::kColumns>(shared_.gradients, lane, row_),
                             right<Over::kRows>(shared_.k, lane, column));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int index = terms[row_ + fragment_row(r)].index;
        if (index >= 0)
          add_row(params_.sums.dq + int64_t{index} * kSize + column, *product, r, 1 / gain_);
      }
      __syncwarp();
    }
  }

  FA_DEVICE void finish_keys() {
    const Sums& sums = params_.sums;
    const int head = job_.batch.key_head - params_.pairs.key_heads().begin;
    const int64_t first =
        head * sums.tokens +
        (a_.cu_k ? job_.sequence.k_start : int64_t{job_.batch.sequence} * a_.k_tokens);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int key = key_ + row_ + fragment_row(r);
      if (job_.keys.contains(key)) {
        add_row((sums_values() ? sums.dv : sums.dk) + (first + key) * kSize, *key_sums_, r,
                sums_values() ? 1 : 1 / gain_);
      }
    }
  }

  const BackwardParams& params_;
  const Attention& a_;
  typename Config::Shared& shared_;
  const Gatherer<Config::kThreads> job_;
  const int key_;  // the tile's first
  const int row_;  // the warp's first, in each product
  const int half_;
  const float gain_;  // as in KeyJob
  Fragment<kSize> key_sums_[1] = {};
};

// Neighbouring blocks share a batch, and so find its rows in the L2 cache.
template <class Config>
__global__ void __launch_bounds__(Config::kThreads, 2)
    backward_kernel(const __grid_constant__ BackwardParams params) {
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename Config::Shared*>(memory);
  await_predecessor();
  for (int64_t job = blockIdx.x; job < int64_t{params.pairs.totals->batches} * params.tiles;
       job += gridDim.x) {
    BackwardJob<Config>(params, shared, static_cast<int>(job / params.tiles),
                        static_cast<int>(job % params.tiles))
        .run();
  }
}

// Rounds eight channels of a row of sums, if they exist.
template <Type kType>
FA_DEVICE void round_chunk(const float* sums, float factor, uint16_t* row, int column,
                           int columns) {
  if (column >= columns) return;
  float x[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = sums[place_of(column + i)];
  store_chunk<kType>(row + column, x, factor);
}

// Writes the pass's gradients.
template <class Config>
__global__ void __launch_bounds__(kRoundThreads)
    round_kernel(const __grid_constant__ BackwardParams params) {
  constexpr Type kType = Config::kType;
  constexpr int kSize = Config::kSize;
  constexpr int kRowThreads = kSize / 8;
  const Pairs& pairs = params.pairs;
  const Attention& a = pairs.a;
  const Sums& sums = params.sums;
  const int64_t first = (int64_t{blockIdx.x} * kRoundThreads + threadIdx.x) / kRowThreads;
  const int64_t step = int64_t{gridDim.x} * kRoundThreads / kRowThreads;
  const auto column = static_cast<int>(threadIdx.x % kRowThreads * 8);
  await_predecessor();
  for (int64_t i = first; i < pairs.rows.size(); i += step) {
    const Row row = pairs.locate(pairs.rows.begin + static_cast<int>(i));
    const Sequence sequence = pairs.sequence(row.b);
    if (row.query >= sequence.q_len) continue;
    round_chunk<kType>(sums.dq + i * kSize, a.scale,
                       row_of(params.dq, row.b, sequence.q_start + row.query, row.head), column,
                       a.head_size);
  }
  for (int64_t i = first; i < pairs.key_heads().size() * sums.tokens; i += step) {
    const int head = pairs.key_heads().begin + static_cast<int>(i / sums.tokens);
    const auto b = static_cast<int>(i % sums.tokens / a.k_tokens);
    const auto token = static_cast<int>(i % a.k_tokens);
    round_chunk<kType>(sums.dk + i * kSize, a.scale, row_of(params.dk, b, token, head), column,
                       a.head_size);
    round_chunk<kType>(sums.dv + i * kSize, 1, row_of(params.dv, b, token, head), column,
                       a.value_size);
  }
}

BackwardPlan plan_row_terms(const Backward& call) {
  const int size = padded_size(call.a);
  return {call, {kUnitQueries, kUnitQueries, size, size, 1, false}};
}

// The row terms come first in the workspace.
struct SumsPlan {
  Sums sums;
  Carver carver;
  Passes passes;
  int64_t sum_bytes;

  SumsPlan(const Backward& call, void* workspace)
      : sums{nullptr, nullptr, nullptr, int64_t{call.a.cu_k ? 1 : call.a.batch} * call.a.k_tokens},
        carver{reinterpret_cast<uintptr_t>(workspace), plan_row_terms(call).workspace_bytes()},
        passes(call.a,
               {kUnitQueries, kBatchSize, true, carver.used, 0, sizeof(float) * padded_size(call.a),
                2 * sizeof(float) * padded_size(call.a) * sums.tokens}) {
    const int64_t size = padded_size(call.a);
    passes.lay_out(carver);
    carver.take(sums.dq, passes.rows() * size);
    carver.take(sums.dk, passes.key_heads() * sums.tokens * size);
    carver.take(sums.dv, passes.key_heads() * sums.tokens * size);
    sum_bytes =
        static_cast<int64_t>(carver.base + carver.used - reinterpret_cast<uintptr_t>(sums.dq));
  }
};

template <class Config>
void launch_pass(const Queue& queue, BackwardParams params) {
  constexpr int kSharedBytes = sizeof(typename Config::Shared);
  static_assert(kSharedBytes <= kLeastSharedKib * 1024);
  const Pairs& pairs = params.pairs;
  const auto blocks = [](int64_t wanted) { return static_cast<int>(lesser(wanted, kMostBlocks)); };
  params.tiles = ceil_div(lesser<int>(pairs.a.kept.keys, pairs.a.k_tokens), Config::kSide);
  launch<backward_kernel<Config>>(
      queue, {blocks(int64_t{pairs.most_batches()} * params.tiles), Config::kThreads, kSharedBytes},
      params);
  const int64_t rows =
      greater<int64_t>(pairs.rows.size(), pairs.key_heads().size() * params.sums.tokens);
  launch<round_kernel<Config>>(
      queue, {blocks(ceil_div<int64_t>(rows * Config::kSize / 8, kRoundThreads)), kRoundThreads},
      params);
}

bool wants(const Backward& call) {
  return !backward_obstacle(call) && Passes::suit(call.a, kUnitQueries, true);
}

uint64_t workspace_bytes(const BackwardTask& task) {
  return SumsPlan(task.call, nullptr).carver.used;
}

void describe_variant(const BackwardTask& task, flashattn_plan& plan) {
  const Backward& call = task.call;
  describe(plan, ", %s, heads %d, passes %d", name_of(call.a.q.type), padded_size(call.a),
           SumsPlan(call, nullptr).passes.count());
}

void run(const BackwardTask& task, void* workspace) {
  const Queue& queue = task.queue;
  const Backward& call = task.call;
  const SumsPlan plan(call, workspace);
  const BackwardWork work = plan_row_terms(call).start(queue, workspace, complete_row_terms);
  for (int pass = 0; pass < plan.passes.count(); ++pass) {
    zero(queue, plan.sums.dq, plan.sum_bytes);
    const Pairs pairs =
        plan.passes.invert(queue, pass, work.tiling.sequences, work.tiling.blocks.before);
    with_config<BackwardConfig>(call.a, [&](auto config) {
      launch_pass<decltype(config)>(
          queue, {pairs, plan.sums, work.row_terms, work.split_lse, work.magnitudes,
                  work.call.d_out, call.dq, call.dk, call.dv, 0});
    });
  }
}

}  // namespace
}  // namespace regroup

BackwardKernel regrouped_backward() {
  return {.name = "regrouped mma.sync backward",
          .id = {FLASHATTN_KERNEL_REGROUPED_BACKWARD, FLASHATTN_INSTRUCTIONS_MMA_SYNC},
          .accepts = kBasicFeatures + Feature::kBlocks,
          .wants = regroup::wants,
          .workspace_bytes = regroup::workspace_bytes,
          .describe = regroup::describe_variant,
          .run = regroup::run};
}

}  // namespace flashattn::gpu::nvidia
