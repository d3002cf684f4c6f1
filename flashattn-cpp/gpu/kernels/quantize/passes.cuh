// The passes that make up the quantiser and `precision`, as one block runs them.
#pragma once

#include "gpu/kernels/quantize/team.cuh"

namespace flashattn::gpu::quantizer {

struct Plus {
  FA_DEVICE float operator()(float a, float b) const { return a + b; }
};

struct Larger {
  FA_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

FA_DEVICE Piece all_of(float x) {
  Piece piece;
#pragma unroll
  for (float& each : piece.x) each = x;
  return piece;
}

// Adds this thread's pieces of `count` tokens, `step` apart, to `sums`.
template <Type kInput>
FA_DEVICE void add_tokens(const Team<kInput>& team, int first, int count, int step, Piece& sums) {
  for (int done = 0; done < count; done += team.tile_tokens()) {
    Tile tile;
    team.load(tile, first + done * step, count - done, {}, step);
#pragma unroll
    for (int i = 0; i < kPieceChannels; ++i) {
      float sum = tile[0].x[i];
#pragma unroll
      for (int r = 1; r < kHeldRows; ++r) sum += tile[r].x[i];
      sums.x[i] += sum;
    }
  }
}

// Likewise raises `largest` to their magnitudes, less `means`.
template <Type kInput>
FA_DEVICE void raise_to_tokens(const Team<kInput>& team, int first, int count, int step,
                               const Piece& means, Piece& largest) {
  for (int done = 0; done < count; done += team.tile_tokens()) {
    Tile tile;
    team.load(tile, first + done * step, count - done, means, step);
#pragma unroll
    for (const Piece& piece : tile) {
#pragma unroll
      for (int i = 0; i < kPieceChannels; ++i)
        largest.x[i] = fmaxf(largest.x[i], magnitude_of(piece.x[i], team.z.codes.type));
    }
  }
}

// Quantises blocks of tokens, after change(tile) on the centred numbers, and has one thread call
// record(block, scale). A block that fits a tile is read once, and a larger one again from L2.
template <Type kInput, class Change, class Record>
FA_DEVICE void encode_blocks(const Team<kInput>& team, const Change& change, const Record& record) {
  const Piece means = team.read_means(team.z.means, team.head);
  const int span = team.tile_tokens();
  team.for_each_run(team.z.block, [&](int index, Range block) {
    float largest = 0;
    float factor = 0;
    // Forwards to find the scale, then backwards to write, so that the last tile is loaded once.
    bool measures = true;
    for (int first = block.begin; first >= block.begin; first += measures ? span : -span) {
      Tile tile;
      team.load(tile, first, block.end - first, means);
      change(tile);
      if (measures) {
#pragma unroll
        for (const Piece& piece : tile) largest = fmaxf(largest, piece.largest(team.z.codes.type));
        if (first + span < block.end) continue;
        const float scale = scale_for(team.z.codes.type, team.largest(largest));
        if (threadIdx.x == 0) record(index, scale);
        factor = 1 / scale;
        measures = false;
      }
#pragma unroll
      for (int r = 0; r < kHeldRows; ++r) {
        team.store(tile, r, first, block.end - first, all_of(factor));
      }
    }
  });
}

// The first pass for scales that span sequences. It raises `maxima`, which has the extents of the
// scales and starts at 0, to the largest magnitudes.
template <Type kInput>
FA_DEVICE void survey(const Team<kInput>& team, const Rows& maxima) {
  if (int64_t{team.part} * team.tile_tokens() >= team.tokens.size()) return;
  const Piece means = team.read_means(team.z.means, team.head);
  Piece largest{};
  team.for_each_run(team.tile_tokens(), [&](int /*index*/, Range run) {
    raise_to_tokens(team, run.begin, run.size(), 1, means, largest);
  });
  // Non-negative floats order like their bits.
  const auto raise = [&](int c, float x) {
    atomicMax(reinterpret_cast<int*>(&factor_of(maxima, team.batch, 0, team.head, c)),
              bit_cast<int>(x));
  };
  if (team.z.scale_channels > 1) return team.down_columns(largest, Larger{}, raise);
  const float of_all = team.largest(largest.largest(team.z.codes.type));
  if (threadIdx.x == 0) raise(0, of_all);
}

// The second pass writes the scales and the codes.
template <Type kInput>
FA_DEVICE void encode_sequence(const Team<kInput>& team, const Rows& maxima) {
  __shared__ __align__(16) float reciprocals[kMaxHeadSize];
  const Quantize& z = team.z;
  const bool records = team.part == 0 && team.batch < z.scale_batch && team.head < z.scale_heads;
  const Piece means = team.read_means(z.means, team.head);
  team.for_each_channel([&](int c) {
    const float scale = scale_for(z.codes.type, factor_of(maxima, team.batch, 0, team.head, c));
    reciprocals[c] = 1 / scale;
    if (records && c < z.scale_channels) factor_of(z.scales, team.batch, 0, team.head, c) = scale;
  });
  __syncthreads();
  const Piece factors = team.read_piece(reciprocals, 1);
  team.for_each_run(team.tile_tokens(), [&](int /*index*/, Range run) {
    Tile tile;
    team.load(tile, run.begin, run.size(), means);
#pragma unroll
    for (int r = 0; r < kHeldRows; ++r) team.store(tile, r, run.begin, run.size(), factors);
  });
}

// Tiles per block in these two passes, to amortise a block's set-up.
inline constexpr int kSurveyTiles = 4;
inline constexpr int kEncodeTiles = 2;

// Reverses the blocks, so that a pass starts on what the one before left in L2.
FA_DEVICE int block_from_end() { return static_cast<int>(gridDim.x - 1 - blockIdx.x); }

}  // namespace flashattn::gpu::quantizer
