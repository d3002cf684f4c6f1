// A "team" is one thread block of the quantiser: its tokens, loads, stores and reductions.
#pragma once

#include "gpu/device/warp.cuh"
#include "gpu/kernels/quantize/cut.h"

namespace flashattn::gpu::quantizer {

// |x| as scale_for expects it. For int8 a NaN becomes infinity; for fp8 it stays, and the caller's
// fmaxf drops it.
FA_DEVICE float magnitude_of(float x, Type codes) {
  return fminf(fabsf(x), codes == Type::kInt8 ? kInfinity : kNaN);
}

struct Piece {
  float x[kPieceChannels];

  FA_DEVICE float largest(Type codes) const {
    float result = 0;
#pragma unroll
    for (int i = 0; i < kPieceChannels; ++i) result = fmaxf(result, magnitude_of(x[i], codes));
    return result;
  }
};

using Tile = Piece[kHeldRows];

template <Type kCodes>
FA_DEVICE uint4 to_codes(const Piece& piece, const Piece& factors) {
  uint32_t words[4];
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    float scaled[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) scaled[i] = piece.x[4 * word + i] * factors.x[4 * word + i];
    words[word] = pack_codes<kCodes>(scaled[0], scaled[1], scaled[2], scaled[3]);
  }
  return {words[0], words[1], words[2], words[3]};
}

// kInput is the 16-bit type of a call that moves_vectors, or kFp32 for any call. All of a block's
// threads make each call.
template <Type kInput>
class Team {
 public:
  FA_DEVICE Team(const Quantize& z, const Cut& cut, int block)
      : z(z),
        batch(block / cut.heads / cut.parts),
        head(block % cut.heads),
        part(block / cut.heads % cut.parts),
        parts(cut.parts),
        tokens(read_tokens(z, batch)),
        across_(1 << cut.across_log2),
        down_(static_cast<int>(blockDim.x) >> cut.across_log2),
        row_(static_cast<int>(threadIdx.x) >> cut.across_log2),
        channel_((static_cast<int>(threadIdx.x) & (across_ - 1)) * kPieceChannels) {}

  FA_DEVICE int tile_tokens() const { return kHeldRows * down_; }

  // The row of a tile that is this thread's r-th.
  FA_DEVICE int row(int r) const { return r * down_ + row_; }
  FA_DEVICE bool leads_row() const { return channel_ == 0; }

  // Calls body(index, tokens) for each run of `span` tokens that falls to this block.
  template <class Body>
  FA_DEVICE void for_each_run(int span, const Body& body) const {
    for (int64_t index = part; index * span < tokens.size(); index += parts) {
      const int first = tokens.begin + static_cast<int>(index) * span;
      body(static_cast<int>(index), Range{first, lesser(first + span, tokens.end)});
    }
  }

  // This thread's channels of a row of fp32 numbers; 0 where there are none.
  FA_DEVICE Piece read_piece(const float* row, int64_t stride) const {
    Piece piece{};
    if (row == nullptr) return piece;
#pragma unroll
    for (int i = 0; i < kPieceChannels; ++i) {
      if (has_channel(i)) piece.x[i] = row[(channel_ + i) * stride];
    }
    return piece;
  }

  FA_DEVICE Piece read_means(const Rows& means, int of_head) const {
    return read_piece(means.data != nullptr ? &factor_of(means, batch, 0, of_head, 0) : nullptr,
                      means.channel_stride);
  }

  // Reads the tokens first, first + step and so on, less `means`. Past `count` of them come zeros.
  FA_DEVICE void load(Tile& tile, int first, int count, const Piece& means, int step = 1) const {
    const int64_t origin = z.input.offset(batch, first, head);
    const int64_t pitch = step * z.input.token_stride;
    if constexpr (kInput == Type::kFp32) {
#pragma unroll
      for (int r = 0; r < kHeldRows; ++r) {
#pragma unroll
        for (int i = 0; i < kPieceChannels; ++i) {
          const int64_t at = origin + row(r) * pitch + (channel_ + i) * z.input.channel_stride;
          const bool exists = row(r) < count && has_channel(i);
          tile[r].x[i] = exists ? load_float(z.input.data, z.input.type, at) - means.x[i] : 0.0F;
        }
      }
    } else {
      const uint16_t* const from = static_cast<const uint16_t*>(z.input.data) + origin + channel_;
      uint4 halves[kHeldRows][2] = {};
#pragma unroll
      for (int r = 0; r < kHeldRows; ++r) {
        if (row(r) >= count || !has_channel(0)) continue;
        halves[r][0] = reinterpret_cast<const uint4*>(from + row(r) * pitch)[0];
        halves[r][1] = reinterpret_cast<const uint4*>(from + row(r) * pitch)[1];
      }
#pragma unroll
      for (int r = 0; r < kHeldRows; ++r) {
        const uint4 low = halves[r][0];
        const uint4 high = halves[r][1];
        const uint32_t pairs[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
        for (int i = 0; i < kPieceChannels; ++i) {
          tile[r].x[i] = unpack<kInput>(static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16));
          if (row(r) < count) tile[r].x[i] -= means.x[i];
        }
      }
    }
  }

  // Writes the codes of this thread's r-th row of a tile, if it is among the first `count`.
  FA_DEVICE void store(const Tile& tile, int r, int first, int count, const Piece& factors) const {
    if (row(r) >= count || !has_channel(0)) return;
    const Type type = z.codes.type;
    const uint4 codes = type == Type::kInt8   ? to_codes<Type::kInt8>(tile[r], factors)
                        : type == Type::kE4m3 ? to_codes<Type::kE4m3>(tile[r], factors)
                                              : to_codes<Type::kE5m2>(tile[r], factors);
    uint8_t* const to =
        static_cast<uint8_t*>(z.codes.data) + z.codes.offset(batch, first + row(r), head);
    if constexpr (kInput == Type::kFp32) {
      const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
      for (int i = 0; i < kPieceChannels; ++i) {
        if (!has_channel(i)) break;
        to[(channel_ + i) * z.codes.channel_stride] =
            static_cast<uint8_t>(words[i / 4] >> i % 4 * 8);
      }
    } else {
      *reinterpret_cast<uint4*>(to + channel_) = codes;
    }
  }

  // Reduces over the threads of a row, which must lie in one warp.
  template <class Combine>
  FA_DEVICE float across_row(float x, const Combine& combine) const {
    for (int step = 1; step < across_; step *= 2) x = combine(x, shuffle_xor(x, step));
    return x;
  }

  // Reduces each channel in a fixed order, and has one thread call use(channel, result). A block
  // does this once at most.
  template <class Combine, class Use>
  FA_DEVICE void down_columns(Piece piece, const Combine& combine, const Use& use) const {
    __shared__ __align__(16) float totals[kMaxHeadSize];
    for (int step = across_; step < kLanes; step *= 2) {
#pragma unroll
      for (float& x : piece.x) x = combine(x, shuffle_xor(x, step));
    }
    for (int turn = 0; turn < down_; turn += greater(kLanes / across_, 1)) {
      if (row_ == turn && has_channel(0)) {
#pragma unroll
        for (int i = 0; i < kPieceChannels; ++i) {
          float& total = totals[channel_ + i];
          total = turn == 0 ? piece.x[i] : combine(total, piece.x[i]);
        }
      }
      __syncthreads();
    }
    for_each_channel([&](int c) { use(c, totals[c]); });
  }

  // Divides the channels among the threads.
  template <class Body>
  FA_DEVICE void for_each_channel(const Body& body) const {
    for (unsigned c = threadIdx.x; c < static_cast<unsigned>(z.channels); c += blockDim.x)
      body(static_cast<int>(c));
  }

  // The largest of the threads' numbers, none of which is negative.
  FA_DEVICE static float largest(float x) {
    __shared__ float of_warps[kMostThreads / kLanes];
    const unsigned lane = threadIdx.x % kLanes;
    x = largest_magnitude(x);
    __syncthreads();
    if (lane == 0) of_warps[threadIdx.x / kLanes] = x;
    __syncthreads();
    return largest_magnitude(lane < blockDim.x / kLanes ? of_warps[lane] : 0.0F);
  }

  const Quantize& z;
  const int batch;
  const int head;
  const int part;
  const int parts;
  const Range tokens;  // of the sequence

 private:
  FA_DEVICE bool has_channel(int i) const {
    return channel_ + (kInput == Type::kFp32 ? i : 0) < z.channels;
  }

  const int across_;
  const int down_;
  const int row_;
  const int channel_;  // the first of this thread's
};

}  // namespace flashattn::gpu::quantizer
