// The scales and zero points of a quantised cache, for its numbers as widened to 16 bits.
#pragma once

#include "common/cache.h"
#include "gpu/device/warp.cuh"

namespace flashattn::gpu {

// What widening subtracts from values, so that sums of products stay small.
FA_DEVICE float centre_of(Type type) {
  return type == Type::kUint8 ? 128.0F : type == Type::kUint4x2 ? 8.0F : 0.0F;
}

// One channel's scale and zero point, without any per-token scale.
struct ChannelScale {
  float scale;
  float zero;

  FA_DEVICE ChannelScale(const Quantisation& quantisation, bool by_token, int batch, int head,
                         int channel, float centre)
      : scale(by_token ? 1.0F : quantisation.scale({batch, 0}, head, channel)),
        zero(quantisation.zero({batch, 0}, head, channel) - centre) {}
  ChannelScale() = default;
};

// Likewise for several channels of a head.
template <int kCount>
struct ChannelScales {
  float scale[kCount];
  float zero[kCount];

  // Entry i is for channel(i). It only issues the loads, and does not wait for them.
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
