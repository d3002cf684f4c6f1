// Writes the probabilities of any call, from its lse. A warp takes 16 queries of one head through a
// part of the keys, one key for each lane at a step.
#include "cuda/general.h"
#include "cuda/general/scoring.cuh"
#include "cuda/launch.cuh"
#include "cuda/mma.cuh"
#include "cuda/obstacle.h"

namespace flashattn::cuda {
namespace general {
namespace {

constexpr int kWarps = 4;
constexpr int kBlocksPerMultiprocessor = 6;
constexpr int kMostParts = 64;  // of the keys: each checks all pages of its sequence

// How probs is cut into jobs.
struct Cut {
  int64_t jobs;
  int tiles;  // of one head's queries
  int parts;
  int part_keys;
  bool tensor_cores;
};

// q * k^T for a step. The padding spreads a fragment's rows over the banks.
using Products = float[kWarpRows][kLanes + 8];

// What a step multiplies. Rows that are not wanted are not read.
struct Operands {
  int batch;
  int first_token;
  int head;
  int queries;
  int key_head;
  Slot slot;    // of this lane's key
  bool wanted;  // likewise
};

FA_DEVICE void multiply_scalars(const Attention& a, const Operands& at, Products& products) {
  if (!at.wanted) return;
  float sums[kWarpRows] = {};
#pragma unroll 1
  for (int channel = 0; channel < a.head_size; ++channel) {
    const QueryPart part(a, channel);
    const Rows& t = part.tensor;
    const float k = load_cached(a.k, a.k_quantisation, at.slot, at.key_head, channel);
    const int64_t first = t.offset(at.batch, at.first_token, at.head) +
                          (channel - part.channels.begin) * t.channel_stride;
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      if (row >= at.queries) break;
      const int64_t index = first + row * t.token_stride;
      const float q = is_quantised(t.type)
                          ? from_code(t.type, static_cast<const uint8_t*>(t.data)[index])
                          : load_float(t.data, t.type, index);
      sums[row] = fmaf(q, k, sums[row]);
    }
  }
#pragma unroll
  for (int row = 0; row < kWarpRows; ++row) products[row][lane_index()] = sums[row];
}

constexpr int kGroups = kLanes / 8;  // of a step's keys
constexpr int64_t kAbsent = -1;      // in place of a row's offset

// A dot product may take its channels in any order, so each lane reads 8 neighbouring ones.
template <Type kType>
FA_DEVICE void add_part(const QueryPart& part, const Rows& k, const Operands& at,
                        const int64_t (&keys)[kGroups], Fragment<kLanes>& sums) {
  int64_t queries[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = fragment_row(r);
    queries[r] =
        row < at.queries ? part.tensor.offset(at.batch, at.first_token + row, at.head) : kAbsent;
  }
#pragma unroll 1
  for (int first = 0; first < part.channels.size(); first += 32) {
    const auto read = [&, channel = first + lane_index() % 4 * 8](const Rows& t, int64_t row,
                                                                  int skipped) {
      if (row == kAbsent || channel >= part.channels.size()) return uint4{};
      return *reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(t.data) + row +
                                             (skipped + channel));
    };
    const uint4 x = read(part.tensor, queries[0], 0);
    const uint4 y = read(part.tensor, queries[1], 0);
    const PackedFragment<32> q{{x.x, y.x, x.y, y.y, x.z, y.z, x.w, y.w}};
    uint4 pieces[kGroups];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) pieces[g] = read(k, keys[g], part.channels.begin);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      mma<kType>(sums, g, q, 0, pieces[g].x, pieces[g].y);
      mma<kType>(sums, g, q, 1, pieces[g].z, pieces[g].w);
    }
  }
}

template <Type kType>
FA_DEVICE void multiply_fragments(const Attention& a, const Operands& at, Products& products) {
  const int lane = lane_index();
  const int64_t own = at.wanted ? a.k.offset(at.slot.page, at.slot.token, at.key_head) : kAbsent;
  int64_t keys[kGroups];
#pragma unroll
  for (int g = 0; g < kGroups; ++g) keys[g] = __shfl_sync(kAllLanes, own, 8 * g + lane / 4);
  Fragment<kLanes> sums{};
#pragma unroll 1
  for (int channel = 0; channel < a.head_size; channel = QueryPart(a, channel).channels.end) {
    add_part<kType>(QueryPart(a, channel), a.k, at, keys, sums);
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
#pragma unroll
    for (int i = 0; i < sums.kPerRow; ++i) {
      products[fragment_row(r)][i / 2 * 8 + lane % 4 * 2 + i % 2] = sums.at(r, i);
    }
  }
}

FA_DEVICE void multiply(const Attention& a, bool tensor_cores, const Operands& at,
                        Products& products) {
  __syncwarp();
  if (!tensor_cores) {
    multiply_scalars(a, at, products);
  } else if (a.q.type == Type::kBf16) {
    multiply_fragments<Type::kBf16>(a, at, products);
  } else {
    multiply_fragments<Type::kFp16>(a, at, products);
  }
  __syncwarp();
}

// `rows` and `columns` are those of probs, and may reach past the sequence's ends.
FA_DEVICE void write_part(const Attention& a, bool tensor_cores, int b, int head, Range rows,
                          Range columns, Products& products) {
  const int lane = lane_index();
  Sequence sequence = read_sequence(a, b);
  if (!__all_sync(kAllLanes, check_pages(a, b, sequence, lane, kLanes))) {
    sequence = without_keys(sequence);
  }
  const Range queries{rows.begin, lesser(rows.end, sequence.q_len)};
  const Range keys = queries.size() > 0 ? sequence.keys_of_any(queries) : Range{0, 0};
  const int first_token = sequence.q_start + queries.begin;
  const Scoring scoring(a, sequence, b, head);
  // Lane i keeps what belongs to row i.
  const bool has_row = lane < queries.size();
  const Range own_keys = has_row ? sequence.keys_of(queries.begin + lane) : Range{0, 0};
  const float own_lse = has_row ? *a.lse.row<float>(b, first_token + lane, head) : 0.0F;
  const float own_scale = has_row ? a.q_scales.at(b, queries.begin + lane, head) : 0.0F;

  for (int first_key = columns.begin; first_key < columns.end; first_key += kLanes) {
    const int key = first_key + lane;
    const bool wanted = keys.contains(key);
    const float key_scale = wanted ? a.k_scales.at(b, key, head / a.group()) : 0.0F;
    if (__any_sync(kAllLanes, wanted)) {
      const Slot slot = wanted ? a.pages.slot(b, sequence.k_start + key) : Slot{};
      multiply(a, tensor_cores,
               {b, first_token, head, queries.size(), head / a.group(), slot, wanted}, products);
    }
#pragma unroll 1
    for (int row = 0; row < rows.size(); ++row) {
      const int query = rows.begin + row;
      const Range visible{__shfl_sync(kAllLanes, own_keys.begin, row),
                          __shfl_sync(kAllLanes, own_keys.end, row)};
      const float lse = __shfl_sync(kAllLanes, own_lse, row);
      const float scale = __shfl_sync(kAllLanes, own_scale, row) * key_scale;
      const Score x =
          visible.contains(key) ? scoring.score(query, key, products[row][lane] * scale) : Score{};
      float p = 0;
      if (!x.hidden()) p = copysignf(x.probability(lse), scoring.drops(query, key) ? -1.0F : 1.0F);
      if (key < columns.end) {
        store_float(a.probs.data, a.probs.type, scoring.index(a.probs, query, key), p);
      }
    }
  }
}

// Neighbouring warps take the next queries through the same keys, and find them in the L1 cache.
__global__ void __launch_bounds__(kWarps* kLanes, kBlocksPerMultiprocessor)
    probs_kernel(const __grid_constant__ Attention a, const Cut cut) {
  __shared__ Products products[kWarps];
  await_predecessor();
  const int warp = warp_index();
  for (int64_t job = int64_t{blockIdx.x} * kWarps + warp; job < cut.jobs;
       job += int64_t{gridDim.x} * kWarps) {
    const int query = static_cast<int>(job % cut.tiles) * kWarpRows;
    const int key = static_cast<int>(job / cut.tiles % cut.parts) * cut.part_keys;
    const int64_t head = job / cut.tiles / cut.parts;
    write_part(a, cut.tensor_cores, static_cast<int>(head / a.q_heads),
               static_cast<int>(head % a.q_heads),
               {query, lesser(query + kWarpRows, a.probs_queries)},
               {key, lesser(key + cut.part_keys, a.probs_keys)}, products[warp]);
  }
}

bool suits_tensor_cores(const Attention& a) {
  if (a.q_rotary.data != nullptr &&
      (a.value_size % 8 != 0 || alignment_obstacle(a.q_rotary) != nullptr)) {
    return false;
  }
  return bytes_of(a.q.type) == 2 && a.k.type == a.q.type && a.head_size % 8 == 0 &&
         alignment_obstacle(a.q) == nullptr && alignment_obstacle(a.k) == nullptr;
}

}  // namespace
}  // namespace general

void write_probs(const Queue& queue, const Attention& a) {
  using namespace general;
  constexpr int kWaves = 4;  // of blocks, so that the grid ends evenly
  const int blocks = kWaves * kBlocksPerMultiprocessor * queue.multiprocessors;
  const int tiles = ceil_div(a.probs_queries, kWarpRows);
  const int64_t all_tiles = int64_t{a.batch} * a.q_heads * tiles;
  const auto most_parts =
      static_cast<int>(lesser<int64_t>(ceil_div<int64_t>(blocks * kWarps, all_tiles), kMostParts));
  const int part_keys = round_up(ceil_div(a.probs_keys, most_parts), kLanes);
  const int parts = ceil_div(a.probs_keys, part_keys);
  const Cut cut{all_tiles * parts, tiles, parts, part_keys, suits_tensor_cores(a)};
  const int64_t needed = ceil_div<int64_t>(cut.jobs, kWarps);
  launch<probs_kernel>(queue, {static_cast<int>(lesser<int64_t>(needed, blocks)), kWarps * kLanes},
                       a, cut);
}

}  // namespace flashattn::cuda
