// Which probabilities dropout keeps. Users rely on a seed giving the same mask on every back end
// and in every release, so nothing here may change.
#pragma once

#include "common/portability.h"

namespace flashattn {

// Philox4x32 with 7 rounds, the fewest with which its authors found it to pass BigCrush.
struct Philox {
  static constexpr int kRounds = 7;
  static constexpr uint32_t kMultiplier0 = 0xD2511F53;
  static constexpr uint32_t kMultiplier1 = 0xCD9E8D57;
  static constexpr uint32_t kKeyStep0 = 0x9E3779B9;
  static constexpr uint32_t kKeyStep1 = 0xBB67AE85;

  uint32_t words[4];

  // Turns a counter into random words.
  FA_INLINE Philox scrambled(uint64_t key) const {
    Philox x = *this;
    for (uint32_t round = 0; round < kRounds; ++round) {
      const uint64_t first = wide_product(kMultiplier0, x.words[0]);
      const uint64_t second = wide_product(kMultiplier1, x.words[2]);
      x = {{high(second) ^ x.words[1] ^ (low(key) + round * kKeyStep0), low(second),
            high(first) ^ x.words[3] ^ (high(key) + round * kKeyStep1), low(first)}};
    }
    return x;
  }

  FA_INLINE static uint32_t low(uint64_t x) { return static_cast<uint32_t>(x); }
  FA_INLINE static uint32_t high(uint64_t x) { return static_cast<uint32_t>(x >> 32); }
};

// Sets the random numbers of one head of one sequence apart from all others.
struct Nonce {
  uint32_t words[2];
};

// Each probability has a random 16-bit number. One draw gives eight of them: in a square of 16
// queries and 16 keys, those that one lane of a tensor core holds.
struct Dropout {
  static constexpr uint64_t kOffsetAdvance = 1;

  uint64_t seed;
  uint64_t offset;
  uint32_t threshold;  // numbers below it are dropped: the rate times 2^16, at most 2^16 - 1
  float gain;          // for what is kept: 1 / (1 - rate), and so 1 without dropout
  const uint32_t* device_offset = nullptr;  // optional; added to the offset

  FA_INLINE explicit operator bool() const { return gain != 1; }

  FA_INLINE Nonce nonce(int b, int head) const {
    const uint64_t sum = offset + (device_offset != nullptr ? *device_offset : 0);
    const Philox counter{{Philox::low(sum), Philox::high(sum), static_cast<uint32_t>(b),
                          static_cast<uint32_t>(head)}};
    const Philox x = counter.scrambled(seed);
    return {{x.words[0], x.words[1]}};
  }

  // The draw that holds the number of a query and a key, both counted from their sequence's first.
  FA_INLINE Philox draw(Nonce nonce, uint32_t query, uint32_t key) const {
    return Philox{
        {query / 16 * 8 + query % 8, nonce.words[0], key / 16 * 4 + key % 8 / 2, nonce.words[1]}}
        .scrambled(seed);
  }

  FA_INLINE bool keeps(Nonce nonce, uint32_t query, uint32_t key) const {
    const Philox x = draw(nonce, query, key);
    const bool later_query = query % 16 >= 8;
    const uint32_t word = key % 16 < 8 ? (later_query ? x.words[1] : x.words[0])
                                       : (later_query ? x.words[3] : x.words[2]);
    return (key % 2 == 0 ? word & 0xFFFF : word >> 16) >= threshold;
  }
};

}  // namespace flashattn
