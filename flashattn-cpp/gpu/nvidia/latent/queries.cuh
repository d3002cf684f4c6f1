// A warp's channels of a slab of queries, as tensor-core operands.
#pragma once

#include "gpu/kernels/latent/job.cuh"
#include "gpu/nvidia/latent/quantised.cuh"

namespace flashattn::gpu::nvidia {

inline constexpr int kOwnLatent = Mla656::kGroup;
inline constexpr int kOwnRotary = kRotaryChannels * kOwnLatent / kLatentChannels;

template <class Config>
struct SlabQueries {
  using Rotary = PackedFragment<kOwnRotary>;

  PackedFragment<kOwnLatent> latent;
  // With a quantised cache, undoes each row's bring_into_fp16.
  float unit[2];

  // Returns the rotary part, for shared memory. Rows past the job's last repeat it.
  FA_DEVICE uint4 load(const Attention& a, const TileRows& rows, int first_row, int member) {
    Rotary rotary{};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = lesser(first_row + fragment_row(r), rows.count - 1);
      const auto start = [&](const Rows& t, int channel) {
        return t.row<const uint16_t>(rows.batch, rows.token(row), rows.head(row)) + channel;
      };
      read<Config::kQuantised>(latent, r, start(a.q, member * kOwnLatent));
      if (a.head_size > kLatentChannels) {
        read<kWidensRotary>(rotary, r, start(a.q_rotary, member * kOwnRotary));
      }
    }
#pragma unroll
    for (int r = 0; r < 2 && Config::kQuantised; ++r) {
      unit[r] = bring_into_fp16<4>(a.q.type, [&](const auto& use) {
#pragma unroll
        for (int g = 0; g < kOwnLatent / 8; ++g) use(latent.at(r, g));
#pragma unroll
        for (int g = 0; g < kOwnRotary / 8 && kWidensRotary; ++g) use(rotary.at(r, g));
      });
    }
    return {rotary.x[0], rotary.x[1], rotary.x[2], rotary.x[3]};
  }

 private:
  static constexpr bool kWidensRotary = Config::kCache == Type::kE4m3;

  // Widened keys pair the even channels of every four, and the odd ones.
  template <bool kWidened, int kColumns>
  FA_DEVICE static void read(PackedFragment<kColumns>& f, int r, const uint16_t* row) {
    const int part = lane_index() % 4;
#pragma unroll
    for (int g = 0; g < kColumns / 8; g += 2) {
      if constexpr (kWidened) {
        const uint2 four = reinterpret_cast<const uint2*>(row + 8 * g)[part];
        f.at(r, g) = __byte_perm(four.x, four.y, 0x5410);
        f.at(r, g + 1) = __byte_perm(four.x, four.y, 0x7632);
      } else {
        f.at(r, g) = reinterpret_cast<const uint32_t*>(row + 8 * g)[part];
        f.at(r, g + 1) = reinterpret_cast<const uint32_t*>(row + 8 * g + 8)[part];
      }
    }
  }
};

}  // namespace flashattn::gpu::nvidia
