// It follows the pseudo-code of Intel's manual. The kernels' FloatMode already rounds as AMX does.
#include "tests/amx_model/model.h"

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "common/numbers.h"
#include "cpu/amx_support.h"

namespace flashattn::cpu {

// The variable stands for a system that refuses.
AmxSupport request_amx() {
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  return std::getenv("FLASHATTN_AMX_MODEL_REFUSES") != nullptr ? AmxSupport::kRefused
                                                               : AmxSupport::kGranted;
}

namespace tmm {
namespace {

constexpr int kRegisters = 8;
constexpr int kSide = 16;
constexpr int kRowBytes = 64;

using Square = uint32_t[kSide][kSide];

// A thread's. On the heap, as a preloaded library's thread-local data comes out of each stack.
thread_local Square* registers = nullptr;

void require(bool holds, const char* fault) {
  if (holds) return;
  (void)std::fprintf(stderr, "AMX model: %s\n", fault);
  std::abort();
}

Square& square(int number) {
  require(registers != nullptr, "a register is used without a configuration");
  require(0 <= number && number < kRegisters, "there is no such register");
  return registers[number];
}

float even_half(uint32_t word) { return bit_cast<float>(word << 16); }
float odd_half(uint32_t word) { return bit_cast<float>(word & 0xFFFF0000U); }

}  // namespace

void configure(const void* config) {
  require(registers == nullptr, "the thread's last configuration was not released");
  constexpr int kRowBytesAt = 16;
  constexpr int kRowsAt = 48;
  uint8_t squares[64] = {/*palette=*/1};
  for (int i = 0; i < kRegisters; ++i) {
    squares[kRowBytesAt + 2 * i] = kRowBytes;
    squares[kRowsAt + i] = kSide;
  }
  require(std::memcmp(config, squares, sizeof squares) == 0, "only whole squares are modelled");
  registers = new Square[kRegisters]{};
}

void release() {
  delete[] registers;
  registers = nullptr;
}

void zero(int to) { std::memset(square(to), 0, sizeof(Square)); }

void load(int to, const void* from, ptrdiff_t pitch) {
  for (int row = 0; row < kSide; ++row) {
    std::memcpy(square(to)[row], static_cast<const char*>(from) + row * pitch, kRowBytes);
  }
}

void store(int from, void* to, ptrdiff_t pitch) {
  for (int row = 0; row < kSide; ++row) {
    std::memcpy(static_cast<char*>(to) + row * pitch, square(from)[row], kRowBytes);
  }
}

// The products of even and of odd halves are summed apart, and only then added to the sums.
void multiply_add(int sums, int left, int right) {
  require(sums != left && sums != right && left != right, "a product's registers must differ");
  Square& c = square(sums);
  const Square& a = square(left);
  const Square& b = square(right);
  for (int m = 0; m < kSide; ++m) {
    float even[kSide] = {};
    float odd[kSide] = {};
    for (int k = 0; k < kSide; ++k) {
#pragma GCC unroll 1
      for (int n = 0; n < kSide; ++n) {
        even[n] += even_half(a[m][k]) * even_half(b[k][n]);
        odd[n] += odd_half(a[m][k]) * odd_half(b[k][n]);
      }
    }
    for (int n = 0; n < kSide; ++n) {
      c[m][n] = bit_cast<uint32_t>(bit_cast<float>(c[m][n]) + (even[n] + odd[n]));
    }
  }
}

__m512i round_to_bf16(__m512 high, __m512 low) {
  uint16_t halves[2 * kSide];
  for (int i = 0; i < kSide; ++i) {
    halves[i] = to_bf16(low[i]);
    halves[kSide + i] = to_bf16(high[i]);
  }
  return _mm512_loadu_si512(halves);
}

}  // namespace tmm
}  // namespace flashattn::cpu
