// Dropout's mask over a fragment.
#pragma once

#include "gpu/nvidia/scores.cuh"

namespace flashattn::gpu::nvidia {

// Calls use(i, whether x[i] is kept) for each of the lane's elements of a fragment. Its first row
// and first column are multiples of 16.
template <Across kAcross, int kColumns, class Use>
FA_DEVICE void for_each_draw(const Dropout& dropout, Nonce nonce, int first_row, int first_column,
                             const Use& use) {
  const uint32_t threshold = dropout.threshold << 16;
  const uint32_t lane = lane_index();
#pragma unroll
  for (int square = 0; square < kColumns / 16; ++square) {
    const uint32_t row = first_row & ~15U;
    const uint32_t column = (first_column & ~15U) + 16 * square;
    const Philox draw = kAcross == Across::kKeys
                            ? dropout.draw(nonce, row + lane / 4, column + lane % 4 * 2)
                            : dropout.draw(nonce, column + lane / 4, row + lane % 4 * 2);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      uint32_t numbers = draw.words[pair];
      if constexpr (kAcross == Across::kQueries) {
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                     : "=r"(numbers)
                     : "r"(draw.words[pair % 2 * 2 + pair / 2]));
      }
      use(8 * square + 2 * pair, numbers << 16 >= threshold);
      use(8 * square + 2 * pair + 1, numbers >= threshold);
    }
  }
}

// Zeroes the weights that are dropped. The gain is left for the output.
template <int kColumns>
FA_DEVICE void drop_weights(Fragment<kColumns>& weights, const Dropout& dropout, Nonce nonce,
                            int first_query, int first_key) {
  for_each_draw<Across::kKeys, kColumns>(
      dropout, nonce, first_query, first_key,
      [&](int i, bool kept) { weights.x[i] = kept ? weights.x[i] : 0.0F; });
}

}  // namespace flashattn::gpu::nvidia
