// Backward's preprocessing: lengths, lse, delta = rowsum(d_out * out), zeroing, and d_sinks.
#include "common/padding.h"
#include "gpu/device/block.cuh"
#include "gpu/device/launch.cuh"
#include "gpu/device/warp.cuh"
#include "gpu/kernels/backward/work.h"

namespace flashattn::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 8;  // per query
constexpr int kRowsAtOnce = kThreads / kRowLanes;

// Fills in pieces.before by a prefix sum. Returns whether this thread's sequence stays within
// pieces.most, which only faulty offsets can exceed.
FA_DEVICE bool number_pieces(const Pieces& pieces, int b, int batch, int tokens, int64_t& before) {
  if (pieces.before == nullptr) return true;
  int64_t total = 0;
  const int64_t through =
      before + block_prefix_sum<kThreads, int64_t>(ceil_div(tokens, pieces.size), total);
  before += total;
  if (b == 0) pieces.before[0] = 0;
  if (b < batch) pieces.before[b + 1] = static_cast<int>(lesser<int64_t>(through, pieces.most));
  return through <= pieces.most;
}

// A packed document of padding has k_len 0. Its keys still get jobs, which zero their gradients.
FA_DEVICE Sequence sequence_to_cover(const Attention& a, int b) {
  Sequence s = read_sequence(a, b);
  if (a.cu_k && a.k_len && s.k_len == 0)
    s.k_len = s.band_begin = s.band_end = a.cu_k[b + 1] - a.cu_k[b];
  return s;
}

__global__ void __launch_bounds__(kThreads)
    lengths_kernel(const __grid_constant__ Attention a, const BackwardTiling tiling,
                   int least_tokens) {
  await_predecessor();
  int64_t tiles = 0;
  int64_t blocks = 0;
  for (int first = 0; first == 0 || first < a.batch; first += kThreads) {
    const int b = first + static_cast<int>(threadIdx.x);
    Sequence sequence = b < a.batch ? sequence_to_cover(a, b) : Sequence{};
    if (greater(sequence.q_len, sequence.k_len) < least_tokens) sequence = {};
    const bool keys_fit = number_pieces(tiling.tiles, b, a.batch, sequence.k_len, tiles);
    const bool queries_fit = number_pieces(tiling.blocks, b, a.batch, sequence.q_len, blocks);
    if (b < a.batch) tiling.sequences[b] = keys_fit && queries_fit ? sequence : Sequence{};
  }
}

// The grid zeroes a ragged gradient before the first sequence and after the last.
FA_DEVICE void clear_outside(const Rows& t, Ints offsets, int batch, int tokens, int heads,
                             int channels) {
  if (!offsets) return;
  const Range used = tokens_in_use(offsets, batch, tokens);
  for (auto i = static_cast<int>(blockIdx.x); i < tokens - used.size();
       i += static_cast<int>(gridDim.x)) {
    for (int j = static_cast<int>(threadIdx.x); j < heads * channels; j += kThreads) {
      const int64_t row = t.offset(0, used.nth_outside(i), j / channels);
      store_float(t.data, t.type, row + j % channels * t.channel_stride, 0);
    }
  }
}

// One lane's partial sums for a query.
struct RowSums {
  float product = 0;  // of d_out * out
  float norm = 0;     // of |d_out|; only fp16 needs it

  FA_DEVICE void add(float d_out, float out, bool with_norm) {
    product = fmaf(d_out, out, product);
    if (with_norm) norm += fabsf(d_out);
  }

  template <Type kType>
  FA_DEVICE void add(const uint4& d_out, const uint4& out) {
    const uint32_t x[] = {d_out.x, d_out.y, d_out.z, d_out.w};
    const uint32_t y[] = {out.x, out.y, out.z, out.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      add(unpack<kType>(x[i / 2] >> (i % 2 * 16)), unpack<kType>(y[i / 2] >> (i % 2 * 16)),
          kType == Type::kFp16);
    }
  }
};

// kAligned is the 16-bit type of rows that are aligned to 16 bytes, or kFp32 for any rows.
template <Type kAligned>
FA_DEVICE RowSums row_sums(const Backward& call, const Rows& d_out, int b, int token, int head) {
  const Rows& out = call.a.out;
  const int lane = static_cast<int>(threadIdx.x) % kRowLanes;
  const int64_t left = d_out.offset(b, token, head);
  const int64_t right = out.offset(b, token, head);
  RowSums sums;
  if constexpr (kAligned != Type::kFp32) {
    const auto* x = reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(d_out.data) + left);
    const auto* y = reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(out.data) + right);
#pragma unroll 1
    for (int i = lane; i < call.a.value_size / 8; i += 2 * kRowLanes) {
      const bool second = i + kRowLanes < call.a.value_size / 8;
      const uint4 xs[] = {x[i], second ? x[i + kRowLanes] : uint4{}};
      const uint4 ys[] = {load_once(y + i), second ? load_once(y + i + kRowLanes) : uint4{}};
      sums.add<kAligned>(xs[0], ys[0]);
      sums.add<kAligned>(xs[1], ys[1]);
    }
  } else {
    for (int c = lane; c < call.a.value_size; c += kRowLanes) {
      const float x = load_float(d_out.data, out.type, left + c * d_out.channel_stride);
      sums.add(x, load_float(out.data, out.type, right + c * out.channel_stride), true);
      if (call.d_out.data != d_out.data) {
        store_float(call.d_out.data, out.type, call.d_out.offset(b, token, head) + c, x);
      }
    }
  }
  return sums;
}

// The grid sets `count` elements to zero.
template <class Element>
FA_DEVICE void clear_all(Element* elements, int64_t count) {
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count;
       i += int64_t{gridDim.x} * kThreads) {
    elements[i] = {};
  }
}

// -inf for a row that does not exist.
FA_DEVICE float lse_of(const Attention& a, const Unit& unit, int row) {
  return row < unit.queries.size() ? *a.lse.row<float>(unit.batch, unit.token(row), unit.head)
                                   : -kInfinity;
}

// Zeroes dq where no job writes it: in padding, and in a unit that sees no key.
FA_DEVICE void clear_unseen(const BackwardWork& work, int index, const Unit& unit) {
  const Attention& a = work.call.a;
  const MapRow kept = work.by_block.row(index / a.q_heads, unit.head);
  const int tiles = kept ? kept.count() : work.tiling.tiles_of(unit.sequence, unit.block).size();
  const Range rows = a.q_len ? work.tiling.blocks.tokens(unit.block, a.q_tokens) : unit.queries;
  const int thread = static_cast<int>(threadIdx.x);
  for (int row = (tiles > 0 ? unit.queries.size() : 0) + thread / kRowLanes; row < rows.size();
       row += kRowsAtOnce) {
    clear_row(work.call.dq, unit.batch, unit.token(row), unit.head, a.head_size, thread % kRowLanes,
              kRowLanes);
  }
}

// A thread takes a row, and returns whether its lse is coarse.
FA_DEVICE bool write_lse(const BackwardWork& work, int index, const Unit& unit) {
  const int row = static_cast<int>(threadIdx.x);
  if (row >= work.tiling.blocks.size) return false;
  const SplitLse lse = SplitLse::of(lse_of(work.call.a, unit, row));
  work.terms_of(index)[row] = lse.row_max == 0 ? 0.0F : lse.row_max * kLog2E;
  work.split_lse_of(index)[row] = lse;
  return is_coarse(work.call.a.q.type, lse.row_max);
}

template <Type kAligned>
FA_DEVICE void write_deltas(const BackwardWork& work, const Rows& d_out, int index,
                            const Unit& unit) {
  const Backward& call = work.call;
  const int size = work.tiling.blocks.size;
  const bool writes = threadIdx.x % kRowLanes == 0;
  for (int row = static_cast<int>(threadIdx.x) / kRowLanes; row < size; row += kRowsAtOnce) {
    const int token = unit.token(row);
    const bool exists = row < unit.queries.size();
    const bool sees = lse_of(call.a, unit, row) != -kInfinity;
    const float d_lse = exists && call.d_lse.data != nullptr
                            ? *call.d_lse.row<float>(unit.batch, token, unit.head)
                            : 0.0F;
    const RowSums sums =
        exists ? row_sums<kAligned>(call, d_out, unit.batch, token, unit.head) : RowSums{};
    const float product = sum_across<kRowLanes>(sums.product);
    if (writes) work.terms_of(index)[size + row] = sees ? product - d_lse : 0.0F;
    if (kAligned == Type::kBf16 || work.d_out_norms == nullptr) continue;
    const float norm = sum_across<kRowLanes>(sums.norm);
    if (writes) work.d_out_norms[int64_t{index} * size + row] = norm;
  }
}

// One thread block per unit.
template <Type kAligned>
__global__ void __launch_bounds__(kThreads, 6)
    rows_kernel(const __grid_constant__ BackwardWork work, const __grid_constant__ Rows d_out,
                int64_t key_counters) {
  const Backward& call = work.call;
  const Attention& a = call.a;
  if (warp_index() == 0) prefetch_parameters(work);
  await_predecessor();
  const bool is_idle = call.is_chosen != nullptr && *call.is_chosen == 0;
  if (blockIdx.x == 0 && threadIdx.x < 2) work.claimed[threadIdx.x] = is_idle ? kMostPieces : 0;
  if (is_idle) return clear_all(work.coarse_units, work.unit(work.tiling.blocks.most, 0));
  clear_all(work.keys.counters, key_counters);
  if (work.magnitudes != nullptr) clear_all(work.magnitudes, int64_t{a.batch} * a.k_heads);
  clear_outside(call.dq, a.cu_q, a.batch, a.q_tokens, a.q_heads, a.head_size);
  clear_outside(call.dk, a.cu_k, a.batch, a.k_tokens, a.k_heads, a.head_size);
  clear_outside(call.dv, a.cu_k, a.batch, a.k_tokens, a.k_heads, a.value_size);

  // In reverse order, so that the main kernel finds its first d_out in L2.
  const int index = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  if (index >= work.units()) return;
  const Unit unit = work.unit_at(index);
  if (work.queries.counters != nullptr && threadIdx.x == 0) work.queries.counters[index] = 0;
  clear_unseen(work, index, unit);
  write_deltas<kAligned>(work, d_out, index, unit);
  const bool coarse = any_thread(write_lse(work, index, unit));
  if (threadIdx.x == 0) work.coarse_units[index] = coarse;
}

// One thread block per head.
__global__ void __launch_bounds__(kThreads)
    sinks_kernel(const __grid_constant__ BackwardWork work) {
  const Attention& a = work.call.a;
  const int head = static_cast<int>(blockIdx.x);
  const int size = work.tiling.blocks.size;
  await_predecessor();
  const float sink = a.sinks[head];
  double sum = 0;
  const int blocks = work.tiling.blocks.first(a.batch);
  for (int block = warp_index(); block < blocks; block += kThreads / kLanes) {
    const int64_t unit = work.unit(block, head);
    for (int row = lane_index(); row < size; row += kLanes) {
      const float probability =
          sink == kInfinity ? 1.0F : expf(work.split_lse_of(unit)[row].exponent(sink));
      sum -= probability * work.terms_of(unit)[size + row];
    }
  }
  double total = 0;
  block_prefix_sum<kThreads>(sum, total);
  if (threadIdx.x == 0) work.call.d_sinks[head] = static_cast<float>(total);
}

}  // namespace

void launch_preparation(const Queue& queue, const BackwardWork& work, const Rows& d_out,
                        int64_t key_counters, RowTermsStep complete, int least_tokens) {
  const Attention& a = work.call.a;
  if (a.has_lengths()) launch<lengths_kernel>(queue, {1, kThreads}, a, work.tiling, least_tokens);
  if (work.by_block.words != nullptr) {
    const BackwardTiling& tiling = work.tiling;
    map_queries(queue, a, tiling.sequences, tiling.blocks, tiling.tiles.size, work.by_block);
    map_keys(queue, a, tiling, work.by_block, work.by_tile);
  }
  const Grid grid{greater(work.most_units(), queue.multiprocessors), kThreads};
  const bool aligned = a.value_size % 8 == 0 && d_out.data == work.call.d_out.data &&
                       alignment_obstacle(d_out) == nullptr && alignment_obstacle(a.out) == nullptr;
  if (aligned && a.q.type == Type::kBf16) {
    launch<rows_kernel<Type::kBf16>>(queue, grid, work, d_out, key_counters);
  } else if (aligned && a.q.type == Type::kFp16) {
    launch<rows_kernel<Type::kFp16>>(queue, grid, work, d_out, key_counters);
  } else {
    launch<rows_kernel<Type::kFp32>>(queue, grid, work, d_out, key_counters);
  }
  complete(queue, work);
  if (work.call.d_sinks) launch<sinks_kernel>(queue, {a.q_heads, kThreads}, work);
}

}  // namespace flashattn::gpu
