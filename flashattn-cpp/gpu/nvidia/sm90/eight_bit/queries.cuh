// Under a `precision`, each warp rotates and quantises its own 16 queries, on their way from memory
// to its registers. Each query gets a scale.
#pragma once

#include "common/quantize.h"
#include "gpu/kernels/quantize/team.cuh"
#include "gpu/nvidia/mma.cuh"
#include "gpu/nvidia/sm90/eight_bit/precision.h"
#include "gpu/nvidia/sm90/forward/pipelines.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// Of each 16 channels a lane has four adjacent ones, as the 8-bit products take them.
template <int kChannels>
class WideQueries {
 public:
  // Rows past the last query repeat it. So do channels past the head's, where the keys are zeros.
  FA_DEVICE WideQueries(const Attention& a, const Job& job, int first_row) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int query =
          lesser(job.first_query + first_row + fragment_row(r), job.sequence.q_len - 1);
      const auto* own = reinterpret_cast<const uint2*>(
          a.q.row<const uint16_t>(job.batch, job.sequence.q_start + query, job.head) +
          own_channel());
#pragma unroll
      for (unsigned g = 0; g < kGroups; ++g) {
        const unsigned group = lesser(g, unsigned(a.head_size) / kRotatedChannels - 1);
        const uint2 pairs = __ldcs(own + 4 * group);
        numbers_.at(r, 2 * g) = pairs.x;
        numbers_.at(r, 2 * g + 1) = pairs.y;
      }
    }
  }

  // The products of the lane's two rows with fp32 channels.
  template <Type kType>
  FA_DEVICE float2 times(const float* channels, int count) const {
    float sums[2] = {};
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      float4 x{};
      if (g * kRotatedChannels < count)
        x = __ldg(reinterpret_cast<const float4*>(channels + g * kRotatedChannels + own_channel()));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const auto own = [&](int i) {
          return unpack<kType>(static_cast<uint16_t>(numbers_.at(r, 2 * g + i / 2) >> i % 2 * 16));
        };
        sums[r] += own(0) * x.x + own(1) * x.y + own(2) * x.z + own(3) * x.w;
      }
    }
    return {sum_across<4>(sums[0]), sum_across<4>(sums[1])};
  }

  // The tensor cores do it. The matrix's columns are ordered so that each lane keeps its channels.
  template <Type kType>
  FA_DEVICE void rotate_into(Fragment<kChannels>& rotated) const {
    rotated = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = lane_index() / 8 * 4 + 2 * half + lane_index() / 4 % 2;
      const auto entry = [&](int i) {
        const int row = own_channel() + i;
        return (__popc(row & column) + (kRotationSigns >> row)) % 2 == 0 ? 1.0F : -1.0F;
      };
      const uint32_t low = pack<kType>(entry(0), entry(1));
      const uint32_t high = pack<kType>(entry(2), entry(3));
#pragma unroll
      for (int g = 0; g < kGroups; ++g) mma<kType>(rotated, 2 * g + half, numbers_, g, low, high);
    }
  }

 private:
  static constexpr int kGroups = kChannels / kRotatedChannels;

  FA_DEVICE static int own_channel() { return lane_index() % 4 * 4; }

  PackedFragment<kChannels> numbers_;
};

// Returns the scales of the lane's two rows. If `offsets` is not null, it gets what centring the
// keys has taken off each row's products.
template <Type kCodes, int kChannels>
FA_DEVICE float2 quantize_queries(const Attention& a, const Job& job, int first_row,
                                  PackedFragment<kChannels / 2>& codes, float* offsets) {
  const WideQueries<kChannels> queries(a, job, first_row);
  const bool is_bf16 = a.q.type == Type::kBf16;
  if (offsets != nullptr) {
    const float* means = a.key_means.row<const float>(job.batch, 0, job.key_head);
    const float2 own = is_bf16 ? queries.template times<Type::kBf16>(means, a.head_size)
                               : queries.template times<Type::kFp16>(means, a.head_size);
    if (lane_index() % 4 == 0) {
      offsets[fragment_row(0)] = own.x;
      offsets[fragment_row(1)] = own.y;
    }
    __syncwarp();
  }
  Fragment<kChannels> x;
  if (is_bf16) {
    queries.template rotate_into<Type::kBf16>(x);
  } else {
    queries.template rotate_into<Type::kFp16>(x);
  }

  float scales[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float largest[4] = {};
#pragma unroll
    for (int i = 0; i < x.kPerRow; ++i)
      largest[i % 4] = fmaxf(largest[i % 4], quantizer::magnitude_of(x.at(r, i), kCodes));
    scales[r] = scale_for(
        kCodes, max_across<4>(fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3]))));
    x.scale_row(r, __fdividef(1, scales[r]));
#pragma unroll
    for (int i = 0; i < x.kPerRow; i += 4) {
      codes.at(r, i / 4) =
          pack_codes<kCodes>(x.at(r, i), x.at(r, i + 1), x.at(r, i + 2), x.at(r, i + 3));
    }
  }
  return {scales[0] * (1 / kRotationGain), scales[1] * (1 / kRotationGain)};
}

}  // namespace flashattn::gpu::nvidia::sm90
