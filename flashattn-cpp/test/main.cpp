#include <cstdio>

#include "test/check.h"

namespace flashattn::test {
namespace {

bool passes(const Test& test) {
  for (int seed = 0; seed < test.seeds; ++seed) {
    flashattn_error cause;
    Random random(seed);
    if (guarded(&cause, [&] { test.run(random); }) != FLASHATTN_OK) {
      std::printf("FAILED %s, with seed %d: %s\n", test.name, seed, cause.message);
      return false;
    }
  }
  std::printf("passed %s\n", test.name);
  return true;
}

}  // namespace
}  // namespace flashattn::test

int main() {
  using namespace flashattn::test;
  bool all_pass = true;
  for (const auto& tests :
       {latent_tests(), numbers_tests(), sequence_tests(), split_tests(), tiling_tests()}) {
    for (const Test& test : tests) all_pass &= passes(test);
  }
  return all_pass ? 0 : 1;
}
