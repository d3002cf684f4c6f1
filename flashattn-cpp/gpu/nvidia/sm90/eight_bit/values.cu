#include <cute/swizzle.hpp>

#include "gpu/nvidia/sm90/eight_bit/values.h"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia::sm90 {
namespace {

constexpr int kWarpChannels = 32;  // a lane has 4 of them, of 16 keys
constexpr int kTileKeys = TransposedValues::kTileKeys;

FA_DEVICE uint32_t int8_to_e4m3(uint32_t codes) {
  const auto number = [codes](int i) {
    return static_cast<float>(static_cast<int8_t>(codes >> 8 * i));
  };
  return pack_codes<Type::kE4m3>(number(0), number(1), number(2), number(3));
}

// Byte n of each word.
FA_DEVICE uint32_t column_of(uint32_t a, uint32_t b, uint32_t c, uint32_t d, int n) {
  const uint32_t halves = n < 2 ? 0x5140 : 0x7362;
  return __byte_perm(__byte_perm(a, b, halves), __byte_perm(c, d, halves),
                     n % 2 == 0 ? 0x5410 : 0x7632);
}

// `slices` thread blocks divide the tiles of one head of a sequence.
__global__ void transpose_kernel(const __grid_constant__ Attention a, const Tiling tiling,
                                 const TransposedValues values, int slices) {
  const int quarter = static_cast<int>(threadIdx.x) % 4;
  const int channel = static_cast<int>(threadIdx.x) / 4 * 4;
  await_predecessor();
  for (int64_t n = blockIdx.x; n < int64_t{a.batch} * slices * a.k_heads; n += gridDim.x) {
    const int head = static_cast<int>(n % a.k_heads);
    const int slice = static_cast<int>(n / a.k_heads % slices);
    const int b = static_cast<int>(n / a.k_heads / slices);
    const Sequence s = tiling.sequence(a, b);
    const int end = round_up(s.k_len, TransposedValues::kPairKeys);
    for (int tile = slice * kTileKeys; tile < end; tile += slices * kTileKeys) {
      const int first = tile + 16 * quarter;
      const uint8_t* source =
          static_cast<const uint8_t*>(a.v.data) + a.v.offset(b, s.k_start + first, head) + channel;
      uint32_t x[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        x[i] = load_if(first + i < s.k_len && channel < a.value_size,
                       reinterpret_cast<const uint32_t*>(source + i * a.v.token_stride));
      }
      if (a.v.type == Type::kInt8) {
#pragma unroll
        for (int i = 0; i < 16; ++i) x[i] = int8_to_e4m3(x[i]);
      }
      uint8_t* target = values.tile(a, b, s, head, tile);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const auto word = [&](int i) { return column_of(x[i], x[i + 1], x[i + 8], x[i + 9], c); };
        const int offset = cute::Swizzle<2, 4, 3>::apply((channel + c) * kTileKeys + 16 * quarter);
        *reinterpret_cast<uint4*>(target + offset) = {word(0), word(2), word(4), word(6)};
      }
    }
  }
}

}  // namespace

void transpose_values(const Queue& queue, const Attention& a, const Tiling& tiling,
                      const TransposedValues& values) {
  const int64_t heads = int64_t{a.batch} * a.k_heads;
  const int64_t wanted_blocks = 64 * queue.multiprocessors;
  const auto slices = static_cast<int>(
      lesser<int64_t>(ceil_div(wanted_blocks, heads), ceil_div(a.k_tokens, kTileKeys)));
  const Grid grid{static_cast<int>(lesser(heads * slices, 2 * wanted_blocks)),
                  values.channels / kWarpChannels * kLanes};
  launch<transpose_kernel>(queue, grid, a, tiling, values, slices);
}

}  // namespace flashattn::gpu::nvidia::sm90
