// Property tests on doctest, and the random calls that they draw.
#pragma once

#include <doctest/doctest.h>

#include <random>
#include <vector>

#include "common/error.h"
#include "common/sequence.h"

// Begins a test whose body runs once for each seed, and draws from `random`.
#define FA_PROPERTY(name, seeds) FA_PROPERTY_AS(DOCTEST_ANONYMOUS(property_), name, seeds)
#define FA_PROPERTY_AS(body, name, seeds)        \
  void body(::flashattn::test::Random& random);  \
  TEST_CASE(name) {                              \
    for (int seed = 0; seed < (seeds); ++seed) { \
      CAPTURE(seed);                             \
      ::flashattn::test::Random random(seed);    \
      body(random);                              \
    }                                            \
  }                                              \
  void body([[maybe_unused]] ::flashattn::test::Random& random)

namespace flashattn::test {

class Random {
 public:
  explicit Random(int seed) : engine_(seed) {}

  // Both ends are included.
  template <class T>
  T between(T least, T most) {
    return least + static_cast<T>(engine_() % (static_cast<uint64_t>(most - least) + 1));
  }

  bool one_in(int count) { return between(1, count) == 1; }

  // A number from 1 to 2^bits - 1, at any scale, and often next to a power of two.
  int64_t of_any_size(int bits) {
    const int64_t power = int64_t{1} << between(1, bits);
    return one_in(2) ? between<int64_t>(1, power - 1)
                     : clamped<int64_t>(power + between(-2, 1), 1, (int64_t{1} << bits) - 1);
  }

 private:
  std::mt19937_64 engine_;
};

// The message with which `action` refuses an argument.
template <class Action>
doctest::String refusal_of(const Action& action) {
  flashattn_error cause{};
  CHECK(guarded(&cause, action) == FLASHATTN_INVALID_ARGUMENT);
  return cause.message;
}

// One dense sequence under a random band, diagonal and chunk. Their edges often cross it.
Attention random_call(Random& random, int q_len, int k_len);

// Whether a query of that call sees a key, by the definition.
bool sees(const Attention& a, int query, int key);

}  // namespace flashattn::test
