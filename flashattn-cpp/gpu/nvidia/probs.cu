// Returned probabilities, with their products on tensor cores where the tensors allow.
#include "gpu/kernels/general/probs.cuh"
#include "gpu/nvidia/kernels.h"
#include "gpu/nvidia/mma.cuh"

namespace flashattn::gpu::nvidia {
namespace {

using probs::Operands;
using probs::Products;
using probs::QueryPart;

static_assert(probs::kQueries == kWarpRows);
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

struct Multiply {
  bool tensor_cores;

  FA_DEVICE void operator()(const Attention& a, const Operands& at, Products& products) const {
    if (!tensor_cores) {
      probs::Scalars{}(a, at, products);
    } else if (a.q.type == Type::kBf16) {
      multiply_fragments<Type::kBf16>(a, at, products);
    } else {
      multiply_fragments<Type::kFp16>(a, at, products);
    }
  }
};

bool suits_tensor_cores(const Attention& a) {
  if (a.q_rotary.data != nullptr &&
      (a.value_size % 8 != 0 || alignment_obstacle(a.q_rotary) != nullptr)) {
    return false;
  }
  return bytes_of(a.q.type) == 2 && a.k.type == a.q.type && a.head_size % 8 == 0 &&
         alignment_obstacle(a.q) == nullptr && alignment_obstacle(a.k) == nullptr;
}

void run(const AttentionTask& task, void* /*workspace*/) {
  probs::write(task.queue, task.call, Multiply{suits_tensor_cores(task.call)});
}

}  // namespace

AttentionKernel probabilities() { return probs::kernel(FLASHATTN_INSTRUCTIONS_MMA_SYNC, run); }

}  // namespace flashattn::gpu::nvidia
