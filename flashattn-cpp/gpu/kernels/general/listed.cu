// The general kernel for `indices`. A block takes one query, in some heads of one GQA group,
// through its list of keys.
#include "common/indices.h"
#include "gpu/device/items.cuh"
#include "gpu/device/launch.cuh"
#include "gpu/kernels/general/attending.cuh"
#include "gpu/kernels/general/general.h"

namespace flashattn::gpu::general {
namespace {

constexpr int kNoPage = -1;  // of an entry that is skipped

// Like Tokens, for some heads of one query.
struct QueryHeads {
  const Attention& a;
  int batch;
  int token;
  int first;
  int count;
  int channels;

  FA_DEVICE float read(int row, int channel) const {
    return load_query(a, batch, token, first + row, channel);
  }
};

// Some entries of a list. Those that are skipped count as 0.
struct ListedTokens : CachedTokens {
  FA_DEVICE float read(int entry, int channel) const {
    return slots[entry].page == kNoPage ? 0.0F : CachedTokens::read(entry, channel);
  }
};

template <int kSpans>
FA_DEVICE void attend_list(const Attention& a, const Sequence& sequence, const QueryHeads& q) {
  __shared__ Panels panels;
  __shared__ Slot slots[kSpan];
  const int thread = static_cast<int>(threadIdx.x);
  const auto find = [&](int i) {
    return find_listed(a, q.batch, sequence.k_start, sequence.k_len,
                       a.indices.at(q.batch, q.token, i));
  };
  int entries = listed_count(a, sequence);
  bool bad = false;
  for (int i = thread; i < entries; i += kThreads) bad |= find(i).state == ListedKey::kBad;
  if (any_thread(bad)) entries = 0;

  const int k_head = q.first / a.group();
  RunningRows<kSpans> rows;
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) rows.start(r, a, q.first + lesser(own_row(r), q.count - 1));

  for (int first = 0; first < entries; first += kSpan) {
    const int count = lesser(kSpan, entries - first);
    if (thread < kSpan) {
      const ListedKey key =
          thread < count ? find(first + thread) : ListedKey{ListedKey::kSkipped, {}};
      slots[thread] = key.state == ListedKey::kFound ? key.slot : Slot{kNoPage, 0};
    }
    __syncthreads();
    ThreadTile x = {};
    panels.add_products(x, q,
                        ListedTokens{{a.k, a.k_quantisation, slots, count, k_head, a.head_size}});
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
#pragma unroll
      for (int c = 0; c < kLaneSpan; ++c) {
        const bool listed = slots[own_column(c)].page != kNoPage;
        x[r][c] = listed ? Score::of(a, x[r][c]).value : -kInfinity;
      }
      rows.weigh(r, x[r]);
    }
    rows.add(panels, x, ListedTokens{{a.v, a.v_quantisation, slots, count, k_head, a.value_size}});
  }

  // With these two axes exchanged, heads count as tokens.
  Rows by_head = a.out;
  by_head.token_stride = a.out.head_stride;
  by_head.head_stride = a.out.token_stride;
  const Tokens out(by_head, q.batch, q.first, q.count, q.token, a.value_size);
#pragma unroll
  for (int r = 0; r < kOwnRows; ++r) {
    rows.store(r, out, a, q.batch, q.token, q.first + own_row(r));
  }
}

FA_INLINE int tiles_per_query(const Attention& a) { return a.k_heads * ceil_div(a.group(), kRows); }

template <int kSpans>
__global__ void __launch_bounds__(kThreads, kSpans == kFewSpans ? kBlocksPerMultiprocessor : 1)
    listed_kernel(const __grid_constant__ Attention a) {
  await_predecessor();
  const int tiles = tiles_per_query(a);
  const auto count = [&](int b) { return int64_t{read_sequence(a, b).q_len} * tiles; };
  for_each_item(a.batch, count, [&](int b, int64_t item) {
    const Sequence sequence = read_sequence(a, b);
    const int token = sequence.q_start + static_cast<int>(item / tiles);
    const int tile = static_cast<int>(item % tiles);
    const int in_group = tile / a.k_heads * kRows;
    attend_list<kSpans>(a, sequence,
                        {a, b, token, tile % a.k_heads * a.group() + in_group,
                         lesser(kRows, a.group() - in_group), a.head_size});
  });
}

void run(const AttentionTask& task, void* /*workspace*/) {
  const auto& [queue, a, features, counts] = task;
  const int most_blocks = kBlocksPerMultiprocessor * queue.multiprocessors;
  const int64_t queries = int64_t{a.cu_q ? 1 : a.batch} * a.q_tokens;
  const int64_t tiles = lesser<int64_t>(queries, most_blocks) * tiles_per_query(a);
  const Grid grid{static_cast<int>(lesser<int64_t>(tiles, most_blocks)), kThreads};
  if (a.value_size <= kFewSpans * kSpan) return launch<listed_kernel<kFewSpans>>(queue, grid, a);
  launch<listed_kernel<kMostSpans>>(queue, grid, a);
}

}  // namespace

AttentionKernel listed() {
  return {.name = "general GPU forward over indices",
          .id = {FLASHATTN_KERNEL_FORWARD},
          .accepts = kBasicFeatures - Feature::kBand + kCacheFeatures + kLatentFeatures +
                     Features{Feature::kFp32, Feature::kSoftcap},
          .is_general = true,
          .wants = [](const Attention& a) { return static_cast<bool>(a.indices); },
          .run = run};
}

}  // namespace flashattn::gpu::general
