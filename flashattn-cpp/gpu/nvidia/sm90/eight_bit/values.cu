#include <cute/swizzle.hpp>

#include "common/quantize.h"
#include "gpu/device/warp.cuh"
#include "gpu/nvidia/sm90/eight_bit/values.h"
#include "gpu/nvidia/vendor/launch.cuh"

namespace flashattn::gpu::nvidia::sm90 {
namespace {

// A thread has 16 keys of a tile, and 4 channels.
constexpr int kOwnKeys = 16;
constexpr int kOwnChannels = 4;
constexpr int kThreadsDown = kStepKeys / kOwnKeys;

FA_DEVICE int first_own_key() { return static_cast<int>(threadIdx.x) % kThreadsDown * kOwnKeys; }
FA_DEVICE int first_own_channel() {
  return static_cast<int>(threadIdx.x) / kThreadsDown * kOwnChannels;
}

// Each head of a sequence is divided among `slices` thread blocks.
struct Slicing {
  int slices;
  int64_t count;

  Slicing(const Attention& a, int wanted) {
    const int64_t heads = int64_t{a.batch} * a.k_heads;
    slices = static_cast<int>(
        lesser<int64_t>(ceil_div<int64_t>(wanted, heads), ceil_div(a.k_tokens, kStepKeys)));
    count = heads * slices;
  }

  Grid grid(const TransposedValues& values) const {
    return {static_cast<int>(lesser<int64_t>(count, 1 << 16)),
            values.channels / kOwnChannels * kThreadsDown};
  }

  // Calls use(sequence, head, slice).
  template <class Use>
  FA_DEVICE void for_each(const Attention& a, const Use& use) const {
    for (int64_t n = blockIdx.x; n < count; n += gridDim.x) {
      use(static_cast<int>(n / a.k_heads / slices), static_cast<int>(n % a.k_heads),
          static_cast<int>(n / a.k_heads % slices));
    }
  }
};

// Byte n of each word.
FA_DEVICE uint32_t column_of(uint32_t a, uint32_t b, uint32_t c, uint32_t d, int n) {
  const uint32_t halves = n < 2 ? 0x5140 : 0x7362;
  return __byte_perm(__byte_perm(a, b, halves), __byte_perm(c, d, halves),
                     n % 2 == 0 ? 0x5410 : 0x7632);
}

// Writes a slice of the tiles that the sequence's queries see. Other keys become zeros.
// encode(word) turns the thread's channels of one key into their codes.
template <class Word, class Encode>
FA_DEVICE void transpose_slice(const Attention& a, const TransposedValues& values, int b,
                               const Sequence& s, int head, int slice, int slices,
                               const Encode& encode) {
  constexpr int kPairKeys = TransposedValues::kPairKeys;
  constexpr int kBytes = sizeof(Word) / kOwnChannels;
  const Range seen = s.seen_keys();
  const int end = seen.size() > 0 ? round_up(seen.end, kPairKeys) : 0;
  const int channel = first_own_channel();
  for (int tile = seen.begin / kPairKeys * kPairKeys + slice * kStepKeys; tile < end;
       tile += slices * kStepKeys) {
    const int first = tile + first_own_key();
    const uint8_t* source = static_cast<const uint8_t*>(a.v.data) +
                            (a.v.offset(b, s.k_start + first, head) + channel) * kBytes;
    Word words[kOwnKeys] = {};
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      if (seen.contains(first + i) && channel < a.value_size)
        words[i] = __ldg(reinterpret_cast<const Word*>(source + i * a.v.token_stride * kBytes));
    }
    uint32_t x[kOwnKeys];
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) x[i] = encode(words[i]);
    uint8_t* target = values.tile(b, s.k_start, head, tile);
#pragma unroll
    for (int c = 0; c < kOwnChannels; ++c) {
      const auto word = [&](int i) { return column_of(x[i], x[i + 1], x[i + 8], x[i + 9], c); };
      const int offset = cute::Swizzle<2, 4, 3>::apply((channel + c) * kStepKeys + first_own_key());
      *reinterpret_cast<uint4*>(target + offset) = {word(0), word(2), word(4), word(6)};
    }
  }
}

FA_DEVICE uint32_t int8_to_e4m3(uint32_t codes) {
  const auto number = [codes](int i) {
    return static_cast<float>(static_cast<int8_t>(codes >> 8 * i));
  };
  return pack_codes<Type::kE4m3>(number(0), number(1), number(2), number(3));
}

template <bool kIntegers>
__global__ void transpose_kernel(const __grid_constant__ Attention a, const Tiling tiling,
                                 const TransposedValues values, const Slicing slicing) {
  await_predecessor();
  slicing.for_each(a, [&](int b, int head, int slice) {
    transpose_slice<uint32_t>(a, values, b, tiling.sequence(a, b), head, slice, slicing.slices,
                              [](uint32_t x) { return kIntegers ? int8_to_e4m3(x) : x; });
  });
}

template <Type kType>
__global__ void rounding_kernel(const __grid_constant__ Attention a,
                                const __grid_constant__ ValueRounding rounding,
                                const TransposedValues values, const Slicing slicing, bool again) {
  await_predecessor();
  slicing.for_each(a, [&](int b, int head, int slice) {
    const bool has_channels = first_own_channel() < a.value_size;
    const auto own = [&](const Rows& t, int c) -> float& {
      return factor_of(t, b, 0, head, has_channels ? first_own_channel() + c : 0);
    };
    float factors[kOwnChannels];
    bool has_exceeded = false;
#pragma unroll
    for (int c = 0; c < kOwnChannels; ++c) {
      const float largest = again ? own(rounding.maxima, c) : 0;
      const float scale = scale_for(Type::kE4m3, fmaxf(own(rounding.limits, c), largest));
      if (again && slice == 0 && has_channels && first_own_key() == 0)
        own(rounding.scales, c) = scale;
      factors[c] = 1 / scale;
      has_exceeded |= largest > 0;
    }
    if (again && !any_lane(has_exceeded)) return;

    float maxima[kOwnChannels] = {};
    transpose_slice<uint2>(
        a, values, b, read_sequence(a, b), head, slice, slicing.slices, [&](uint2 pairs) {
          float x[kOwnChannels];
#pragma unroll
          for (int c = 0; c < kOwnChannels; ++c) {
            x[c] = unpack<kType>(static_cast<uint16_t>((c < 2 ? pairs.x : pairs.y) >> c % 2 * 16));
            maxima[c] = fmaxf(maxima[c], fabsf(x[c]));
            x[c] *= factors[c];
          }
          return pack_codes<Type::kE4m3>(x[0], x[1], x[2], x[3]);
        });
    if (again) return;
#pragma unroll
    for (int c = 0; c < kOwnChannels; ++c) {
      // Non-negative floats order like their bits.
      if (maxima[c] > own(rounding.limits, c))
        atomicMax(reinterpret_cast<int*>(&own(rounding.maxima, c)), bit_cast<int>(maxima[c]));
    }
  });
}

}  // namespace

void transpose_values(const Queue& queue, const Attention& a, const Tiling& tiling,
                      const TransposedValues& values) {
  const Slicing slicing(a, 64 * queue.multiprocessors);
  if (a.v.type == Type::kInt8) {
    launch<transpose_kernel<true>>(queue, slicing.grid(values), a, tiling, values, slicing);
  } else {
    launch<transpose_kernel<false>>(queue, slicing.grid(values), a, tiling, values, slicing);
  }
}

void quantize_values(const Queue& queue, const Attention& a, const ValueRounding& rounding,
                     const TransposedValues& values) {
  for (const bool again : {false, true}) {
    const Slicing slicing(a, (again ? 4 : 32) * queue.multiprocessors);
    const Grid grid = slicing.grid(values);
    if (a.v.type == Type::kFp16) {
      launch<rounding_kernel<Type::kFp16>>(queue, grid, a, rounding, values, slicing, again);
    } else {
      launch<rounding_kernel<Type::kBf16>>(queue, grid, a, rounding, values, slicing, again);
    }
  }
}

}  // namespace flashattn::gpu::nvidia::sm90
