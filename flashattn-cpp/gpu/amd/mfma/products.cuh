// A slab's operand Q and output accumulator, with one query in each column of the wave.
#pragma once

#include "gpu/amd/mfma/key_fragment.cuh"

namespace flashattn::gpu::amd {

// Operands B, with the channels in the order in which KeyTile gives those of the keys.
template <int kChannels>
struct Queries {
  static constexpr int kPairs = kChannels / 32;

  Words<4> pairs[kPairs];

  // The lane has eight channels from here on in the first pair, and in each further one 32 more.
  FA_DEVICE static int first_channel() { return 8 * lane_group(); }

  // Channels past `channels` become zeros.
  FA_DEVICE void load(const uint16_t* row, int channels) {
    const int first = first_channel();
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      pairs[pair] = 0;
      if (first + 32 * pair < channels) {
        pairs[pair] = *reinterpret_cast<const Words<4>*>(row + first + 32 * pair);
      }
    }
  }

  FA_DEVICE Operand operand(int i) const { return i % 2 == 0 ? pairs[i / 2].lo : pairs[i / 2].hi; }

  FA_DEVICE void set_operand(int i, Operand x) {
    pairs[i / 2][i % 2 * 2] = x[0];
    pairs[i / 2][i % 2 * 2 + 1] = x[1];
  }

  // Adds to the products of the lane's query and its four keys.
  template <Type kType>
  FA_DEVICE void multiply_keys(int pair, Words<4> keys, Quad& products) const {
    products = multiply<kType>(keys.lo, pairs[pair].lo, products);
    products = multiply<kType>(keys.hi, pairs[pair].hi, products);
  }
};

// The weighted sums of values. A lane has a quarter of its query's channels.
template <int kChannels>
class Output {
 public:
  static constexpr int kPairs = kChannels / 32;

  // `values` are KeyFragment::transposed(pair).
  template <Type kType>
  FA_DEVICE void add(int pair, Words<4> values, Operand weights) {
    sums_[2 * pair] = multiply<kType>(values.lo, weights, sums_[2 * pair]);
    sums_[2 * pair + 1] = multiply<kType>(values.hi, weights, sums_[2 * pair + 1]);
  }

  // After the first few steps, most leave every row's factor at 1.
  FA_DEVICE void rescale(float factor) {
    if (!any_lane(factor != 1)) return;
#pragma unroll
    for (Quad& sum : sums_) sum *= factor;
  }

  // Calls use(channel, the sums of four channels from there on) for the lane's below `channels`.
  template <class Use>
  FA_DEVICE void for_each_quad(int channels, const Use& use) const {
    constexpr int kPiece = Panels<kChannels>::kPiece;
    const int first = 4 * lane_group();
#pragma unroll
    for (int panel = 0; panel < Panels<kChannels>::kCount; ++panel) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int channel = (panel * kSide + first + e) * kPiece;
        if (channel >= channels) continue;
#pragma unroll
        for (int i = 0; i < kPiece; i += 4) {
          const Quad* four = &sums_[panel * kPiece + i];
          use(channel + i, Quad{four[0][e], four[1][e], four[2][e], four[3][e]});
        }
      }
    }
  }

 private:
  Quad sums_[kChannels / kSide] = {};
};

}  // namespace flashattn::gpu::amd
