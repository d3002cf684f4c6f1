// A tile's queries as a tensor-core operand, with the keys' quantisation folded in.
#pragma once

#include "cuda/decode/loader.cuh"
#include "cuda/decode/widen.cuh"

namespace flashattn::cuda {

// The scale and the zero point of a channel of widened numbers, apart from any scale for the token.
struct ChannelScale {
  float scale;
  float zero;

  FA_DEVICE ChannelScale(const Quantisation& quantisation, Type type, int head, int channel)
      : scale(varies_by_token(quantisation.scales) ? 1.0F : quantisation.scale({}, head, channel)),
        zero(quantisation.zero({}, head, channel) - centre_of(type)) {}
  ChannelScale() = default;
};

// For the lane's rows r, scale * q . k = factor[r] * (operand . widened key - bias[r]).
template <class Config>
struct Queries {
  float factor[2];
  float bias[2] = {0, 0};

  FA_DEVICE Queries(const Attention& a, const TileRows& rows, int key_head,
                    WorkerShared<Config>& shared)
      : factor{a.scale, a.scale} {
    const int lane = lane_index();
    if constexpr (Config::kQuantised) {
      fold_scales(a, rows, key_head, shared.queries());
    } else {
      copy(a, rows, shared.queries());
    }
    __syncwarp();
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
  static constexpr int kLaneColumns = Config::kHeadSize / kLanes;
  static constexpr int kRowsAtOnce = 4;
  static constexpr int kSteps = Config::kHeadSize / 16;

  FA_DEVICE static PackedFragment<16> read(WorkerShared<Config>& shared, int lane, int step) {
    uint32_t x[2][2];
    shared.queries().template read<false>(lane, 0, 2 * step, x);
    return {{x[0][0], x[0][1], x[1][0], x[1][1]}};
  }

  FA_DEVICE static const uint16_t* row_of(const Attention& a, const TileRows& rows, int row) {
    return static_cast<const uint16_t*>(a.q.data) +
           a.q.offset(rows.batch, rows.token(row), rows.head(row));
  }

  // Two lanes copy each row.
  template <class Tile>
  FA_DEVICE static void copy(const Attention& a, const TileRows& rows, Tile& tile) {
    const int row = lane_index() / 2;
    const auto* source = reinterpret_cast<const uint4*>(row_of(a, rows, row));
#pragma unroll
    for (int chunk = 0; chunk < Tile::kChunks; chunk += 2) {
      const int c = chunk + lane_index() % 2;
      reinterpret_cast<uint4&>(tile.at(row, c)) =
          row < rows.count && 8 * c < a.head_size ? source[c] : uint4{};
    }
  }

  // Each row is also scaled by a power of two, which puts its largest number near 2^10 in fp16.
  template <class Tile>
  FA_DEVICE void fold_scales(const Attention& a, const TileRows& rows, int key_head, Tile& tile) {
    const int lane = lane_index();
    int channels[kLaneColumns];
    ChannelScale keys[kLaneColumns];
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) {
      channels[i] = channel_of<Config::kPacking>(i * kLanes + lane);
      keys[i] = {a.k_quantisation, a.k.type, key_head, lesser(channels[i], a.head_size - 1)};
    }
    for (int i = lane; i < kDecodeRows * Tile::kChunks; i += kLanes) tile.chunks[i] = {};
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < rows.count; first += kRowsAtOnce) {
      uint32_t bits[kRowsAtOnce][kLaneColumns];
#pragma unroll
      for (int n = 0; n < kRowsAtOnce; ++n) {
        const uint16_t* source = row_of(a, rows, lesser(first + n, rows.count - 1));
#pragma unroll
        for (int i = 0; i < kLaneColumns; ++i)
          bits[n][i] = channels[i] < a.head_size ? source[channels[i]] : 0;
      }
#pragma unroll
      for (int n = 0; n < kRowsAtOnce; ++n) {
        float x[kLaneColumns];
        float largest = 0;
#pragma unroll
        for (int i = 0; i < kLaneColumns; ++i) {
          x[i] = keys[i].scale *
                 (a.q.type == Type::kBf16 ? from_bf16(bits[n][i]) : unpack_fp16(bits[n][i]));
          largest = fmaxf(largest, fabsf(x[i]));
        }
        const uint32_t exponent =
            clamped(__float_as_uint(largest_magnitude(largest)) >> 23, 16U, 254U);
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kLaneColumns; ++i) {
          const uint16_t rounded =
              pack<Type::kFp16>(x[i] * __uint_as_float((264 - exponent) << 23), 0);
          reinterpret_cast<uint16_t*>(&tile.at(first + n, 4 * i + lane / 8))[lane % 8] = rounded;
          sum = fmaf(unpack_fp16(rounded), keys[i].zero, sum);
        }
        sum = sum_across<kLanes>(sum);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          if (fragment_row(r) != first + n) continue;
          factor[r] *= __uint_as_float((exponent - 10) << 23);
          bias[r] = sum;
        }
      }
    }
  }

  PackedFragment<16> held_[kSteps];
};

}  // namespace flashattn::cuda
