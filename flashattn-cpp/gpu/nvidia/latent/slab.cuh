// The softmax and epilogue of a slab: the 16 rows of one MMA instruction.
#pragma once

#include "gpu/kernels/latent/job.cuh"
#include "gpu/nvidia/scores.cuh"
#include "gpu/nvidia/softmax.cuh"

namespace flashattn::gpu::nvidia {

// The cache's overall scale; mla656 also has scales in each row.
FA_DEVICE float cache_scale(const Attention& a) { return a.k_quantisation.scale({0, 0}, 0, 0); }

class SlabSoftmax {
 public:
  // Returns a bit for each of the lane's scores in a step, set if it is masked.
  template <int kKeys>
  FA_DEVICE static uint32_t find_hidden(const LatentJob& job, int first_row, int step,
                                        const bool (&missing)[kKeys]) {
    const int key = job.keys.begin + step * kKeys;
    const uint32_t own = reinterpret_cast<const uint16_t*>(missing)[lane_index() % (kKeys / 2)];
    if (!__any_sync(kAllLanes,
                    (own != 0) | (key < job.unmasked.begin) | (key + kKeys > job.unmasked.end))) {
      return 0;
    }
    uint32_t found = 0;
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      found |= !missing[i / 2 * 8 + 2 * (lane_index() % 4) + i % 2] << i;
    }
    uint32_t seen = 0;
#pragma unroll 1
    for (int r = 0; r < 2; ++r) {
      const int row = lesser(first_row + fragment_row(r), job.rows.count - 1);
      const Range keys = job.sequence.keys_of(job.rows.token(row) - job.sequence.q_start);
      seen |= (found & Fragment<kKeys>::bits_of({keys.begin - key, keys.end - key})) << 16 * r;
    }
    __syncwarp();
    return ~seen;
  }

  // Turns Q K^T into weights (P), with lazy rescaling. `factor` gives natural units.
  template <int kKeys>
  FA_DEVICE Rescale weigh(const Attention& a, uint32_t hidden, float factor,
                          Fragment<kKeys>& scores) {
    if (a.softcap > 0) {
      __syncwarp();  // keeps the rare paths from being predicated into the common one
      scale_and_cap<Units::kBase2>(scores, 0, factor, a.softcap);
      scale_and_cap<Units::kBase2>(scores, 1, factor, a.softcap);
    } else {
      scores.scale_row(0, factor * kLog2E);
      scores.scale_row(1, factor * kLog2E);
    }
    if (__any_sync(kAllLanes, hidden != 0)) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2 * scores.kPerRow; ++i) {
        if ((hidden & 1U << (i % 2 * 16 + i / 2)) != 0) scores.at(i % 2, i / 2) = -kInfinity;
      }
    }
    return softmax_.absorb_lazily(scores, a.row_max.data != nullptr ? 0 : kSlack);
  }

  // Returns the factors that normalise the output. If `writes`, stores lse and statistics.
  // With kScaled, they include the cache's overall scale.
  template <bool kScaled = true>
  FA_DEVICE Rescale finish(const LatentParams& params, const LatentJob& job, int first_row,
                           bool writes) const {
    const bool good = job.good;
    const Attention& a = params.a;
    Rescale result;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      // After a bad page or index, a row counts as empty.
      const SoftmaxState own = softmax_.state(r);
      const SoftmaxState state = good ? own : SoftmaxState::empty();
      const int own_row = first_row + fragment_row(r);
      const int row = lesser(own_row, job.rows.count - 1);
      const bool stores = writes && row == own_row && lane_index() % 4 == 0;
      result.factor[r] =
          state.row_sum == 0 ? 0.0F : __fdividef(kScaled ? cache_scale(a) : 1, state.row_sum);
      if (job.partial >= 0) {
        store_partial_state(stores, params.partials, job.partial + row, state, good);
        continue;
      }
      const int head = job.rows.head(row);
      const RowEpilogue finished(a, head, state);
      result.factor[r] *= finished.key_weight;
      finished.store(stores, a, job.rows.batch, job.rows.token(row), head);
    }
    return result;
  }

 private:
  static constexpr float kSlack = 8;  // weights of up to 2^8 suit fp16

  Softmax softmax_;
};

FA_DEVICE uint32_t pack_as(Type type, float low, float high) {
  return type == Type::kBf16 ? pack<Type::kBf16>(low, high) : pack<Type::kFp16>(low, high);
}

// Scales a slab's output from a channel on, and stores it as a split-KV partial or as final.
template <int kColumns>
FA_DEVICE void store_slab(const LatentParams& params, const LatentJob& job, int first_row,
                          int channel, Fragment<kColumns>& out, Rescale scale, Type type) {
  const Attention& a = params.a;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = first_row + fragment_row(r);
    const bool exists = row < job.rows.count;
    // A factor of 0, as after a bad page or index, clears even a NaN.
#pragma unroll
    for (int i = 0; i < out.kPerRow; ++i) {
      out.at(r, i) = scale.factor[r] == 0 ? 0.0F : out.at(r, i) * scale.factor[r];
    }
    if (job.partial >= 0) {
      float* const target = params.partials.outputs + int64_t{job.partial + row} * kLatentChannels +
                            channel + 2 * (lane_index() % 4);
#pragma unroll
      for (int i = 0; i < out.kPerRow; i += 2) {
        if (exists) *reinterpret_cast<float2*>(target + 4 * i) = {out.at(r, i), out.at(r, i + 1)};
      }
      __syncwarp();
      continue;
    }
    uint16_t* const target =
        a.out.row<uint16_t>(job.rows.batch, job.rows.token(row), job.rows.head(row)) + channel;
#pragma unroll
    for (int column = 0; column < kColumns; column += 32) {
      PackedFragment<32> piece;
#pragma unroll
      for (int g = 0; g < 4; ++g) {
        const int i = column / 4 + 2 * g;
        piece.at(r, g) = pack_as(type, out.at(r, i), out.at(r, i + 1));
      }
      store_row(piece, r, target + column, exists ? 32 : 0);
    }
  }
}

}  // namespace flashattn::gpu::nvidia
