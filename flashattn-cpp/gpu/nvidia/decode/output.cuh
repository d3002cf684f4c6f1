// Decoding's output accumulator, and its dequantisation in the epilogue.
#pragma once

#include "gpu/nvidia/decode/shared.cuh"
#include "gpu/nvidia/widen.cuh"

namespace flashattn::gpu::nvidia {

template <class Config>
struct Output {
  Fragment<Config::kHeadSize> sums{};  // of widened values, whose channels are permuted
  Fragment<8> weight_sum{};            // of the rounded weights; multiplies the zero points

  // Starts to copy the values' scales and zero points, which join the current group.
  FA_DEVICE static void fetch_scales(const DecodeParams& params, int batch, int key_head,
                                     WorkerShared<Config>& shared) {
    const Attention& a = params.a;
    const auto fetch = [&](float* to, const Rows& from, bool exists, float absent) {
      const float* row = from.row<const float>(batch, 0, key_head);
#pragma unroll
      for (int first = 0; first < Config::kHeadSize; first += kLanes) {
        const int channel = first + lane_index();
        if (exists) {
          copy_async<4>(to + channel, row + lesser(channel, a.value_size - 1) * from.channel_stride,
                        true);
        } else {
          to[channel] = absent;
        }
      }
    };
    const Quantisation& v = a.v_quantisation;
    fetch(shared.channel_scales, v.scales, v.scales.data != nullptr && !params.v_by_token, 1);
    fetch(shared.channel_zeros, v.zeros, v.zeros.data != nullptr, 0);
  }

  FA_DEVICE void scale_row(int r, float factor) {
    sums.scale_row(r, factor);
    weight_sum.scale_row(r, factor);
  }

  // Calls use(channel, four channels from there on) for the lane's part of its row r, times
  // `factor`. The whole warp makes the call.
  template <class Use>
  FA_DEVICE void for_each_quad(int r, float factor, Type stored, const WorkerShared<Config>& shared,
                               const Use& use) {
    const int part = lane_index() % 4;
#pragma unroll
    for (int i = 0; i < sums.kPerRow; i += 4) {
      float x[4];
      const int channel = take_quad(r, i, part, x);
      if constexpr (Config::kQuantised) {
        const float4 scale = reinterpret_cast<const float4&>(shared.channel_scales[channel]);
        const float4 zero = reinterpret_cast<const float4&>(shared.channel_zeros[channel]);
        const auto restore = [&](float& sum, float own_zero, float own_scale) {
          sum = fmaf(centre_of(stored) - own_zero, weight_sum.at(r, 0), sum) * factor * own_scale;
        };
        restore(x[0], zero.x, scale.x);
        restore(x[1], zero.y, scale.y);
        restore(x[2], zero.z, scale.z);
        restore(x[3], zero.w, scale.w);
        use(channel, float4{x[0], x[1], x[2], x[3]});
      } else {
        use(channel, float4{x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor});
      }
    }
  }

 private:
  // Gathers four adjacent channels for the lane's elements i to i + 3, and returns the first.
  FA_DEVICE int take_quad(int r, int i, int part, float (&x)[4]) {
    if constexpr (Config::kPacking == 1) {
      // The lane has two channels of each of two groups, and trades with its neighbour.
      const bool odd = part % 2 == 1;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float low = sums.at(r, i + j);
        const float high = sums.at(r, i + 2 + j);
        const float received = shuffle_xor(odd ? low : high, 1);
        x[j] = odd ? received : low;
        x[2 + j] = odd ? high : received;
      }
      return 4 * i + (odd ? 8 : 0) + part / 2 * 4;
    } else {
      // Of each 8 * kPacking channels the lane has 2 * kPacking neighbours: see channel_of.
      constexpr int kRun = 2 * Config::kPacking;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int c = i % kRun + j;
        x[j] = sums.at(r, i / kRun * kRun + c % Config::kPacking * 2 + c / Config::kPacking);
      }
      return i / kRun * 4 * kRun + part * kRun + i % kRun;
    }
  }
};

}  // namespace flashattn::gpu::nvidia
