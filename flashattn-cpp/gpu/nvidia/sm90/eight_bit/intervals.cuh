// Two-level accumulation. The tensor cores sum one *interval* of keys at a time, with its own
// row_max, and the intervals are promoted to fp32 and merged here. So neither e4m3's range nor the
// accumulator's short mantissa has to span more than one interval.
#pragma once

#include "gpu/nvidia/sm90/tma.cuh"
#include "gpu/nvidia/softmax.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// A warp's output over the finished intervals, in shared memory.
template <int kChannels>
class EarlierIntervals {
 public:
  using Sums = float4[kChannels / 8][kLanes];

  struct Softmaxes {
    float row_max[kWarpRows];
    float row_sum[kWarpRows];  // divided by 4, since each of a row's lanes adds it
  };

  FA_DEVICE EarlierIntervals(Sums& sums, Softmaxes& rows) : sums_(sums), rows_(rows) {}

  // Adds them to the current interval.
  FA_DEVICE void merge_into(Softmax& softmax, Fragment<kChannels>& out) const {
    if (empty_) return;
    merge(softmax, out, [&](int group, float4&, float4 x) {
      out.x[4 * group] = x.x;
      out.x[4 * group + 1] = x.y;
      out.x[4 * group + 2] = x.z;
      out.x[4 * group + 3] = x.w;
    });
  }

  // Adds a finished interval.
  FA_DEVICE void take(Softmax softmax, const Fragment<kChannels>& out) {
    if (empty_) {
      cute::tma_store_wait<0>();  // the previous tile's TMA store reads this buffer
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
        rows_.row_max[fragment_row(r)] = softmax.row_max[r];
        rows_.row_sum[fragment_row(r)] = 0.25F * sum;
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
      const float old_max = rows_.row_max[fragment_row(r)];
      const float new_max = fmaxf(softmax.row_max[r], old_max);
      own[r] = fast_exp2(softmax.row_max[r] - subtrahend(new_max));
      earlier[r] = fast_exp2(old_max - subtrahend(new_max));
      softmax.row_sum[r] =
          softmax.row_sum[r] * own[r] + rows_.row_sum[fragment_row(r)] * earlier[r];
      softmax.row_max[r] = new_max;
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
      __syncwarp();  // or later loads are hoisted, and take registers
    }
  }

  static constexpr int kGroupsAtOnce = 8;

  Sums& sums_;
  Softmaxes& rows_;
  bool empty_ = true;
};

}  // namespace flashattn::gpu::nvidia::sm90
