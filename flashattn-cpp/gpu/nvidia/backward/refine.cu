// Recomputes row_max and row_sum where lse is coarse. A score's last bit then decides its weight,
// so scores are computed exactly as in backward: on the tensor cores, over the channels in order,
// and by KeyRows.
#include "gpu/kernels/backward/coarse.cuh"
#include "gpu/kernels/general/scoring.cuh"
#include "gpu/nvidia/backward/key_rows.cuh"
#include "gpu/nvidia/backward/row_terms.h"
#include "gpu/nvidia/tile.cuh"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kSide = 64;  // a block's queries, a step's keys, and a panel's channels
constexpr int kSlabs = kSide / kWarpRows;
constexpr int kThreads = kSlabs * kLanes;

struct Panel {
  Tile<kSide, kSide> q;
  Tile<kSide, kSide> k;
};

// Those in shared memory, while it holds the channels from `first` on.
FA_INLINE int panel_count(const Attention& a, int first = 0) {
  return ceil_div(lesser(a.head_size - first, kLargestTunedHead), kSide);
}

// A block takes up to kSide of a unit's queries through their keys, 16 for each warp.
template <Type kType>
class Refiner {
 public:
  FA_DEVICE Refiner(const BackwardWork& work, const Unit& unit, Range queries)
      : work_(work), a_(work.call.a), unit_(unit), queries_(queries) {
    job_.batch = unit.batch;
    job_.sequence = unit.sequence;
#pragma unroll
    for (SoftmaxState& column : columns_) column = SoftmaxState::empty();
  }

  // Writes each query's state.
  FA_DEVICE void run(SoftmaxState* states) {
    const Sequence& s = unit_.sequence;
    const Range keys = s.keys_of_any(queries_);
    int held = -1;  // the first of q's channels in shared memory
#pragma unroll 1
    for (int key = keys.begin / kSide * kSide; key < keys.end; key += kSide) {
      const Range step{key, lesser(key + kSide, keys.end)};
      if (general::keeps_none(a_, unit_.batch, unit_.head, queries_, step)) continue;
      Scores scores[kSlabs] = {};
#pragma unroll 1
      for (int c = 0; c < a_.head_size; held = c, c += kLargestTunedHead) {
        if (c != held)
          load(&Panel::q, a_.q, s.q_start + queries_.begin, unit_.head, queries_.size(), c);
        load(&Panel::k, a_.k, s.k_start + key, unit_.head / a_.group(), step.size(), c);
        await_tiles();
        if (first_column_ < queries_.size()) add_products(scores, c);
        __syncthreads();
      }
      if (first_column_ < queries_.size()) add_keys(scores, key);
    }
    await_tiles();
    finish(states);
  }

 private:
  using Scores = Fragment<kWarpRows>;

  FA_DEVICE void load(Tile<kSide, kSide> Panel::* tile, const Rows& t, int token, int head,
                      int rows, int channel) const {
#pragma unroll 1
    for (int p = 0; p < panel_count(a_, channel); ++p) {
      loader_of<kThreads>(panels_[p].*tile, thread_index(), a_.head_size - channel - p * kSide)
          .load(row_of(t, unit_.batch, token, head) + channel + p * kSide, t.token_stride, rows);
    }
  }

  FA_DEVICE void add_products(Scores (&scores)[kSlabs], int channel) const {
#pragma unroll 1
    for (int p = 0; p < panel_count(a_, channel); ++p) {
      multiply<kType, kSide>(scores, left<Over::kColumns>(panels_[p].k, lane_index()),
                             right<Over::kColumns>(panels_[p].q, lane_index(), first_column_));
    }
  }

  FA_DEVICE void add_keys(Scores (&scores)[kSlabs], int key) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Scores derivatives;
      KeyRows<kType, true>(work_, job_, key + slab * kWarpRows)
          .make_scores(scores[slab], derivatives, unit_.head, queries_.begin + first_column_,
                       static_cast<bool>(a_.kept), !a_.survey);
    }
#pragma unroll
    for (int i = 0; i < Scores::kPerRow; ++i) {
      float x[2 * kSlabs];
      float own_max = -kInfinity;
#pragma unroll
      for (int n = 0; n < 2 * kSlabs; ++n) {
        own_max = fmaxf(own_max, x[n] = scores[n / 2].at(n % 2, i));
      }
      columns_[i].raise(own_max, {});
      columns_[i].weigh(x, {});
    }
  }

  FA_DEVICE void finish(SoftmaxState* states) {
#pragma unroll
    for (int i = 0; i < Scores::kPerRow; ++i) {
      SoftmaxState& own = columns_[i];
#pragma unroll
      for (int apart = 4; apart < kLanes; apart *= 2) {
        own.merge({shuffle_xor(own.row_max, apart), shuffle_xor(own.row_sum, apart)}, {});
      }
      if (lane_index() < 4) states[first_column_ + i / 2 * 8 + 2 * lane_index() + i % 2] = own;
    }
  }

  const BackwardWork& work_;
  const Attention& a_;
  const Unit& unit_;
  const Range queries_;
  const int first_column_ = warp_index() * kWarpRows;
  Panel* const panels_ = dynamic_shared<Panel>();
  KeyJob job_{};
  SoftmaxState columns_[Scores::kPerRow];  // each over the keys in the lane's rows
};

template <Type kType>
__global__ void __launch_bounds__(kThreads)
    refine_kernel(const __grid_constant__ BackwardWork work) {
  __shared__ SoftmaxState states[kThreads];  // a unit has at most so many queries
  prefetch_parameters(work);
  await_predecessor();
  for_each_coarse_unit(work, [&](int index) {
    const Unit unit = work.unit_at(index);
    const int thread = static_cast<int>(threadIdx.x);
    for (int first = unit.queries.begin; first < unit.queries.end; first += kSide) {
      const Range queries{first, lesser(first + kSide, unit.queries.end)};
      const int row = first - unit.queries.begin;
      const SplitLse* lse = work.split_lse_of(index) + row;
      if (any_thread(thread < queries.size() && is_coarse(kType, lse[thread].row_max))) {
        Refiner<kType>(work, unit, queries).run(states + row);
      }
    }
    split_coarse_lse<kThreads>(work, index, unit, states);
    if (thread < work.tiling.blocks.size) work.terms_of(index)[thread] = kCoarseUnit;
  });
}

}  // namespace

void refine_rows(const Queue& queue, const BackwardWork& work) {
  constexpr int kPanelBytes = sizeof(Panel);
  Grid grid = refining_grid(queue, work, kThreads, panel_count(work.call.a) * kPanelBytes);
  grid.most_shared_bytes = kLargestTunedHead / kSide * kPanelBytes;
  if (work.call.a.q.type == Type::kFp16) {
    return launch<refine_kernel<Type::kFp16>>(queue, grid, work);
  }
  launch<refine_kernel<Type::kBf16>>(queue, grid, work);
}

}  // namespace flashattn::gpu::nvidia
