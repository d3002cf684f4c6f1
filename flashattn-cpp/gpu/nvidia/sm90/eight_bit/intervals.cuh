// Two-level accumulation. The tensor cores sum one *interval* of keys at a time, with its own
// row_max, and the intervals are promoted to fp32 and merged here. So neither e4m3's range nor the
// accumulator's short mantissa has to span more than one interval.
#pragma once

#include "gpu/nvidia/sm90/tma.cuh"
#include "gpu/nvidia/softmax.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// The tensor cores cut each term off at 2^-13 of the sum so far. Where weights are steady, an
// interval therefore begins at this multiple of the previous one's output and row_sum. Values with
// a mean then take the sum through 0, which halves its size.
inline constexpr float kCarriedOver = -0.75F;

// Whether a key has come that may swamp the later ones of its interval, in one of the lane's rows.
FA_DEVICE bool has_jumped(const Rescale& rescale) {
  return fminf(rescale.factor[0], rescale.factor[1]) < 0x1p-10F;
}

// What the lane's two rows are multiplied by when intervals merge.
struct IntervalShares {
  float own[2];
  float earlier[2];
};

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

  // Adds their row_max and row_sum to the current interval's.
  FA_DEVICE IntervalShares merge(Softmax& softmax) const {
    IntervalShares shares;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float old_max = empty_ ? -kInfinity : rows_.row_max[fragment_row(r)];
      const float old_sum = empty_ ? 0 : rows_.row_sum[fragment_row(r)];
      const float new_max = fmaxf(softmax.row_max[r], old_max);
      shares.own[r] = fast_exp2(softmax.row_max[r] - subtrahend(new_max));
      shares.earlier[r] = fast_exp2(old_max - subtrahend(new_max));
      softmax.row_sum[r] = softmax.row_sum[r] * shares.own[r] + old_sum * shares.earlier[r];
      softmax.row_max[r] = new_max;
    }
    return shares;
  }

  // Likewise their output.
  FA_DEVICE void add_to(Fragment<kChannels>& out, const IntervalShares& shares) const {
    if (empty_) return Rescale{{shares.own[0], shares.own[1]}}.apply(out);
    for_each_sum(out, shares, [&](int group, float4 x) {
      out.x[4 * group] = x.x;
      out.x[4 * group + 1] = x.y;
      out.x[4 * group + 2] = x.z;
      out.x[4 * group + 3] = x.w;
    });
  }

  // Adds a finished interval, but for the multiple of it that the next one begins with.
  FA_DEVICE void take(Softmax all, const Fragment<kChannels>& out, const Rescale& carried) {
#pragma unroll
    for (int r = 0; r < 2; ++r) all.row_sum[r] *= 1 - carried.factor[r];
    IntervalShares shares = merge(all);
#pragma unroll
    for (int r = 0; r < 2; ++r) shares.own[r] *= 1 - carried.factor[r];
    const int lane = lane_index();
    if (empty_) {
      cute::tma_store_wait<0>();  // the previous tile's TMA store reads this buffer
      __syncwarp();
#pragma unroll
      for (int group = 0; group < kChannels / 8; ++group) {
        const float* x = &out.x[4 * group];
        sums_[group][lane] = {x[0] * shares.own[0], x[1] * shares.own[0], x[2] * shares.own[1],
                              x[3] * shares.own[1]};
      }
    } else {
      for_each_sum(out, shares, [&](int group, float4 x) { sums_[group][lane] = x; });
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float sum = sum_across<4>(all.row_sum[r]);
      if (lane % 4 == 0) {
        rows_.row_max[fragment_row(r)] = all.row_max[r];
        rows_.row_sum[fragment_row(r)] = 0.25F * sum;
      }
    }
    __syncwarp();
    empty_ = false;
  }

 private:
  // Calls use(group, the merged numbers) for each 8 channels.
  template <class Use>
  FA_DEVICE void for_each_sum(const Fragment<kChannels>& out, const IntervalShares& shares,
                              const Use& use) const {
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
          return fmaf(y, shares.earlier[n / 2], x[n] * shares.own[n / 2]);
        };
        use(first + i, float4{merged(0, stored[i].x), merged(1, stored[i].y),
                              merged(2, stored[i].z), merged(3, stored[i].w)});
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
