// The body of a test program.
#pragma once

#include <cstdio>
#include <initializer_list>

#include "tests/unit/check.h"

namespace flashattn::test {

inline bool passes(const Test& test) {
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

// Returns the program's exit status.
inline int run(std::initializer_list<std::vector<Test>> lists) {
  bool all_pass = true;
  for (const std::vector<Test>& tests : lists) {
    for (const Test& test : tests) all_pass &= passes(test);
  }
  return all_pass ? 0 : 1;
}

}  // namespace flashattn::test
