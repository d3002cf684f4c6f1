// Selection in fp32: for sequences of few queries, and for any q that tensor cores do not take.
#include "gpu/device/items.cuh"
#include "gpu/device/launch.cuh"
#include "gpu/dispatch/obstacle.h"
#include "gpu/kernels/selection/rank.cuh"
#include "gpu/kernels/selection/work.h"

namespace flashattn::gpu {
namespace {

// Scoring. A "team" of kTeam lanes multiplies two summaries with some query rows of their key head.
constexpr int kResidentBlocks = 2;
constexpr int kTeam = 8;
constexpr int kItemRows = kTeam;                   // so that each lane has one row to store
constexpr int kScoreThreads = kItemRows * kLanes;  // a warp stages a row
constexpr int kTeams = kScoreThreads / kTeam;
constexpr int kTeamBlocks = 2;
constexpr int kItemBlocks = kTeams * kTeamBlocks;
constexpr int kQuads = 4;  // of channels, that a lane reads of a summary at once
constexpr int kSpan = kTeam * kQuads * 4;

using StagedRows = float[kItemRows][round_up(kMaxHeadSize, kSpan)];

// What does not exist is 0.
template <bool kAligned>
FA_DEVICE float4 read_quad(const SelectWork& work, const float* summary, int channel) {
  if (summary == nullptr || channel >= work.a.head_size) return {};
  if (kAligned) return load_past_l1(reinterpret_cast<const float4*>(summary + channel));
  const auto at = [&](int i) {
    return i < work.a.head_size ? summary[i * work.summaries.rows.channel_stride] : 0.0F;
  };
  return {at(channel), at(channel + 1), at(channel + 2), at(channel + 3)};
}

// The rows of a key head are numbered by query, and then by head.
FA_DEVICE void stage_rows(const Attention& a, int b, const Sequence& s, int key_head, Range rows,
                          StagedRows& staged) {
  const int row = rows.begin + warp_index();
  __syncthreads();
  if (row < rows.end) {
    const int64_t first =
        a.q.offset(b, s.q_start + row / a.group(), key_head * a.group() + row % a.group());
#pragma unroll 4
    for (int i = lane_index(); i < round_up(a.head_size, kSpan); i += kLanes) {
      staged[row - rows.begin][i] =
          i < a.head_size ? load_float(a.q.data, a.q.type, first + i * a.q.channel_stride) : 0.0F;
    }
  }
  __syncthreads();
}

template <bool kAligned>
FA_DEVICE void multiply(const SelectWork& work, const StagedRows& staged, int rows,
                        const float* const (&summaries)[kTeamBlocks],
                        float (&sums)[kItemRows][kTeamBlocks]) {
#pragma unroll 1
  for (int span = 0; span < work.a.head_size; span += kSpan) {
    const int first = span + 4 * (lane_index() % kTeam);
    float4 x[kQuads][kTeamBlocks];
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
#pragma unroll
      for (int n = 0; n < kTeamBlocks; ++n) {
        x[i][n] = read_quad<kAligned>(work, summaries[n], first + 4 * kTeam * i);
      }
    }
#pragma unroll
    for (int row = 0; row < kItemRows; ++row) {
      if (row >= rows) continue;
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const float4 q = reinterpret_cast<const float4&>(staged[row][first + 4 * kTeam * i]);
#pragma unroll
        for (int n = 0; n < kTeamBlocks; ++n) {
          const float4 y = x[i][n];
          sums[row][n] =
              fmaf(q.w, y.w, fmaf(q.z, y.z, fmaf(q.y, y.y, fmaf(q.x, y.x, sums[row][n]))));
        }
      }
    }
  }
}

template <bool kAligned>
__global__ void __launch_bounds__(kScoreThreads, kResidentBlocks)
    score_kernel(const __grid_constant__ SelectWork work) {
  __shared__ __align__(16) StagedRows staged;
  const Attention& a = work.a;
  await_predecessor();
  const auto row_parts = [&](const Sequence& s) {
    return ceil_div(s.q_len * a.group(), kItemRows);
  };
  const auto count = [&](int b) -> int64_t {
    const Sequence s = read_sequence(a, b);
    if (s.q_len > work.few_queries) return 0;
    return int64_t{ceil_div(work.candidates(s, s.q_len - 1), kItemBlocks)} * a.k_heads *
           row_parts(s);
  };
  for_each_item(a.batch, count, [&](int b, int64_t item) {
    const Sequence s = read_sequence(a, b);
    const int columns = a.k_heads * row_parts(s);
    const int column = static_cast<int>(item % columns);
    const int key_head = column % a.k_heads;
    const int first_row = column / a.k_heads * kItemRows;
    const Range rows{first_row, lesser(first_row + kItemRows, s.q_len * a.group())};
    const int block = static_cast<int>(item / columns * kItemBlocks + threadIdx.x / kTeam);
    const int blocks = work.candidates(s, s.q_len - 1);
    const float* summaries[kTeamBlocks];
#pragma unroll
    for (int n = 0; n < kTeamBlocks; ++n) {
      const int own = block + n * kTeams;
      summaries[n] = own < blocks ? work.summary(b, s, own, key_head) : nullptr;
    }
    stage_rows(a, b, s, key_head, rows, staged);
    float sums[kItemRows][kTeamBlocks] = {};
    multiply<kAligned>(work, staged, rows.size(), summaries, sums);

    const int row = rows.begin + lane_index() % kTeam;
    const int64_t first =
        work.first_score(b, row / a.group(), key_head * a.group() + row % a.group()) + block;
#pragma unroll
    for (int n = 0; n < kTeamBlocks; ++n) {
      float score = 0;
#pragma unroll
      for (int i = 0; i < kItemRows; ++i) {
        if (i >= rows.size()) continue;
        const float sum = sum_across<kTeam>(sums[i][n]);
        if (rows.begin + i == row) score = sum;
      }
      if (row < rows.end && block + n * kTeams < blocks) work.scores[first + n * kTeams] = score;
    }
  });
}

// Picking. A warp takes a row.
constexpr int kPickWarps = 4;

// The best ranks so far in descending order, of which lane i holds numbers i and kLanes + i.
class Ranking {
 public:
  FA_DEVICE explicit Ranking(int wanted) : wanted_(wanted) {}

  // Each lane offers one candidate.
  FA_DEVICE void offer(Rank own) {
    while (const LaneMask better = ballot(own > threshold_)) {
      const int lane = lowest_one(better);
      insert(shuffle(own, lane));
      if (lane == lane_) own = kNoRank;
    }
  }

  FA_DEVICE void write(int* picks) const {
    if (lane_ < wanted_) picks[lane_] = block_of(high_);
    if (kLanes + lane_ < wanted_) picks[kLanes + lane_] = block_of(low_);
  }

 private:
  static_assert(kMostBestBlocks <= 2 * kLanes);

  FA_DEVICE void insert(Rank rank) {
    const auto moved = [&](Rank held, Rank above_first) {
      const Rank above = shuffle_up(held, 1);
      return greater(held, lesser(rank, lane_ == 0 ? above_first : above));
    };
    if (wanted_ > kLanes) low_ = moved(low_, shuffle(high_, kLanes - 1));
    high_ = moved(high_, rank);
    threshold_ = shuffle(wanted_ > kLanes ? low_ : high_, (wanted_ - 1) % kLanes);
  }

  const int wanted_;
  const int lane_ = lane_index();
  Rank high_ = kNoRank;
  Rank low_ = kNoRank;
  Rank threshold_ = kNoRank;
};

// Offers score(block) of all blocks, which the lanes find kAtOnce at a time.
template <int kAtOnce, class Score>
FA_DEVICE void offer_all(Ranking& ranking, int blocks, const Score& score) {
#pragma unroll 1
  for (int first = 0; first < blocks; first += kAtOnce * kLanes) {
    const int own = first + lane_index();
    float scores[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) scores[n] = score(lesser(own + n * kLanes, blocks - 1));
#pragma unroll kAtOnce
    for (int n = 0; n < kAtOnce; ++n) {
      ranking.offer(own + n * kLanes < blocks ? rank_of(scores[n], own + n * kLanes) : kNoRank);
    }
  }
}

__global__ void __launch_bounds__(kPickWarps* kLanes)
    pick_kernel(const __grid_constant__ SelectWork work, int runs) {
  const Attention& a = work.a;
  const int64_t row = int64_t{blockIdx.x} * kPickWarps + warp_index();
  const int head = static_cast<int>(row / runs % a.q_heads);
  const int line = static_cast<int>(row / runs / a.q_heads);
  await_predecessor();
  if (line >= work.lines()) return;
  const QueryRun run = work.locate(line, static_cast<int>(row % runs), 1);
  const int b = run.b;
  const int query = run.index;
  const Sequence s = read_sequence(a, b);
  const bool scored = s.q_len <= work.few_queries;
  if (query < 0 || query >= s.q_len || (!scored && work.packed_size > 0)) return;

  Ranking ranking(work.best_blocks);
  if (scored) {
    const float* scores = work.scores + work.first_score(b, query, head);
    offer_all<8>(ranking, work.candidates(s, query), [&](int block) { return scores[block]; });
  } else {
    const int64_t first = a.q.offset(b, s.q_start + query, head);
    offer_all<1>(ranking, work.candidates(s, query), [&](int block) {
      const float* summary = work.summary(b, s, block, head / a.group());
      float sum = 0;
      for (int i = 0; i < a.head_size && summary != nullptr; ++i) {
        sum = fmaf(load_float(a.q.data, a.q.type, first + i * a.q.channel_stride),
                   summary[i * work.summaries.rows.channel_stride], sum);
      }
      return sum;
    });
  }
  ranking.write(work.picks_of(b, s, query, head));
}

}  // namespace

void score_few(const Queue& queue, const SelectWork& work) {
  const Grid grid{kResidentBlocks * queue.multiprocessors, kScoreThreads};
  if (alignment_obstacle(work.summaries.rows) == nullptr && work.a.head_size % 4 == 0) {
    launch<score_kernel<true>>(queue, grid, work);
  } else {
    launch<score_kernel<false>>(queue, grid, work);
  }
}

void pick_rows(const Queue& queue, const SelectWork& work, int queries) {
  const int runs = work.runs(queries, 1);
  const int blocks = blocks_for(int64_t{work.lines()} * work.a.q_heads * runs, kPickWarps);
  launch<pick_kernel>(queue, {blocks, kPickWarps * kLanes}, work, runs);
}

}  // namespace flashattn::gpu
