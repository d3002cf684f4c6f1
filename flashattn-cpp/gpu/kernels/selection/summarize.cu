// A thread block reduces one block of keys of one head at a time, always in the same order.
#include "gpu/device/items.cuh"
#include "gpu/device/launch.cuh"
#include "gpu/device/warp.cuh"
#include "gpu/dispatch/obstacle.h"
#include "gpu/kernels/selection/selection.h"

namespace flashattn::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kChunk = 8;  // the channels of a thread
static_assert(kMaxHeadSize <= kThreads * kChunk);

constexpr int resident_blocks(bool aligned, bool weighted) { return aligned && !weighted ? 3 : 2; }

// A chunk of a key, from rows of 16-bit numbers that can be read 16 bytes at a time.
template <Type kType>
struct AlignedChunk {
  static constexpr bool kAligned = true;
  static constexpr int kAtOnce = 8;  // reads in flight
  uint4 bits{};

  FA_DEVICE void read(const Attention& a, Slot slot, int head, int channel) {
    bits = load_once(reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(a.k.data) +
                                                    a.k.offset(slot.page, slot.token, head) +
                                                    channel));
  }
  FA_DEVICE float operator[](int i) const {
    const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
    return unpack<kType>(pairs[i / 2] >> (i % 2 * 16));
  }
};

// Likewise from any cache. Channels past the last repeat it.
struct AnyChunk {
  static constexpr bool kAligned = false;
  static constexpr int kAtOnce = 1;
  float x[kChunk] = {};

  FA_DEVICE void read(const Attention& a, Slot slot, int head, int channel) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      x[i] = load_cached(a.k, a.k_quantisation, slot, head, lesser(channel + i, a.head_size - 1));
    }
  }
  FA_DEVICE float operator[](int i) const { return x[i]; }
};

// The key blocks completed since old_k_len.
FA_DEVICE Range new_blocks(const Summarize& call, int b, const Sequence& s) {
  const int old = call.old_k_len ? call.old_k_len[b] : 0;
  if (old < 0 || old > s.k_len) {
    // A bad new length counts as 0, and has raised a fault of its own.
    if (old < 0 || !call.a.k_len || call.a.k_len[b] == s.k_len) {
      call.a.faults->raise(Fault::kOldKLen, b);
    }
    return {0, 0};
  }
  return {old / call.summaries.block_keys, s.k_len / call.summaries.block_keys};
}

// Adds up a chunk of every `stride`-th key of a block, from `first` on.
template <class Chunk, bool kWeighted>
FA_DEVICE void add_keys(const Summarize& call, int b, int block_start, int head, int channel,
                        int first, int stride, float (&sum)[kChunk]) {
  const Attention& a = call.a;
  const int keys = call.summaries.block_keys;
  const auto* weights = static_cast<const float*>(call.weights.data);
  bool good = true;
#pragma unroll 1
  for (; first < keys; first += Chunk::kAtOnce * stride) {
    Slot slots[Chunk::kAtOnce];
    Chunk chunks[Chunk::kAtOnce];
#pragma unroll
    for (int n = 0; n < Chunk::kAtOnce; ++n) {
      slots[n] = a.pages.slot(b, block_start + lesser(first + n * stride, keys - 1));
    }
#pragma unroll
    for (int n = 0; n < Chunk::kAtOnce; ++n) {
      const bool exists = !a.pages || a.pages.exists(slots[n].page);
      good &= exists;
      if (exists && first + n * stride < keys) chunks[n].read(a, slots[n], head, channel);
    }
#pragma unroll
    for (int n = 0; n < Chunk::kAtOnce; ++n) {
      if (!kWeighted) {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) sum[i] += chunks[n][i];
      } else if (first + n * stride < keys) {
        const float* row = weights + call.weights.offset(0, first + n * stride, head);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          const int64_t at = lesser(channel + i, a.head_size - 1) * call.weights.channel_stride;
          sum[i] = fmaf(chunks[n][i], row[at], sum[i]);
        }
      }
    }
  }
  if (!good) a.faults->raise(Fault::kPageTable, b);
}

template <class Chunk, bool kWeighted>
__global__ void __launch_bounds__(kThreads, resident_blocks(Chunk::kAligned, kWeighted))
    summarize_kernel(const __grid_constant__ Summarize call) {
  __shared__ __align__(16) float partial[kThreads * kChunk];
  const Attention& a = call.a;
  const int thread = static_cast<int>(threadIdx.x);
  const int across = ceil_div(a.head_size, kChunk);
  const int down = kThreads / across;
  const int keys = call.summaries.block_keys;
  await_predecessor();
  const auto count = [&](int b) {
    return int64_t{new_blocks(call, b, read_sequence(a, b)).size()} * a.k_heads;
  };
  for_each_item(a.batch, count, [&](int b, int64_t item) {
    const Sequence s = read_sequence(a, b);
    const int block = s.k_len / keys - 1 - static_cast<int>(item / a.k_heads);
    const int head = static_cast<int>(item % a.k_heads);
    float sum[kChunk] = {};
    if (thread < across * down) {
      add_keys<Chunk, kWeighted>(call, b, s.k_start + block * keys, head, thread % across * kChunk,
                                 thread / across, down, sum);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kChunk; ++i) partial[thread * kChunk + i] = sum[i];
    __syncthreads();
    float* summary = call.summaries.of(a, b, s, block, head);
    for (int channel = thread; channel < a.head_size && summary != nullptr; channel += kThreads) {
      float total = 0;
      for (int row = 0; row < down; ++row) total += partial[row * across * kChunk + channel];
      summary[channel * call.summaries.rows.channel_stride] =
          kWeighted ? total : total / static_cast<float>(keys);
    }
  });
}

template <class Chunk>
void launch_summarize(const Queue& queue, const Summarize& call) {
  const bool weighted = call.weights.data != nullptr;
  const Grid grid{resident_blocks(Chunk::kAligned, weighted) * queue.multiprocessors, kThreads};
  if (weighted) return launch<summarize_kernel<Chunk, true>>(queue, grid, call);
  launch<summarize_kernel<Chunk, false>>(queue, grid, call);
}

}  // namespace

void summarize(const Queue& queue, const Summarize& call) {
  const OnDevice device(queue);
  const Rows& k = call.a.k;
  if (alignment_obstacle(k) == nullptr && call.a.head_size % kChunk == 0) {
    if (k.type == Type::kBf16) return launch_summarize<AlignedChunk<Type::kBf16>>(queue, call);
    if (k.type == Type::kFp16) return launch_summarize<AlignedChunk<Type::kFp16>>(queue, call);
  }
  launch_summarize<AnyChunk>(queue, call);
}

}  // namespace flashattn::gpu
