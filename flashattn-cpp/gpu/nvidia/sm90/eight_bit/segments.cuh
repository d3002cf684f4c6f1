// The 8-bit kernel takes keys in segments, each with its own reference and its own sum in the
// tensor cores, and merges them in fp32. So neither the range of an e4m3 weight nor the short
// mantissa of that sum has to span more than one segment, however many keys there are.
#pragma once

#include "gpu/nvidia/sm90/tma.cuh"
#include "gpu/nvidia/softmax.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// A warp's output over the segments that have ended.
template <int kChannels>
class EarlierSegments {
 public:
  using Sums = float4[kChannels / 8][kLanes];

  struct Softmaxes {
    float references[kWarpRows];
    float sums[kWarpRows];  // a quarter of each row's, as each of its lanes takes it
  };

  FA_DEVICE EarlierSegments(Sums& sums, Softmaxes& rows) : sums_(sums), rows_(rows) {}

  // Adds them to the current segment.
  FA_DEVICE void merge_into(Softmax& softmax, Fragment<kChannels>& out) const {
    if (empty_) return;
    merge(softmax, out, [&](int group, float4&, float4 x) {
      out.x[4 * group] = x.x;
      out.x[4 * group + 1] = x.y;
      out.x[4 * group + 2] = x.z;
      out.x[4 * group + 3] = x.w;
    });
  }

  // Takes a segment in.
  FA_DEVICE void take(Softmax softmax, const Fragment<kChannels>& out) {
    if (empty_) {
      cute::tma_store_wait<0>();  // the last tile's output left through this buffer
      __syncwarp();
      const int lane = lane_index();
#pragma unroll
      for (int group = 0; group < kChannels / 8; ++group) {
        const float* x = &out.x[4 * group];
        sums_[group][lane] = {x[0], x[1], x[2], x[3]};
      }
    } else {
      merge(softmax, out, [](int, float4& stored, float4 x) { stored = x; });
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = sum_across<4>(softmax.row_sum[r]);
      if (lane_index() % 4 == 0) {
        rows_.references[fragment_row(r)] = softmax.row_max[r];
        rows_.sums[fragment_row(r)] = 0.25F * sum;
      }
    }
    __syncwarp();
    empty_ = false;
  }

 private:
  // Calls use(group, the stored numbers, the merged ones) for each 8 channels.
  template <class Use>
  FA_DEVICE void merge(Softmax& softmax, const Fragment<kChannels>& out, const Use& use) const {
    float own[2];
    float earlier[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float reference = rows_.references[fragment_row(r)];
      const float top = fmaxf(softmax.row_max[r], reference);
      own[r] = fast_exp2(softmax.row_max[r] - subtrahend(top));
      earlier[r] = fast_exp2(reference - subtrahend(top));
      softmax.row_sum[r] = softmax.row_sum[r] * own[r] + rows_.sums[fragment_row(r)] * earlier[r];
      softmax.row_max[r] = top;
    }
    const int lane = lane_index();
#pragma unroll
    for (int first = 0; first < kChannels / 8; first += kGroupsAtOnce) {
      float4 stored[kGroupsAtOnce];
#pragma unroll
      for (int i = 0; i < kGroupsAtOnce; ++i) stored[i] = sums_[first + i][lane];
#pragma unroll
      for (int i = 0; i < kGroupsAtOnce; ++i) {
        const float* x = &out.x[4 * (first + i)];
        const auto merged = [&](int n, float y) {
          return fmaf(y, earlier[n / 2], x[n] * own[n / 2]);
        };
        use(first + i, sums_[first + i][lane],
            float4{merged(0, stored[i].x), merged(1, stored[i].y), merged(2, stored[i].z),
                   merged(3, stored[i].w)});
      }
      __syncwarp();  // keeps further reads from taking the registers
    }
  }

  static constexpr int kGroupsAtOnce = 8;

  Sums& sums_;
  Softmaxes& rows_;
  bool empty_ = true;
};

}  // namespace flashattn::gpu::nvidia::sm90
