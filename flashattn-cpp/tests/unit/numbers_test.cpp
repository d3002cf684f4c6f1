#include <algorithm>

#include "tests/unit/check.h"

namespace flashattn::test {
namespace {

FA_PROPERTY("Divisor is exact", 20000) {
  const auto value = static_cast<int>(random.of_any_size(31));
  const Divisor divisor(value);
  const int multiple = random.between(1, INT32_MAX / value) * value;
  const int last_multiple = INT32_MAX / value * value;
  for (const int x : {0, value - 1, value, multiple - 1, multiple, last_multiple - 1, last_multiple,
                      INT32_MAX, random.between(0, INT32_MAX)}) {
    REQUIRE(x / divisor == x / value);
    REQUIRE(x % divisor == x % value);
    if (x <= INT32_MAX - value) REQUIRE(ceil_div(x, divisor) == ceil_div(x, value));
  }
}

// The vectors that Philox's authors publish with Random123, for philox4x32 with 7 rounds.
TEST_CASE("Philox gives the known answers") {
  const auto check = [](Philox counter, uint64_t key, Philox expected) {
    const Philox x = counter.scrambled(key);
    REQUIRE(std::equal(x.words, x.words + 4, expected.words));
  };
  check({{0, 0, 0, 0}}, 0, {{0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48}});
  check({{UINT32_MAX, UINT32_MAX, UINT32_MAX, UINT32_MAX}}, UINT64_MAX,
        {{0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662}});
  check({{0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344}}, 0x299F31D0A4093822,
        {{0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A}});
}

// Tensor-core kernels make one draw for a lane, and take its halves in the order of their
// registers.
FA_PROPERTY("a draw serves one lane", 100) {
  const Dropout dropout{static_cast<uint64_t>(random.of_any_size(62)),
                        static_cast<uint64_t>(random.of_any_size(62)), 1U << 15, 2};
  const Nonce nonce = dropout.nonce(random.between(0, kMaxTokens), random.between(0, kMaxHeads));
  const int first_query = random.between(0, kMaxTokens / 16) * 16;
  const int first_key = random.between(0, kMaxTokens / 16) * 16;
  for (int lane = 0; lane < 32; ++lane) {
    const int query = first_query + lane / 4;
    const int key = first_key + lane % 4 * 2;
    const Philox draw = dropout.draw(nonce, query, key);
    for (int half = 0; half < 8; ++half) {
      const uint32_t number = (draw.words[half / 2] >> (half % 2 * 16)) & 0xFFFF;
      REQUIRE(dropout.keeps(nonce, query + half / 2 % 2 * 8, key + half / 4 * 8 + half % 2) ==
              (number >= dropout.threshold));
    }
  }
}

}  // namespace
}  // namespace flashattn::test
