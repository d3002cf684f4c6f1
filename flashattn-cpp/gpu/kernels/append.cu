// Appends to a KV cache. A block takes a run of new tokens, and each warp one row at a time.
#include "gpu/device/launch.cuh"
#include "gpu/kernels/append.h"
#include "gpu/kernels/trunk.cuh"

namespace flashattn::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kScanThreads = 128;
constexpr int kWarps = kThreads / kLanes;

struct Warp {
  FA_DEVICE int rank() const { return lane_index(); }
  FA_DEVICE int size() const { return kLanes; }
  FA_DEVICE float max(float x) const { return max_across<kLanes>(x); }
};

// Looks for NaN and infinity, one token per block at a time.
__global__ void __launch_bounds__(kScanThreads) scan_kernel(const __grid_constant__ Append a) {
  await_predecessor();
  for (int64_t i = blockIdx.x; i < a.all_tokens(); i += gridDim.x) {
    const Fault own =
        find_non_finite(a, static_cast<int>(i / a.tokens), static_cast<int>(i % a.tokens),
                        static_cast<int>(threadIdx.x), kScanThreads);
    const bool keys_finite = all_threads(own != Fault::kKNew);
    const bool finite = all_threads(own == Fault::kCount);
    if (threadIdx.x == 0) {
      a.token_faults[i] = finite ? Fault::kCount : keys_finite ? Fault::kVNew : Fault::kKNew;
    }
  }
}

FA_DEVICE Addition measured_addition(const Append& a, int b) {
  Addition addition = read_addition(a, b);
  if (a.parents) addition.trunk = TrunkByWarp{}(addition.tree(a), addition.tokens.size());
  return addition;
}

FA_DEVICE bool is_sound(const Append& a, const Addition& addition) {
  return all_threads(check_addition(a, addition, static_cast<int>(threadIdx.x), kThreads));
}

// The index of sequence b's first token, counted across the batch.
FA_DEVICE int64_t start_of(const Append& a, int b) {
  return a.cu_q ? a.cu_q[b] : int64_t{b} * a.tokens;
}

// The sequences that may have tokens in a run. With bad offsets, good sequences can be anywhere.
FA_DEVICE Range candidates(const Append& a, int64_t begin, int64_t end) {
  bool sorted = true;
  for (int b = static_cast<int>(threadIdx.x); a.cu_q && b < a.batch; b += kThreads)
    sorted &= a.cu_q[b] <= a.cu_q[b + 1];
  if (!all_threads(sorted)) return {0, a.batch};
  return {last_where(a.batch, [&](int b) { return start_of(a, b) <= begin; }),
          last_where(a.batch, [&](int b) { return start_of(a, b) < end; }) + 1};
}

__global__ void __launch_bounds__(kThreads)
    append_kernel(const __grid_constant__ Append a, int64_t run) {
  await_predecessor();
  const int64_t begin = blockIdx.x * run;
  const int rows = rows_per_token(a);
  const Range sequences = candidates(a, begin, begin + run);
  for (int b = sequences.begin; b < sequences.end; ++b) {
    if (start_of(a, b) >= begin + run || start_of(a, b + 1) <= begin) continue;
    const Addition addition = measured_addition(a, b);
    if (addition.tokens.size() == 0 || !is_sound(a, addition)) continue;
    const int64_t from = greater<int64_t>(begin - start_of(a, b), 0);
    const int64_t to = lesser<int64_t>(begin + run - start_of(a, b), addition.tokens.size());
    for (int64_t i = from * rows + warp_index(); i < to * rows; i += kWarps) {
      append_token_row(a, addition, addition.tokens.begin + static_cast<int>(i / rows),
                       static_cast<int>(i % rows), Warp{});
    }
  }
  // Every sequence is checked and gets its length, even if no run touched it.
  for (int b = static_cast<int>(blockIdx.x); b < a.batch; b += static_cast<int>(gridDim.x)) {
    const Addition addition = measured_addition(a, b);
    const int added = is_sound(a, addition) ? addition.tokens.size() : 0;
    if (a.new_k_len && threadIdx.x == 0) a.new_k_len[b] = addition.length + added;
  }
}

}  // namespace

void append(const Queue& queue, const Append& a) {
  const OnDevice device(queue);
  const int64_t tokens = a.all_tokens();
  if (a.token_faults != nullptr) {
    const auto scanners = static_cast<int>(lesser<int64_t>(tokens, 16 * queue.multiprocessors));
    launch<scan_kernel>(queue, {scanners, kScanThreads}, a);
  }
  const auto blocks = lesser<int64_t>(greater<int64_t>(tokens, a.batch), 4 * queue.multiprocessors);
  launch<append_kernel>(queue, {static_cast<int>(blocks), kThreads}, a, ceil_div(tokens, blocks));
}

}  // namespace flashattn::gpu
