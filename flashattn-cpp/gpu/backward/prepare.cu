// The kernels that run before backward proper.
#include "gpu/backward/work.h"
#include "gpu/block.cuh"
#include "gpu/launch.cuh"
#include "gpu/warp.cuh"

namespace flashattn::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 8;  // that share a query
constexpr int kRowsAtOnce = kThreads / kRowLanes;

// Numbers the pieces of the block's sequences. Returns whether this thread's are within the bound,
// which only offsets that have raised a fault can exceed.
FA_DEVICE bool number_pieces(const Pieces& pieces, int b, int batch, int tokens, int64_t& before) {
  if (pieces.before == nullptr) return true;
  int64_t total = 0;
  const int64_t through =
      before + block_running_sum<kThreads, int64_t>(ceil_div(tokens, pieces.size), total);
  before += total;
  if (b == 0) pieces.before[0] = 0;
  if (b < batch) pieces.before[b + 1] = static_cast<int>(lesser<int64_t>(through, pieces.most));
  return through <= pieces.most;
}

__global__ void __launch_bounds__(kThreads)
    lengths_kernel(const __grid_constant__ Attention a, const BackwardTiling tiling) {
  await_predecessor();
  int64_t tiles = 0;
  int64_t blocks = 0;
  for (int first = 0; first == 0 || first < a.batch; first += kThreads) {
    const int b = first + static_cast<int>(threadIdx.x);
    const Sequence sequence = b < a.batch ? read_sequence(a, b) : Sequence{};
    const bool keys_fit = number_pieces(tiling.tiles, b, a.batch, sequence.k_len, tiles);
    const bool queries_fit = number_pieces(tiling.blocks, b, a.batch, sequence.q_len, blocks);
    if (b < a.batch) tiling.sequences[b] = keys_fit && queries_fit ? sequence : Sequence{};
  }
}

// The grid zeroes a ragged gradient before the first sequence and after the last.
FA_DEVICE void clear_outside(const Rows& t, Ints offsets, int batch, int tokens, int heads,
                             int channels) {
  if (!offsets) return;
  const int begin = clamped(offsets[0], 0, tokens);
  const int inside = clamped(offsets[batch], begin, tokens) - begin;
  for (int64_t i = blockIdx.x; i < tokens - inside; i += gridDim.x) {
    for (int j = static_cast<int>(threadIdx.x); j < heads * channels; j += kThreads) {
      const int64_t row = t.offset(0, i < begin ? i : i + inside, j / channels);
      store_float(t.data, t.type, row + j % channels * t.channel_stride, 0);
    }
  }
}

template <Type kType>
FA_DEVICE float dot(const uint4& left, const uint4& right) {
  const uint32_t x[] = {left.x, left.y, left.z, left.w};
  const uint32_t y[] = {right.x, right.y, right.z, right.w};
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    sum =
        fmaf(unpack<kType>(x[i / 2] >> (i % 2 * 16)), unpack<kType>(y[i / 2] >> (i % 2 * 16)), sum);
  }
  return sum;
}

// This lane's share of a query's sum of d_out * out.
template <bool kAligned>
FA_DEVICE float row_product(const Backward& call, const Rows& d_out, int b, int token, int head) {
  const Rows& out = call.a.out;
  const int lane = static_cast<int>(threadIdx.x) % kRowLanes;
  const int64_t left = d_out.offset(b, token, head);
  const int64_t right = out.offset(b, token, head);
  float sum = 0;
  if constexpr (kAligned) {
    const auto* x = reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(d_out.data) + left);
    const auto* y = reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(out.data) + right);
#pragma unroll 1
    for (int i = lane; i < call.a.value_size / 8; i += 2 * kRowLanes) {
      const bool second = i + kRowLanes < call.a.value_size / 8;
      const uint4 xs[] = {x[i], second ? x[i + kRowLanes] : uint4{}};
      const uint4 ys[] = {load_once(y + i), second ? load_once(y + i + kRowLanes) : uint4{}};
      sum += out.type == Type::kBf16
                 ? dot<Type::kBf16>(xs[0], ys[0]) + dot<Type::kBf16>(xs[1], ys[1])
                 : dot<Type::kFp16>(xs[0], ys[0]) + dot<Type::kFp16>(xs[1], ys[1]);
    }
  } else {
    for (int c = lane; c < call.a.value_size; c += kRowLanes) {
      const float x = load_float(d_out.data, out.type, left + c * d_out.channel_stride);
      sum = fmaf(x, load_float(out.data, out.type, right + c * out.channel_stride), sum);
      if (call.d_out.data != d_out.data) {
        store_float(call.d_out.data, out.type, call.d_out.offset(b, token, head) + c, x);
      }
    }
  }
  return sum;
}

// A block of threads prepares a unit.
template <bool kAligned>
__global__ void __launch_bounds__(kThreads, 6)
    rows_kernel(const __grid_constant__ BackwardWork work, const __grid_constant__ Rows d_out,
                int64_t key_counters) {
  const Backward& call = work.call;
  const Attention& a = call.a;
  const Pieces& blocks = work.tiling.blocks;
  await_predecessor();
  if (blockIdx.x == 0 && threadIdx.x < 2) work.claimed[threadIdx.x] = 0;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < key_counters;
       i += int64_t{gridDim.x} * kThreads) {
    work.keys.counters[i] = 0;
  }
  clear_outside(call.dq, a.cu_q, a.batch, a.q_tokens, a.q_heads, a.head_size);
  clear_outside(call.dk, a.cu_k, a.batch, a.k_tokens, a.k_heads, a.head_size);
  clear_outside(call.dv, a.cu_k, a.batch, a.k_tokens, a.k_heads, a.value_size);

  // The last go first, so that backward finds its first d_out in the L2 cache.
  const int unit = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const int head = unit % a.q_heads;
  if (unit / a.q_heads >= blocks.first(a.batch)) return;
  const int b = blocks.sequence_of(unit / a.q_heads, a.batch);
  const int block = unit / a.q_heads - blocks.first(b);
  const Sequence sequence = work.tiling.sequence(a, b);
  const MapRow kept = work.by_block.row(a, unit / a.q_heads, head);
  const bool blind = (kept ? kept.count() : work.tiling.tiles_of(sequence, block).size()) == 0;
  if (work.queries.counters != nullptr && threadIdx.x == 0) work.queries.counters[unit] = 0;

  float* terms = work.row_terms + int64_t{unit} * 2 * blocks.size;
  const int lane = static_cast<int>(threadIdx.x) % kRowLanes;
  for (int row = static_cast<int>(threadIdx.x) / kRowLanes; row < blocks.size; row += kRowsAtOnce) {
    const int query = block * blocks.size + row;
    const int token = sequence.q_start + query;
    const bool exists = query < sequence.q_len;
    const float lse = exists ? *a.lse.row<float>(b, token, head) : -kInfinity;
    const float d_lse =
        exists && call.d_lse.data != nullptr ? *call.d_lse.row<float>(b, token, head) : 0.0F;
    const float product =
        sum_across<kRowLanes>(exists ? row_product<kAligned>(call, d_out, b, token, head) : 0.0F);
    if (lane == 0) {
      terms[row] = lse == -kInfinity ? kInfinity : lse * kLog2E;
      terms[blocks.size + row] = lse == -kInfinity ? 0.0F : product - d_lse;
    }
    for (int c = lane; blind && exists && c < a.head_size; c += kRowLanes) {
      store_float(call.dq.data, call.dq.type,
                  call.dq.offset(b, token, head) + c * call.dq.channel_stride, 0);
    }
  }
}

// A block of threads takes a head.
__global__ void __launch_bounds__(kThreads)
    sinks_kernel(const __grid_constant__ BackwardWork work) {
  const Attention& a = work.call.a;
  const int head = static_cast<int>(blockIdx.x);
  const int size = work.tiling.blocks.size;
  await_predecessor();
  const float sink = a.sinks[head] * kLog2E;
  double sum = 0;
  const int blocks = work.tiling.blocks.first(a.batch);
  for (int block = warp_index(); block < blocks; block += kThreads / kLanes) {
    const float* terms = work.row_terms + work.unit(block, head) * 2 * size;
    for (int row = lane_index(); row < size; row += kLanes) {
      sum -= exp2f(sink - terms[row]) * terms[size + row];
    }
  }
  double total = 0;
  block_running_sum<kThreads>(sum, total);
  if (threadIdx.x == 0) work.call.d_sinks[head] = static_cast<float>(total);
}

}  // namespace

void launch_preparation(const Queue& queue, const BackwardWork& work, const Rows& d_out,
                        int64_t key_counters) {
  const Attention& a = work.call.a;
  if (a.has_lengths()) launch<lengths_kernel>(queue, {1, kThreads}, a, work.tiling);
  if (work.by_block.words != nullptr) {
    const BackwardTiling& tiling = work.tiling;
    map_queries(queue, a, tiling.sequences, tiling.blocks, tiling.tiles.size, work.by_block);
    map_keys(queue, a, tiling, work.by_block, work.by_tile);
  }
  const Grid grid{greater(work.tiling.blocks.most * a.q_heads, queue.multiprocessors), kThreads};
  if (a.q.type != Type::kFp32 && a.value_size % 8 == 0 && d_out.data == work.call.d_out.data &&
      alignment_obstacle(d_out) == nullptr && alignment_obstacle(a.out) == nullptr) {
    launch<rows_kernel<true>>(queue, grid, work, d_out, key_counters);
  } else {
    launch<rows_kernel<false>>(queue, grid, work, d_out, key_counters);
  }
  if (work.call.d_sinks) launch<sinks_kernel>(queue, {a.q_heads, kThreads}, work);
}

}  // namespace flashattn::gpu
