#include "tests/unit/run.h"

int main() {
  using namespace flashattn::test;
  return run({latent_tests(), numbers_tests(), sequence_tests(), split_tests(), tiling_tests()});
}
