// A tile's queries as a tensor-core operand, with the keys' quantisation folded in.
#pragma once

#include "gpu/nvidia/decode/shared.cuh"
#include "gpu/nvidia/widen.cuh"

namespace flashattn::gpu::nvidia {

// For the lane's rows r, scale * q . k = factor[r] * (operand . widened key - bias[r]).
template <class Config>
struct Queries {
  float factor[2];
  float bias[2] = {0, 0};

  // Starts to copy the rows, two lanes to each. Those that do not exist become zeros.
  FA_DEVICE void fetch(const DecodeParams& params, const TileRows& rows, int key_head,
                       WorkerShared<Config>& shared) {
    const Attention& a = params.a;
    factor[0] = factor[1] = a.scale;
    const int lane = lane_index();
    const int row = lane / 2;
    const auto* source = static_cast<const uint16_t*>(a.q.data) +
                         a.q.offset(rows.batch, rows.token(row), rows.head(row));
#pragma unroll
    for (int first = 0; first < Config::kHeadSize / 8; first += 2) {
      const int chunk = first + lane % 2;
      copy_async<16>(&shared.queries().at(row, chunk), source + 8 * chunk,
                     row < rows.count && 8 * chunk < a.head_size);
    }
    if constexpr (Config::kQuantised) {
      keys_.read(a.k_quantisation, params.k_by_token, rows.batch, key_head,
                 [&](int i) { return lesser(channel(i * kLanes + lane), a.head_size - 1); });
    }
  }

  // Call it after the rows have arrived.
  FA_DEVICE void prepare(const Attention& a, int rows, WorkerShared<Config>& shared) {
    const int lane = lane_index();
    if constexpr (Config::kQuantised) {
#pragma unroll 1
      for (int first = 0; first < rows; first += kRowsAtOnce)
        fold_scales(a, first, lane, shared.queries());
      __syncwarp();
    }
    if constexpr (Config::kQueriesInRegisters) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) held_[step] = read(shared, lane, step);
    }
  }

  // The columns from 16 * step on.
  FA_DEVICE PackedFragment<16> operand(WorkerShared<Config>& shared, int lane, int step) const {
    return Config::kQueriesInRegisters ? held_[step] : read(shared, lane, step);
  }

 private:
  using Keys = Widener<Config::kCache>;
  static constexpr int kLaneColumns = Config::kHeadSize / kLanes;
  static constexpr int kRowsAtOnce = 4;
  static constexpr int kSteps = Config::kHeadSize / 16;

  FA_DEVICE static int channel(int column) {
    return Keys::template key_channel<Config::kPacking>(column);
  }

  FA_DEVICE static PackedFragment<16> read(WorkerShared<Config>& shared, int lane, int step) {
    uint32_t x[2][2];
    shared.queries().template read<false>(lane, 0, 2 * step, x);
    return {{x[0][0], x[0][1], x[1][0], x[1][1]}};
  }

  // Multiplies some rows by the keys' scales, and rewrites them as fp16 in the widened keys'
  // channel order. A power of two puts each row's largest magnitude near 2^10.
  template <class Tile>
  FA_DEVICE void fold_scales(const Attention& a, int first, int lane, Tile& tile) {
    const auto element = [&](int row, unsigned column) -> uint16_t& {
      return reinterpret_cast<uint16_t*>(&tile.at(first + row, column / 8))[column % 8];
    };
    float x[kRowsAtOnce][kLaneColumns];
    uint32_t exponents[kRowsAtOnce];
#pragma unroll
    for (int n = 0; n < kRowsAtOnce; ++n) {
      float largest = 0;
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) {
        const uint16_t bits = element(n, channel(i * kLanes + lane));
        x[n][i] = keys_.scale[i] * (a.q.type == Type::kBf16 ? from_bf16(bits) : unpack_fp16(bits));
        largest = fmaxf(largest, fabsf(x[n][i]));
      }
      exponents[n] = clamped(__float_as_uint(largest_magnitude(largest)) >> 23, 16U, 254U);
    }
    __syncwarp();
#pragma unroll
    for (int n = 0; n < kRowsAtOnce; ++n) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) {
        const float unit = Keys::key_unit(i * kLanes + lane);
        const uint16_t rounded = pack<Type::kFp16>(
            x[n][i] * __uint_as_float((264 - exponents[n]) << 23) * (unit == 1 ? 1 : 1.0F / 16), 0);
        element(n, i * kLanes + lane) = rounded;
        sum = fmaf(unpack_fp16(rounded) * unit, keys_.zero[i] + Keys::key_excess(a.k.type), sum);
      }
      sum = sum_across<kLanes>(sum);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const bool mine = lane / 4 + 8 * r == first + n;
        factor[r] *= mine ? __uint_as_float((exponents[n] - 10) << 23) / Keys::kKeyStep : 1.0F;
        bias[r] = mine ? sum * Keys::kKeyStep : bias[r];
      }
    }
  }

  ChannelScales<kLaneColumns> keys_;
  PackedFragment<16> held_[kSteps];
};

}  // namespace flashattn::gpu::nvidia
