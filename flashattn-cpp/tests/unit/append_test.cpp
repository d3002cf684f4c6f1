// The CPU's vectorised append against the scalar one of common/append.h, which the GPUs run.
#include "common/append.h"

#include <cmath>

#include "cpu/backend.h"
#include "cpu/float_mode.h"
#include "cpu/processor.h"
#include "tests/unit/check.h"

namespace flashattn::test {
namespace {

constexpr int kHeads = 2;
constexpr int kRoom = 2 * Mla656::kBytes;  // for each head, in elements

// A Team of one thread.
struct Alone {
  static int rank() { return 0; }
  static int size() { return 1; }
  static float max(float x) { return x; }
};

// An append of one token, and all of its memory. A seed gives the same one each time.
class Token {
 public:
  explicit Token(int seed) : random_(seed) {
    constexpr Type kCaches[] = {Type::kFp32, Type::kFp16,  Type::kBf16,
                                Type::kInt8, Type::kUint8, Type::kUint4x2,
                                Type::kE4m3, Type::kE5m2,  Type::kMla656};
    const Type cache = kCaches[random_.between(0, 8)];
    const Type fresh = kCaches[random_.between(0, 2)];
    const int channels = cache == Type::kMla656 ? Mla656::kChannels : 2 * random_.between(1, 100);
    const int pairs = random_.between(0, channels / 2);
    a.rotary = {table(),          table(), 1, pairs, random_.between(0, channels - 2 * pairs),
                random_.one_in(2)};
    a.k = {numbers(fresh, -8, 8), numbers(Type::kFp32, 0, 1), {}, channels};
    a.k.cache.type = cache;
    a.k_heads = kHeads;
    a.q = numbers(fresh, -8, 8);
    a.q_heads = pairs > 0 ? kHeads : 0;
    a.faults = &faults_;
    if (fresh == Type::kBf16 && cache == Type::kBf16) {
      spoil(a.q);
      spoil(a.k.fresh);
    }
    if (!is_quantised(cache) || cache == Type::kMla656) return;
    a.dynamic_scales = random_.one_in(2);
    a.k.quantisation.scales = numbers(Type::kFp32, 0, 0.1F);
    if (a.dynamic_scales || random_.one_in(2)) a.k.quantisation.scales.channel_stride = 0;
    if (random_.one_in(2)) a.k.quantisation.zeros = numbers(Type::kFp32, 0, 15);
  }

  Append a{};
  std::vector<std::vector<uint32_t>> memory;

 private:
  // Finite numbers, of which a few are zero or far smaller than the rest.
  Rows numbers(Type type, float least, float most) {
    void* const data = memory.emplace_back(size_t{kHeads} * kRoom).data();
    for (int i = 0; i < kHeads * kRoom; ++i) {
      const float x =
          least + (most - least) * 0x1p-24F * static_cast<float>(random_.between(0, 1 << 24));
      store_float(data, type, i, random_.one_in(20) ? std::ldexp(x, -random_.between(0, 160)) : x);
    }
    return {data, type, 0, 0, kRoom, random_.one_in(4) ? 2 : 1};
  }

  // Makes a few bf16 numbers infinite, or NaN with any payload.
  void spoil(const Rows& t) {
    for (int i = 0; i < kHeads * kRoom; ++i) {
      if (!random_.one_in(20)) continue;
      uint16_t& bits = static_cast<uint16_t*>(t.data)[i];
      bits = (random_.one_in(2) ? bits : bits & 0x8000U) | 0x7F80U;
    }
  }

  Matrix<const float> table() {
    const Rows t = numbers(Type::kFp32, -1, 1);
    return {static_cast<const float*>(t.data), 0, t.channel_stride};
  }

  Random random_;
  Faults faults_{};
};

TEST_CASE("each instruction set appends the bits that the scalar arithmetic gives") {
  const Addition addition{0, {0, 1}, 0};
  for (const char* set : {"portable", "neon", "avx2", "avx512", "avx512-bf16", "amx"}) {
    if (guarded(nullptr, [&] { cpu::set_instruction_set(set); }) != FLASHATTN_OK) continue;
    for (int seed = 0; seed < 900; ++seed) {
      CAPTURE(doctest::String(set));
      CAPTURE(seed);
      const Token scalar(seed);
      const Token vector(seed);
      const cpu::FloatMode mode;
      for (int row = 0; row < rows_per_token(scalar.a); ++row) {
        append_token_row(scalar.a, addition, 0, row, Alone{});
      }
      cpu::kernels().append(vector.a, addition, addition.tokens);
      REQUIRE((vector.memory == scalar.memory));
    }
  }
  cpu::set_instruction_set(nullptr);
}

}  // namespace
}  // namespace flashattn::test
