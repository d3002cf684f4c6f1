// The warpgroup that computes O^T += V^T P^T. Of every 64 channels a warp has 16, and a lane two
// adjacent ones as its fragment's rows.
#pragma once

#include "gpu/nvidia/mma.cuh"
#include "gpu/nvidia/sm90/latent/narrow/shared.cuh"
#include "gpu/nvidia/sm90/wgmma.cuh"
#include "gpu/nvidia/widen.cuh"

namespace flashattn::gpu::nvidia::sm90::narrow {

template <Type kCache>
class Summer {
 public:
  FA_DEVICE Summer(const LatentParams& params, Shared<kCache>& shared, const LatentJob& job)
      : params_(params), shared_(shared), job_(job) {}

  FA_DEVICE void run(uint32_t first, int steps) {
#pragma unroll 1
    for (uint32_t item = first; item != first + steps; ++item) {
      shared_.weight_ring.acquire(item + Shared<kCache>::kStages);
      rescale(shared_.notes_of(item).before);
      add_values(shared_.stage(item));
      if (item + 1 == first + steps) normalise(shared_.notes_of(item).after);
      shared_.row_ring.release_to_tma(item);
    }
    store();
  }

 private:
  using Stage = typename Shared<kCache>::Stage;
  using Sums = Fragment<kRows>;
  static constexpr int kGroups = Shared<kCache>::kGroups;
  static constexpr int kSlices = kLatentChannels / kWarpgroupRows;
  static constexpr int kGroupSlices = kSlices / kGroups;

  FA_DEVICE static unsigned lane() { return threadIdx.x % kLanes; }
  FA_DEVICE static unsigned warp() { return threadIdx.x / kLanes % kTeamWarps; }

  // Calls change(element, its factor) for all of the output.
  template <class Change>
  FA_DEVICE void for_each(RowFactors (&factors)[kGroups], const Change& change) {
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
#pragma unroll
      for (int i = 0; i < 2 * Sums::kPerRow; ++i) {
        change(out_[s].at(i % 2, i / 2), factors[s / kGroupSlices].of_row(tile_row(i / 2)));
      }
    }
  }

  FA_DEVICE void rescale(RowFactors (&factors)[kGroups]) {
    if (!factors[lane() / 8 % kGroups].of_quad[lane() % 8].is_needed()) return;
    for_each(factors, [](float& x, float factor) { x *= factor; });
  }

  // A factor of 0, as after a bad page or index, clears even a NaN.
  FA_DEVICE void normalise(RowFactors (&factors)[kGroups]) {
    for_each(factors, [](float& x, float factor) { x = factor == 0 ? 0.0F : x * factor; });
  }

  // Each slice is read while the one before it is widened, and the one before that multiplied.
  FA_DEVICE void add_values(Stage& stage) {
    const Widener<Type::kE4m3> widen(Type::kE4m3);
    uint32_t stored[2][2][2][2];
    PackedFragment<kLatentKeys> values[2];
#pragma unroll
    for (int s = -1; s < kSlices; ++s) {
#pragma unroll
      for (int i = 0; i < 2 && s + 1 < kSlices; ++i) {
        read_matrices<true>(stage.row(key_of(kLanes * i + lane()))[kTeamWarps * (s + 1) + warp()],
                            stored[(s + 1) % 2][i]);
      }
      if (s < 0) continue;
      if (s >= 2) wgmma::finish<1>(values[s % 2]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        widen(stored[s % 2][i / 4][i / 2 % 2][i % 2], &values[s % 2].at(0, i));
      }
      wgmma::start<Type::kFp16>(out_[s], values[s % 2],
                                wgmma::rows_of(stage.weights[s / kGroupSlices]), true);
    }
#pragma unroll
    for (int s = 0; s < kSlices; ++s) wgmma::finish<0>(out_[s]);
  }

  FA_DEVICE void store() {
    const Attention& a = params_.a;
    const int channel = warp() * kWarpRows + lane() / 4 * 2;
#pragma unroll
    for (int i = 0; i < Sums::kPerRow; ++i) {
      const int row = tile_row(i);
      if (row < job_.rows.count && job_.partial >= 0) {
        float* const target =
            params_.partials.outputs + int64_t{job_.partial + row} * kLatentChannels + channel;
#pragma unroll
        for (int s = 0; s < kSlices; ++s) {
          reinterpret_cast<float2&>(target[s * kWarpgroupRows]) = {out_[s].at(0, i),
                                                                   out_[s].at(1, i)};
        }
      } else if (row < job_.rows.count) {
        uint16_t* const target =
            a.out.row<uint16_t>(job_.rows.batch, job_.rows.token(row), job_.rows.head(row)) +
            channel;
#pragma unroll
        for (int s = 0; s < kSlices; ++s) {
          reinterpret_cast<uint32_t&>(target[s * kWarpgroupRows]) =
              pack_as(a.out.type, out_[s].at(0, i), out_[s].at(1, i));
        }
      }
      __syncwarp();
    }
  }

  const LatentParams& params_;
  Shared<kCache>& shared_;
  const LatentJob& job_;
  Sums out_[kSlices] = {};
};

}  // namespace flashattn::gpu::nvidia::sm90::narrow
