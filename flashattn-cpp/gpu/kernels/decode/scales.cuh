// What a quantised cache's numbers stand for, once they have been widened to 16 bits.
#pragma once

#include "common/cache.h"
#include "gpu/device/warp.cuh"

namespace flashattn::gpu {

// What widening subtracts from values, so that sums of products stay small.
FA_DEVICE float centre_of(Type type) {
  return type == Type::kUint8 ? 128.0F : type == Type::kUint4x2 ? 8.0F : 0.0F;
}

// The scale and the zero point of a channel of widened numbers, apart from any scale for the token.
struct ChannelScale {
  float scale;
  float zero;

  FA_DEVICE ChannelScale(const Quantisation& quantisation, bool by_token, int batch, int head,
                         int channel, float centre)
      : scale(by_token ? 1.0F : quantisation.scale({batch, 0}, head, channel)),
        zero(quantisation.zero({batch, 0}, head, channel) - centre) {}
  ChannelScale() = default;
};

// The scales and the zero points of some channels of a head, apart from any scale for the token.
template <int kCount>
struct ChannelScales {
  float scale[kCount];
  float zero[kCount];

  // The i-th is that of channel(i). Nothing here waits for the reads.
  template <class Channel>
  FA_DEVICE void read(const Quantisation& quantisation, bool by_token, int batch, int head,
                      const Channel& channel) {
    const auto fill = [&](float (&x)[kCount], const Rows& from, bool exists, float absent) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) x[i] = absent;
      if (!exists) return;
      const float* row = from.row<const float>(batch, 0, head);
#pragma unroll
      for (int i = 0; i < kCount; ++i) x[i] = row[channel(i) * from.channel_stride];
    };
    fill(scale, quantisation.scales, quantisation.scales.data != nullptr && !by_token, 1);
    fill(zero, quantisation.zeros, quantisation.zeros.data != nullptr, 0);
  }
};

}  // namespace flashattn::gpu
