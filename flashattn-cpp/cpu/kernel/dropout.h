// The random numbers of common/dropout.h, for a vector of queries at once.
#pragma once

#include "common/dropout.h"
#include "cpu/kernel/vector.h"

namespace flashattn::cpu::FA_TARGET {

// Each lane is one query of some head. `drops` sets all bits of the lanes that are dropped.
class DropoutRng {
 public:
  FA_INLINE void assign(int lane, Nonce nonce, int query) {
    query_[lane] = query;
    nonce_[0][lane] = nonce.words[0];
    nonce_[1][lane] = nonce.words[1];
  }

  // A different key in each lane.
  FA_INLINE Words drops(const Dropout& dropout, Words key) const {
    const Numbers numbers = draw(dropout, key / 16 * 4 + key % 8 / 2);
    const Words word = key % 16 < 8 ? numbers.early : numbers.late;
    return is_dropped(dropout, key % 2 == 0 ? word & 0xFFFF : word >> 16);
  }

  // The 16 keys from `first_key`, a multiple of 16, in all lanes.
  FA_INLINE void drops(const Dropout& dropout, int first_key, Words (&dropped)[16]) const {
    for (ptrdiff_t pair = 0; pair < 4; ++pair) {
      const Numbers numbers = draw(dropout, Words{} + static_cast<uint32_t>(first_key / 4 + pair));
      dropped[2 * pair] = is_dropped(dropout, numbers.early & 0xFFFF);
      dropped[2 * pair + 1] = is_dropped(dropout, numbers.early >> 16);
      dropped[2 * pair + 8] = is_dropped(dropout, numbers.late & 0xFFFF);
      dropped[2 * pair + 9] = is_dropped(dropout, numbers.late >> 16);
    }
  }

 private:
  using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));

  // The query's half of a Philox draw: two of the first 8 keys of 16, and two of the last 8.
  struct Numbers {
    Words early;
    Words late;
  };

  static FA_INLINE Words is_dropped(const Dropout& dropout, Words number) {
    return cast<Words>(cast<Integers>(number) < static_cast<int32_t>(dropout.threshold));
  }

  // Multiplies the low half of each lane.
  static FA_INLINE Longs times(Longs x, uint32_t factor) {
#if FA_LANES == 16
    return cast<Longs>(_mm512_maskz_mul_epu32(0xFF, cast<__m512i>(x), _mm512_set1_epi64(factor)));
#elif FA_LANES == 8
    return cast<Longs>(_mm256_mul_epu32(cast<__m256i>(x), _mm256_set1_epi64x(factor)));
#elif defined(FA_NEON)
    return cast<Longs>(vmull_n_u32(vmovn_u64(cast<uint64x2_t>(x)), factor));
#else
    return (x & UINT32_MAX) * factor;
#endif
  }

  // Philox::scrambled, on the low half of each lane. The high halves are ignored.
  static FA_INLINE void scramble(Longs (&x)[4], uint64_t key) {
    FA_UNROLL
    for (uint32_t round = 0; round < Philox::kRounds; ++round) {
      const Longs first = times(x[0], Philox::kMultiplier0);
      const Longs second = times(x[2], Philox::kMultiplier1);
      x[0] = (second >> 32) ^ x[1] ^ (Philox::low(key) + round * Philox::kKeyStep0);
      x[1] = second;
      x[2] = (first >> 32) ^ x[3] ^ (Philox::high(key) + round * Philox::kKeyStep1);
      x[3] = first;
    }
  }

  FA_INLINE Numbers draw(const Dropout& dropout, Words key_counter) const {
    const Words counter[] = {query_ / 16 * 8 + query_ % 8, nonce_[0], key_counter, nonce_[1]};
    Longs even[4];
    Longs odd[4];
    FA_UNROLL
    for (int i = 0; i < 4; ++i) {
      even[i] = cast<Longs>(counter[i]);
      odd[i] = even[i] >> 32;
    }
    scramble(even, dropout.seed);
    scramble(odd, dropout.seed);
    const auto word = [&](int i) FA_INLINE_LAMBDA {
      return cast<Words>((even[i] & UINT32_MAX) | (odd[i] << 32));
    };
    const Integers is_early_query = (query_ & 8) == 0;
    return {is_early_query ? word(0) : word(1), is_early_query ? word(2) : word(3)};
  }

  Words query_;
  Words nonce_[2];
};

}  // namespace flashattn::cpu::FA_TARGET
