// Selection for prompts. A warp scores 32 queries against 32 blocks at a time on tensor cores. The
// scores pass through shared memory, so that each lane then keeps the top k of one query.
#include "gpu/device/items.cuh"
#include "gpu/kernels/selection/rank.cuh"
#include "gpu/nvidia/kernels.h"
#include "gpu/nvidia/mma.cuh"
#include "gpu/nvidia/selection/packed.cuh"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kMostWarps = 8;
constexpr int kSlabs = kLanes / kWarpRows;
constexpr int kStages = 2;

// A warp's scores of one step, swizzled so that neither side meets a bank conflict.
struct ScoreTile {
  float4 quads[kLanes][kStepBlocks / 4];

  FA_DEVICE float4& quad(int row, int i) { return quads[row][i ^ row % 8]; }
  FA_DEVICE float at(int row, int block) { return (&quad(row, block / 4).x)[block % 4]; }

  FA_DEVICE void write(int lane, Fragment<kStepBlocks> (&scores)[kSlabs]) {
#pragma unroll
    for (int r = 0; r < 2 * kSlabs; ++r) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto x = [&](int n) { return scores[r / 2].at(r % 2, 4 * i + n); };
        quad(8 * r + lane / 4, lane % 4 * 2 + i) = {x(0), x(1), x(2), x(3)};
      }
    }
  }

  // A bit for each of a row's scores that is not known to be at most the threshold.
  FA_DEVICE uint32_t above(int row, float threshold) {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kStepBlocks / 4; ++i) {
      const float4 four = quad(row, i);
      const float x[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        if (!(x[n] <= threshold)) bits |= 1U << (4 * i + n);
      }
    }
    return bits;
  }
};

// A lane's best ranks so far, as a heap with the worst at its root. A warp's heaps are interleaved.
class Heap {
 public:
  FA_DEVICE Heap(Rank* first, int size) : first_(first), size_(size) {
    for (int i = 0; i < size; ++i) at(i) = kNoRank;
  }

  FA_DEVICE float threshold() const { return score_of(worst_); }
  FA_DEVICE int block(int i) const { return block_of(at(i)); }

  // Offers rank(i) for each bit i, lowest first. Their blocks ascend from above all offered before.
  template <class RankOf>
  FA_DEVICE void offer_each(uint32_t bits, const RankOf& rank) {
    if (size_ <= kMostSorted) return sort_in(bits, rank);
    for (; bits != 0; bits &= bits - 1) offer(rank(lowest_one(bits)));
  }

  // The lowest of its blocks from `first` on, or INT32_MAX.
  FA_DEVICE int lowest_from(int first) const {
    int lowest = INT32_MAX;
    for (int i = 0; i < size_; ++i) {
      if (block(i) >= first) lowest = lesser(lowest, block(i));
    }
    return lowest;
  }

 private:
  static constexpr int kMostSorted = 8;

  FA_DEVICE void offer(Rank rank) {
    if (rank <= worst_) return;
    worst_ = rank;
    int hole = 0;
    for (int left = 1; left < size_; left = 2 * hole + 1) {
      const Rank first = at(left);
      const Rank second = at(lesser(left + 1, size_ - 1));
      const Rank child = lesser(first, second);
      if (rank < child) break;
      if (hole == 0) worst_ = child;
      at(hole) = child;
      hole = second < first ? left + 1 : left;
    }
    at(hole) = rank;
  }

  // A small heap is sorted in registers instead, without branches. A new rank loses any tie, so
  // only the score half of each rank is compared.
  template <class RankOf>
  FA_DEVICE void sort_in(uint32_t bits, const RankOf& rank) {
    uint2 sorted[kMostSorted];
#pragma unroll
    for (int i = 0; i < kMostSorted; ++i) sorted[i] = bit_cast<uint2>(i < size_ ? at(i) : ~kNoRank);
    for (; bits != 0; bits &= bits - 1) {
      const auto offered = bit_cast<uint2>(rank(lowest_one(bits)));
#pragma unroll
      for (int i = 0; i < kMostSorted; ++i) {
        if (offered.y > sorted[i].y) sorted[i] = offered;
        if (i + 1 < kMostSorted && offered.y > sorted[i + 1].y) sorted[i] = sorted[i + 1];
      }
    }
#pragma unroll
    for (int i = 0; i < kMostSorted; ++i) {
      if (i < size_) at(i) = bit_cast<Rank>(sorted[i]);
    }
    worst_ = bit_cast<Rank>(sorted[0]);
  }

  FA_DEVICE Rank& at(int i) const { return first_[i * kLanes]; }

  Rank* const first_;
  const int size_;
  Rank worst_ = kNoRank;
};

// A warp's 32 queries, in the order of channels of packed summaries.
template <Type kType, int kSize>
class QueryOperand {
 public:
  FA_DEVICE QueryOperand(const Attention& a, int b, const Sequence& s, int head, int first_query) {
    const int lane = lane_index();
#pragma unroll
    for (int r = 0; r < 2 * kSlabs; ++r) {
      const int query = first_query + 8 * r + lane / 4;
      const auto* row =
          static_cast<const uint16_t*>(a.q.data) + a.q.offset(b, s.q_start + query, head);
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        const int channel = span * kSpanChannels + lane % 4 * 8;
        uint4 x{};
        if (query < s.q_len && channel < a.head_size) {
          x = __ldcs(reinterpret_cast<const uint4*>(row + channel));
        }
        const uint32_t pairs[] = {x.x, x.y, x.z, x.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) slabs_[r / 2].at(r % 2, 4 * span + i) = pairs[i];
      }
    }
  }

  FA_DEVICE void score(const uint4* step, int lane, ScoreTile& tile) const {
    Fragment<kStepBlocks> scores[kSlabs] = {};
#pragma unroll
    for (int i = 0; i < kSpans * kTerms * kGroups; ++i) {
      const int span = i / (kTerms * kGroups);
      const int group = i % kGroups;
      const uint4 x = step[chunk_index(span, i / kGroups % kTerms, group, lane)];
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        mma<kType>(scores[slab], group, slabs_[slab], 2 * span, x.x, x.y);
        mma<kType>(scores[slab], group, slabs_[slab], 2 * span + 1, x.z, x.w);
      }
    }
    tile.write(lane, scores);
  }

 private:
  static constexpr int kSpans = kSize / kSpanChannels;

  PackedFragment<kSize> slabs_[kSlabs];
};

template <Type kType>
__global__ void __launch_bounds__(kGroups* kLanes)
    pack_kernel(const __grid_constant__ SelectWork work) {
  const Attention& a = work.a;
  await_predecessor();
  const auto count = [&](int b) -> int64_t {
    const Sequence s = read_sequence(a, b);
    if (s.q_len <= work.few_queries) return 0;
    return int64_t{ceil_div(work.candidates(s, s.q_len - 1), kStepBlocks)} * a.k_heads;
  };
  for_each_item(a.batch, count, [&](int b, int64_t item) {
    pack_step<kType>(work, b, read_sequence(a, b), static_cast<int>(item % a.k_heads),
                     static_cast<int>(item / a.k_heads));
  });
}

// Writes a query's list or its picks.
FA_DEVICE void write_row(const SelectWork& work, int b, int query, int head, const Heap& heap) {
  const Sequence s = read_sequence(work.a, b);
  const bool is_ours = s.q_len > work.few_queries;
  if (!work.tiles_write_lists) {
    if (!is_ours || query >= lesser(s.q_len, work.a.most_queries)) return;
    int* picks = work.picks_of(b, s, query, head);
    for (int i = 0; i < work.best_blocks; ++i) picks[i] = heap.block(i);
  } else if (work.a.kept.starts
                 ? is_ours && query < s.q_len
                 : query < work.a.kept.row_count && (is_ours || query >= work.few_queries)) {
    const FixedBlocks fixed(work, s, work.own_block(s, query), work.own_block(s, query));
    const ListWriter list(work.a.kept, b, query, head);
    int count = fixed.first_end;
    for (int block = heap.lowest_from(fixed.first_end); block < fixed.newest.begin;
         block = heap.lowest_from(block + 1)) {
      list.put(count++, block);
    }
    list.finish(count, fixed);
  }
}

// Shared memory holds the stages, each warp's scores, and then each warp's heaps.
template <Type kType, int kSize>
__global__ void __launch_bounds__(kMostWarps* kLanes, kSize <= 128 ? 2 : 1)
    tile_kernel(const __grid_constant__ SelectWork work, int tiles) {
  constexpr int kChunks = step_chunks(kSize);
  extern __shared__ __align__(128) uint4 stages[];
  const Attention& a = work.a;
  const int threads = static_cast<int>(blockDim.x);
  const int warp = warp_index();
  const int lane = lane_index();
  auto* score_tiles = reinterpret_cast<ScoreTile*>(stages + kStages * kChunks);
  ScoreTile& scores = score_tiles[warp];
  Heap heap(reinterpret_cast<Rank*>(score_tiles + threads / kLanes) +
                warp * kLanes * work.best_blocks + lane,
            work.best_blocks);
  // The last queries have the most blocks, and so go first.
  const int index = static_cast<int>(blockIdx.x);
  const int head = index / tiles % a.q_heads;
  await_predecessor();
  const QueryRun run = work.locate(index / tiles / a.q_heads, tiles - 1 - index % tiles, threads);
  if (run.index < 0) return;
  const int b = run.b;
  const int first_query = run.index * threads;
  const int query = first_query + warp * kLanes + lane;

  const Sequence s = read_sequence(a, b);
  const int blocks = s.q_len > work.few_queries && first_query < s.q_len
                         ? work.candidates(s, lesser(first_query + threads, s.q_len) - 1)
                         : 0;
  if (blocks > 0) {
    const uint4* source = packed_step(work, b, s, head / a.group(), 0);
    const auto load = [&](int stage) {
      for (int i = static_cast<int>(threadIdx.x); i < kChunks; i += threads) {
        copy_async<16>(stages + stage * kChunks + i, source + i, true);
      }
      commit_copies();
      source += a.k_heads * kChunks;
    };
    load(0);
    const QueryOperand<kType, kSize> queries(a, b, s, head, query - lane);
    const int own_blocks = work.candidates(s, query);
#pragma unroll 1
    for (int first = 0, stage = 0; first < blocks; first += kStepBlocks, stage ^= 1) {
      await_copies<0>();
      __syncthreads();
      if (first + kStepBlocks < blocks) load(stage ^ 1);
      if (!__any_sync(kAllLanes, first < own_blocks)) continue;
      queries.score(stages + stage * kChunks, lane, scores);
      __syncwarp();
      const int earlier = clamped(own_blocks - first, 0, kStepBlocks);
      uint32_t hopeful = scores.above(lane, heap.threshold()) &
                         static_cast<uint32_t>((uint64_t{1} << earlier) - 1);
      heap.offer_each(hopeful, [&](int i) { return rank_of(scores.at(lane, i), first + i); });
    }
  }
  write_row(work, b, query, head, heap);
}

template <Type kType, int kSize>
void launch_tiles(const Queue& queue, const SelectWork& work) {
  const Attention& a = work.a;
  const auto shared_bytes = [&](int warps) {
    return static_cast<int>(kStages * step_chunks(kSize) * sizeof(uint4) +
                            warps * (sizeof(ScoreTile) + kLanes * work.best_blocks * sizeof(Rank)));
  };
  static_assert(kStages * step_chunks(kSize) * sizeof(uint4) + sizeof(ScoreTile) +
                    kLanes * kMostBestBlocks * sizeof(Rank) <=
                kLeastSharedKib * 1024);
  int warps = kMostWarps;
  while (shared_bytes(warps) > queue.block_shared_bytes) warps /= 2;
  const int queries =
      work.tiles_write_lists ? a.kept.row_count : lesser(a.q_tokens, a.most_queries);
  const int tiles = work.runs(queries, warps * kLanes);
  const Grid grid{blocks_for(int64_t{work.lines()} * a.q_heads * tiles, 1), warps * kLanes,
                  shared_bytes(warps), queue.block_shared_bytes};
  launch<tile_kernel<kType, kSize>>(queue, grid, work, tiles);
}

template <Type kType>
void pack_and_pick(const Queue& queue, const SelectWork& work) {
  launch<pack_kernel<kType>>(queue, {8 * queue.multiprocessors, kGroups * kLanes}, work);
  if (work.packed_size == 64) return launch_tiles<kType, 64>(queue, work);
  if (work.packed_size == 128) return launch_tiles<kType, 128>(queue, work);
  launch_tiles<kType, 256>(queue, work);
}

uint64_t packed_bytes(const SelectWork& work) {
  Sequence end{};
  end.k_start = work.a.k_tokens;
  return sizeof(uint4) * step_chunks(work.packed_size) * work.a.k_heads *
         work.first_step(work.a.batch, end);
}

void pick_tiles(const Queue& queue, const SelectWork& work) {
  if (work.a.q.type == Type::kBf16) return pack_and_pick<Type::kBf16>(queue, work);
  pack_and_pick<Type::kFp16>(queue, work);
}

}  // namespace

TileSelector tile_selector() { return {FLASHATTN_INSTRUCTIONS_MMA_SYNC, packed_bytes, pick_tiles}; }

}  // namespace flashattn::gpu::nvidia
