// Finds what bounds dS in each key head of each sequence, for backward in fp16.
#include "gpu/nvidia/backward/row_terms.h"
#include "gpu/nvidia/tile.cuh"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 8;  // per row of v

// Skips NaN and infinity: they spoil their own rows, but must not set the others' scale.
FA_DEVICE float larger_finite(float largest, float x) {
  return fabsf(x) < kInfinity ? fmaxf(largest, fabsf(x)) : largest;
}

// Atomic maximum of the lanes' values. Non-negative floats order like their bits.
FA_DEVICE void raise(float& magnitude, float own) {
  const float largest = largest_magnitude(own);
  if (lane_index() == 0) atomicMax(reinterpret_cast<int*>(&magnitude), bit_cast<int>(largest));
}

// A block takes a tile of keys in one head.
FA_DEVICE void measure_values(const BackwardWork& work, int tile, int key_head) {
  const Attention& a = work.call.a;
  const Pieces& tiles = work.tiling.tiles;
  const int b = tiles.sequence_of(tile, a.batch);
  const Sequence sequence = work.tiling.sequence(a, b);
  const Range keys = tiles.tokens(tile - tiles.first(b), sequence.k_len);
  const int thread = static_cast<int>(threadIdx.x);
  float largest = 0;
  for (int i = thread % kRowLanes; i < a.value_size / 8; i += kRowLanes) {
#pragma unroll 4
    for (int key = keys.begin + thread / kRowLanes; key < keys.end; key += kThreads / kRowLanes) {
      if (a.survey && !a.survey.is_seen(b, key_head, key)) continue;
      const uint4 x =
          reinterpret_cast<const uint4*>(row_of(a.v, b, sequence.k_start + key, key_head))[i];
      const uint32_t pairs[] = {x.x, x.y, x.z, x.w};
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        largest = larger_finite(largest, unpack_fp16(pairs[n / 2] >> (n % 2 * 16)));
      }
    }
  }
  raise(work.magnitudes_of(b, key_head).value, largest);
}

// A warp takes a unit.
FA_DEVICE void measure_rows(const BackwardWork& work, int index) {
  const Unit unit = work.unit_at(index);
  const int size = work.tiling.blocks.size;
  float d_out = 0;
  float delta = 0;
  for (int row = lane_index(); row < size; row += kLanes) {
    d_out = larger_finite(d_out, work.d_out_norms[int64_t{index} * size + row]);
    delta = larger_finite(delta, work.terms_of(index)[size + row]);
  }
  Magnitudes& magnitudes = work.magnitudes_of(unit.batch, unit.head / work.call.a.group());
  raise(magnitudes.d_out, d_out);
  raise(magnitudes.delta, delta);
}

__global__ void __launch_bounds__(kThreads)
    magnitudes_kernel(const __grid_constant__ BackwardWork work) {
  constexpr int kWarps = kThreads / kLanes;
  const Attention& a = work.call.a;
  const auto block = static_cast<int>(blockIdx.x);
  const auto blocks = static_cast<int>(gridDim.x);
  prefetch_parameters(work);
  await_predecessor();
  for (int i = block; i < work.tiling.tiles.first(a.batch) * a.k_heads; i += blocks) {
    measure_values(work, i / a.k_heads, i % a.k_heads);
  }
  // From the last block on, which is the least likely to have had values.
  for (int i = (blocks - 1 - block) * kWarps + warp_index(); i < work.units();
       i += blocks * kWarps) {
    measure_rows(work, i);
  }
}

}  // namespace

void measure_magnitudes(const Queue& queue, const BackwardWork& work) {
  const int64_t items = int64_t{work.tiling.tiles.most} * work.call.a.k_heads +
                        ceil_div(work.most_units(), kThreads / kLanes);
  launch<magnitudes_kernel>(
      queue, {static_cast<int>(lesser<int64_t>(items, 8 * queue.multiprocessors)), kThreads}, work);
}

}  // namespace flashattn::gpu::nvidia
