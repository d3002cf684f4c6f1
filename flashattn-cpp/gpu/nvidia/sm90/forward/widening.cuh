// The producer for a quantised cache: two warps for K and two for V. Each lane copies the codes of
// 8 channels to their place in the bf16 tile, and widens (dequantises) them there.
#pragma once

#include "gpu/kernels/row_offsets.h"
#include "gpu/nvidia/mma.cuh"
#include "gpu/nvidia/sm90/forward/producer.cuh"
#include "gpu/nvidia/widen.cuh"

namespace flashattn::gpu::nvidia::sm90 {

// k or v.
struct CacheSide {
  const Rows& rows;
  const Quantisation& quantisation;
  int channels;
};

// A warp's half of the rows of one block.
template <class Config>
class HalfBlock {
 public:
  using Tile = SharedTile<Config::kBlockKeys, Config::kHeadSize>;

  // Each lane finds some of the rows. `first_row` is the tile's row for `first_key`.
  FA_DEVICE HalfBlock(const Attention& a, CacheSide side, const Job& job, int head, int first_key,
                      int first_row)
      : lane_(lane_index()),
        first_row_(first_row),
        chunk_(lane_ % kChunks),
        has_channels_(8 * chunk_ < side.channels) {
    const Range seen = job.sequence.keys_of_any({0, job.sequence.q_len});
    const bool by_token = scaled_by_token(a, side.quantisation.scales);
    source_ = static_cast<const uint8_t*>(side.rows.data) + head * side.rows.head_stride +
              8 * chunk_ / channels_per_element(side.rows.type);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      const int key = first_key + g * kLanes + lane_;
      offsets_[g] = kNoRow;
      token_scales_[g] = 0;
      if (!seen.contains(key)) continue;
      const Slot slot = a.pages.slot(job.batch, job.sequence.k_start + key);
      offsets_[g] = static_cast<uint32_t>(side.rows.offset(slot.page, slot.token, 0) / 16);
      token_scales_[g] = by_token ? side.quantisation.scale(slot, head, 0) : 1.0F;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      channels_[i] = {
          side.quantisation,        by_token, job.batch, head, has_channels_ ? 8 * chunk_ + i : 0,
          centre_of(side.rows.type)};
      if (!has_channels_) channels_[i].scale = 0;
    }
  }

  template <Type kCache>
  FA_DEVICE void fill(Tile& tile, Type stored) const {
    constexpr int kPacking = 2 * channels_per_element(kCache);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
#pragma unroll 4
      for (int r = lane_ / kChunks, pass = 0; pass < kChunks; ++pass, r += kRowsAtOnce) {
        const uint32_t offset = __shfl_sync(kAllLanes, offsets_[g], r);
        copy_async<16 / kPacking>(&place(tile, g, r), source_ + uint64_t{offset} * 16,
                                  offset != kNoRow && has_channels_);
      }
    }
    commit_copies();
    await_copies<0>();
    const Widener<kCache> widen(stored);
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
#pragma unroll 1
      for (int r = lane_ / kChunks, pass = 0; pass < kChunks; pass += 2, r += 2 * kRowsAtOnce) {
        uint4* places[] = {&place(tile, g, r), &place(tile, g, r + kRowsAtOnce)};
        const uint2 codes[] = {*reinterpret_cast<uint2*>(places[0]),
                               *reinterpret_cast<uint2*>(places[1])};
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          uint32_t pairs[4];
          widen(codes[n].x, pairs);
          if constexpr (kPacking == 2) widen(codes[n].y, pairs + 2);
          *places[n] = dequantise<kPacking>(
              pairs, __shfl_sync(kAllLanes, token_scales_[g], r + n * kRowsAtOnce));
        }
      }
    }
  }

 private:
  static constexpr int kChunks = Config::kHeadSize / 8;
  static constexpr int kRowsAtOnce = kLanes / kChunks;
  static constexpr int kGroups = Config::kBlockKeys / 2 / kLanes;

  FA_DEVICE uint4& place(Tile& tile, int group, int row) const {
    return reinterpret_cast<uint4&>(tile.at(first_row_ + group * kLanes + row, chunk_));
  }

  template <int kPacking>
  FA_DEVICE uint4 dequantise(const uint32_t (&pairs)[4], float token_scale) const {
    float x[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int c = i / (2 * kPacking) * (2 * kPacking) + i % 2 * kPacking + i / 2 % kPacking;
      const float u = unpack_fp16(static_cast<uint16_t>(pairs[i / 2] >> (i % 2 * 16)));
      x[c] = (u - channels_[c].zero) * channels_[c].scale * token_scale;
    }
    constexpr Type kType = Config::kType;
    return {pack<kType>(x[0], x[1]), pack<kType>(x[2], x[3]), pack<kType>(x[4], x[5]),
            pack<kType>(x[6], x[7])};
  }

  const int lane_;
  const int first_row_;
  const int chunk_;  // the lane has the channels from 8 * chunk_ on
  const bool has_channels_;
  const uint8_t* source_;
  uint32_t offsets_[kGroups];  // in units of 16 bytes
  float token_scales_[kGroups];
  ChannelScale channels_[8];
};

// `warp` is 0 to 3.
template <class Config>
FA_DEVICE void widen_cache(const Attention& a, ForwardShared<Config>& shared, int warp) {
  const bool keys = warp < 2;
  const CacheSide side{keys ? a.k : a.v, keys ? a.k_quantisation : a.v_quantisation,
                       keys ? a.head_size : a.value_size};
  auto& ring = keys ? shared.k_ring : shared.v_ring;
  const int first_row = warp % 2 * Config::kBlockKeys / 2;
  for_each_block(shared, [&](const Job& job, int key, uint32_t n) {
    const HalfBlock<Config> half(a, side, job, job.key_head, key + first_row, first_row);
    auto& tile = (keys ? shared.k : shared.v)[ring.stage(n)];
    __syncwarp();
    ring.acquire(n);
    with_widener_type(
        a.k.type, [&](auto cache) { half.template fill<decltype(cache)::value>(tile, a.k.type); });
    fence_async_proxy();
    arrive_once(ring.barrier(n));
  });
}

}  // namespace flashattn::gpu::nvidia::sm90
