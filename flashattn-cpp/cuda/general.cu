// Attention in fp32 arithmetic without tensor cores. A block takes 32 queries of one head through
// the keys, 64 at a time. Each warp owns four queries; its lanes share out the keys for q * k^T,
// and the value channels for p * v.
#include "cuda/general.h"
#include "cuda/launch.cuh"
#include "cuda/obstacle.h"
#include "cuda/schedule.h"
#include "cuda/warp.cuh"

namespace flashattn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarpQueries = 4;
constexpr int kRows = kWarpQueries * kThreads / kLanes;
constexpr int kSpan = 64;  // the keys, and the channels, that are in shared memory at once
constexpr int kLaneSpan = kSpan / kLanes;
constexpr int kBlocksPerMultiprocessor = 2;

// The padding puts the rows that neighbouring lanes read into different banks.
template <int kHeight>
using Panel = float[kHeight][kSpan + 4];

// A warp's share of a product: kWarpQueries rows, and the columns lane, lane + 32.
using Share = float[kWarpQueries][kLaneSpan];

// Fills a panel with read(row, channel) for kSpan channels of some rows. What does not exist is 0.
template <bool kTransposed, int kHeight, class Read>
FA_DEVICE void load_panel(Panel<kHeight>& panel, int rows, Range channels, const Read& read) {
#pragma unroll 2
  for (int i = static_cast<int>(threadIdx.x); i < kHeight * kSpan; i += kThreads) {
    const int row = i / kSpan;
    const int column = i % kSpan;
    const int channel = channels.begin + column;
    const float x = row < rows && channel < channels.end ? read(row, channel) : 0.0F;
    (kTransposed ? panel[column][row] : panel[row][column]) = x;
  }
}

FA_DEVICE float score_of(const Attention& a, const Sequence& sequence, int head, int query, int key,
                         float product) {
  if (!sequence.keys_of(query).contains(key)) return -kInfinity;
  float x = product * a.scale;
  if (a.softcap > 0) x = a.softcap * tanhf(x / a.softcap);
  if (!a.alibi) return x;
  const int64_t position = query + diagonal_of(a, sequence.q_len, sequence.k_len);
  return x - a.alibi[head] * fabsf(static_cast<float>(position - key));
}

// sum += left * right^T, between barriers that separate it from the loads before and after.
FA_DEVICE void multiply(Share& sum, const Panel<kRows>& left, const Panel<kSpan>& right) {
  const int first_row = warp_index() * kWarpQueries;
  Share part = {};
  __syncthreads();
#pragma unroll 2
  for (int i = 0; i < kSpan; i += 4) {
#pragma unroll
    for (int c = 0; c < kLaneSpan; ++c) {
      const auto y = *reinterpret_cast<const float4*>(&right[c * kLanes + lane_index()][i]);
#pragma unroll
      for (int r = 0; r < kWarpQueries; ++r) {
        const auto x = *reinterpret_cast<const float4*>(&left[first_row + r][i]);
        part[r][c] = fmaf(x.x, y.x, fmaf(x.y, y.y, fmaf(x.z, y.z, fmaf(x.w, y.w, part[r][c]))));
      }
    }
  }
  __syncthreads();
#pragma unroll
  for (int r = 0; r < kWarpQueries; ++r) {
#pragma unroll
    for (int c = 0; c < kLaneSpan; ++c) sum[r][c] += part[r][c];
  }
}

// The softmax of one query so far.
struct RunningRow {
  float top = -kInfinity;
  float sum = 0;

  // Turns a lane's scores into weights, and returns the factor for what was summed before.
  FA_DEVICE float absorb(float (&x)[kLaneSpan]) {
    const float old_top = top;
    for (int c = 0; c < kLaneSpan; ++c) top = fmaxf(top, x[c]);
    top = max_across<kLanes>(top);
    float added = 0;
    for (int c = 0; c < kLaneSpan; ++c) added += x[c] = expf(x[c] - subtrahend(top));
    const float factor = expf(old_top - subtrahend(top));
    sum = sum * factor + sum_across<kLanes>(added);
    return factor;
  }
};

template <int kValuePanels>
FA_DEVICE void attend_tile(const Attention& a, const Sequence& sequence, TileId id) {
  __shared__ __align__(16) Panel<kRows> left;
  __shared__ __align__(16) Panel<kSpan> right;
  const Range queries{id.index * kRows, lesser((id.index + 1) * kRows, sequence.q_len)};
  const Range keys = sequence.keys_of_any(queries);
  const int k_head = id.head / a.group();
  const int first_row = warp_index() * kWarpQueries;
  const int64_t q_origin = a.q.offset(id.batch, sequence.q_start + queries.begin, id.head);
  RunningRow softmax[kWarpQueries];
  Share out[kValuePanels] = {};
  if (a.sinks && a.sinks[id.head] != -kInfinity) {
    for (int r = 0; r < kWarpQueries; ++r) softmax[r] = {a.sinks[id.head], 1};
  }

  __shared__ Slot slots[kSpan];
  const auto read_q = [&](int row, int channel) {
    return load_float(a.q.data, a.q.type,
                      q_origin + row * a.q.token_stride + channel * a.q.channel_stride);
  };
  const auto read_k = [&](int row, int channel) {
    return load_cached(a.k, a.k_quantisation, slots[row], k_head, channel);
  };
  const auto read_v = [&](int row, int channel) {
    return load_cached(a.v, a.v_quantisation, slots[row], k_head, channel);
  };

  for (int key = keys.begin; key < keys.end; key += kSpan) {
    const int row = static_cast<int>(threadIdx.x);
    if (row < lesser(kSpan, keys.end - key))
      slots[row] = a.pages.slot(id.batch, sequence.k_start + key + row);
    __syncthreads();
    Share scores = {};
    for (int channel = 0; channel < a.head_size; channel += kSpan) {
      load_panel<false>(left, queries.size(), {channel, a.head_size}, read_q);
      load_panel<false>(right, keys.end - key, {channel, a.head_size}, read_k);
      multiply(scores, left, right);
    }
#pragma unroll
    for (int r = 0; r < kWarpQueries; ++r) {
#pragma unroll
      for (int c = 0; c < kLaneSpan; ++c) {
        scores[r][c] = score_of(a, sequence, id.head, queries.begin + first_row + r,
                                key + c * kLanes + lane_index(), scores[r][c]);
      }
      const float factor = softmax[r].absorb(scores[r]);
#pragma unroll
      for (int c = 0; c < kLaneSpan; ++c) {
        left[first_row + r][c * kLanes + lane_index()] = scores[r][c];
#pragma unroll
        for (int p = 0; p < kValuePanels; ++p) out[p][r][c] *= factor;
      }
    }
#pragma unroll
    for (int p = 0; p < kValuePanels; ++p) {
      if (p * kSpan >= a.value_size) break;
      load_panel<true>(right, keys.end - key, {p * kSpan, a.value_size}, read_v);
      multiply(out[p], left, right);
    }
  }

#pragma unroll
  for (int r = 0; r < kWarpQueries; ++r) {
    if (first_row + r >= queries.size()) break;
    const int token = sequence.q_start + queries.begin + first_row + r;
    const float sum = softmax[r].sum;
    if (a.lse.data != nullptr && lane_index() == 0) {
      static_cast<float*>(a.lse.data)[a.lse.offset(id.batch, token, id.head)] =
          softmax[r].top + logf(sum);
    }
    const int64_t origin = a.out.offset(id.batch, token, id.head);
    const float inverse = 1 / sum;
#pragma unroll
    for (int i = 0; i < kValuePanels * kLaneSpan; ++i) {
      const int channel = i * kLanes + lane_index();
      if (channel >= a.value_size) break;
      store_float(a.out.data, a.out.type, origin + channel * a.out.channel_stride,
                  sum == 0 ? 0.0F : out[i / kLaneSpan][r][i % kLaneSpan] * inverse);
    }
  }
}

template <int kValuePanels>
__global__ void __launch_bounds__(kThreads)
    general_kernel(const __grid_constant__ Attention a, const Schedule schedule) {
  __shared__ int next;
  await_predecessor();
  const int tiles = schedule.tiling.count(a);
  for (int position = static_cast<int>(blockIdx.x); position < tiles; position = next) {
    const TileId id = schedule.tiling.locate(a, position);
    attend_tile<kValuePanels>(a, schedule.tiling.sequence(a, id.batch), id);
    __syncthreads();
    if (threadIdx.x == 0) next = schedule.position_after(position);
    __syncthreads();
  }
}

SchedulePlan plan_schedule(const Queue& queue, const Attention& a) {
  return {a, kRows, kBlocksPerMultiprocessor * queue.multiprocessors};
}

}  // namespace

void plan_general(const Queue& queue, const Attention& a, flashattn_plan& plan) {
  add_kernel(plan, plan_schedule(queue, a).workspace_bytes(), "general GPU kernel, %s, tile %dx%d",
             name_of(a.q.type), kRows, kSpan);
}

void run_general(const Queue& queue, const Attention& a, Workspace workspace) {
  const Schedule schedule = plan_schedule(queue, a).start(queue, a, workspace);
  const Grid grid{schedule.blocks, kThreads};
  if (a.value_size <= 2 * kSpan) {
    launch<general_kernel<2>>(queue, grid, a, schedule);
  } else {
    launch<general_kernel<kMaxHeadSize / kSpan>>(queue, grid, a, schedule);
  }
}

}  // namespace flashattn::cuda
