// A test is a function that is run many times, each with a seed of its own.
#pragma once

#include <random>
#include <vector>

#include "common/error.h"
#include "common/sequence.h"

// Ends the test unless `condition` holds.
#define FA_CHECK(condition) FA_REQUIRE(condition, "%s:%d: %s", __FILE__, __LINE__, #condition)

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

struct Test {
  const char* name;
  int seeds;
  void (*run)(Random&);
};

std::vector<Test> latent_tests();
std::vector<Test> numbers_tests();
std::vector<Test> sequence_tests();
std::vector<Test> split_tests();
std::vector<Test> tiling_tests();

// One dense sequence under a random band, diagonal and chunk. Their edges often cross it.
Attention random_call(Random& random, int q_len, int k_len);

// Whether a query of that call sees a key, by the definition.
bool sees(const Attention& a, int query, int key);

}  // namespace flashattn::test
