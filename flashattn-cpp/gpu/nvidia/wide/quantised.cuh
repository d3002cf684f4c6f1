// The scales of an 8-bit cache, whose numbers are multiplied as Widener leaves them. Of every 16
// channels, lane p of a row then has 4p, 4p + 2, 4p + 1 and 4p + 3, in that order.
//
// A warp has runs of 32 channels, `stride` apart.
#pragma once

#include "gpu/nvidia/latent/quantised.cuh"
#include "gpu/nvidia/wide/job.cuh"
#include "gpu/nvidia/widen.cuh"

namespace flashattn::gpu::nvidia {

// The channel of the lane's element i in a row, from that of its first.
FA_DEVICE constexpr int widened_channel(int i, int stride) {
  return i / 8 * stride + i / 4 % 2 * 16 + i % 2 * 2 + i / 2 % 2;
}

// The scales of a job's key head, unless each token has its own.
class HeadScales {
 public:
  FA_DEVICE HeadScales(const Attention& a, const TileRows& rows, const Rows& scales, bool by_token,
                       int channels)
      : first_(by_token || scales.data == nullptr
                   ? nullptr
                   : scales.row<const float>(rows.batch, 0, rows.first_head / a.group())),
        stride_(scales.channel_stride),
        channels_(channels) {}

  FA_DEVICE float of(int channel) const {
    return first_ != nullptr && channel < channels_ ? first_[channel * stride_] : 1.0F;
  }

 private:
  const float* first_;
  int64_t stride_;
  int channels_;
};

// Reads a tile's queries from channel `first` on, times the keys' scales, as fp16. A power of two
// puts each row's largest magnitude between 2^14 and 2^15; it returns the factors that undo that.
template <int kColumns>
FA_DEVICE Rescale read_scaled_queries(const WideParams& params, const TileRows& rows, int first,
                                      int stride, PackedFragment<kColumns>& f) {
  const Attention& a = params.a;
  const HeadScales scales(a, rows, a.k_quantisation.scales, params.k_by_token, a.head_size);
  first += 4 * (lane_index() % 4);
  Rescale units;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = lesser(fragment_row(r), rows.count - 1);
    const uint16_t* const own =
        a.q.row<const uint16_t>(rows.batch, rows.token(row), rows.head(row));
    float x[kColumns / 4];
    float magnitude = 0x1p-112F;
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const int channel = first + widened_channel(i, stride);
      const uint16_t bits = channel < a.head_size ? own[channel] : 0;
      x[i] = scales.of(channel) * (a.q.type == Type::kBf16 ? from_bf16(bits) : unpack_fp16(bits));
      magnitude = fmaxf(magnitude, fabsf(x[i]));
    }
    const uint32_t exponent = __float_as_uint(max_across<4>(magnitude)) >> 23;
    const float inverse = __uint_as_float((268 - exponent) << 23);
#pragma unroll
    for (int g = 0; g < kColumns / 8; ++g)
      f.at(r, g) = pack<Type::kFp16>(x[2 * g] * inverse, x[2 * g + 1] * inverse);
    units.factor[r] = __uint_as_float((exponent - 14) << 23);
  }
  return units;
}

// Multiplies each key's column by its scale, and by `factor`.
template <int kColumns>
FA_DEVICE void scale_columns(Fragment<kColumns>& scores, const float* scales, float factor) {
#pragma unroll
  for (int i = 0; i < scores.kPerRow; ++i) {
    const float scale = scales[i / 2 * 8 + 2 * (lane_index() % 4) + i % 2] * factor;
    scores.at(0, i) *= scale;
    scores.at(1, i) *= scale;
  }
}

// Applies the values' scales to the output, and puts each four of the lane's channels in order. The
// warp's first channel is `first`.
template <int kColumns>
FA_DEVICE void restore_values(const WideParams& params, const TileRows& rows, int first, int stride,
                              Fragment<kColumns>& out) {
  const Attention& a = params.a;
  const HeadScales scales(a, rows, a.v_quantisation.scales, params.v_by_token, a.value_size);
  first += 4 * (lane_index() % 4);
  Fragment<kColumns> widened = out;
#pragma unroll
  for (int i = 0; i < out.kPerRow; ++i) {
    const float scale = scales.of(first + widened_channel(i, stride));
    const int place = i / 4 * 4 + widened_channel(i % 4, stride);
#pragma unroll
    for (int r = 0; r < 2; ++r) out.at(r, place) = widened.at(r, i) * scale;
  }
}

}  // namespace flashattn::gpu::nvidia
