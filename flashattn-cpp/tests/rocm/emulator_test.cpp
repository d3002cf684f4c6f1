// The emulator finds what it promises to find, and refuses what HIP refuses.
#include <algorithm>
#include <numeric>

#include "gpu/amd/runtime.h"
#include "tests/rocm/faulty.h"
#include "tests/unit/check.h"

namespace flashattn::test {
namespace {

constexpr gpu::Grid kGrid{1, kFaultyThreads, kFaultyLdsBytes};

// A stream, and memory that is freed with it.
class Bench {
 public:
  Bench() { backend_.open(queue_); }
  Bench(const Bench&) = delete;
  Bench& operator=(const Bench&) = delete;
  ~Bench() {
    guarded(nullptr, [this] {
      for (void* address : allocations_) backend_.free(queue_, address);
      backend_.close(queue_);
    });
  }

  const Queue& queue() const { return queue_; }

  template <class Number>
  Number* upload(const std::vector<Number>& numbers) {
    const size_t bytes = numbers.size() * sizeof(Number);
    backend_.allocate(queue_, bytes, allocations_.emplace_back());
    backend_.upload(queue_, allocations_.back(), numbers.data(), bytes);
    return static_cast<Number*>(allocations_.back());
  }

  template <class Number>
  std::vector<Number> download(const Number* address, size_t count) const {
    std::vector<Number> numbers(count);
    backend_.download(queue_, numbers.data(), address, count * sizeof(Number));
    return numbers;
  }

 private:
  Backend backend_ = gpu::amd::runtime_backend();
  Queue queue_{};
  std::vector<void*> allocations_;
};

std::vector<int> counting() {
  std::vector<int> numbers(kFaultyThreads);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

std::vector<int> reversed(Mistake mistake, gpu::Grid grid = kGrid) {
  Bench bench;
  int* numbers = bench.upload(counting());
  launch_reversal(bench.queue(), grid, mistake, numbers);
  return bench.download(numbers, kFaultyThreads);
}

void expect_failure(const char* words, Mistake mistake, gpu::Grid grid = kGrid,
                    int32_t expected = FLASHATTN_DEVICE_LOST) {
  flashattn_error cause{};
  const int32_t status = guarded(&cause, [&] { reversed(mistake, grid); });
  CAPTURE(doctest::String(cause.message));
  REQUIRE(status == expected);
  REQUIRE(doctest::String(cause.message) == doctest::Contains(words));
}

FA_PROPERTY("a sound kernel runs", 8) {
  const std::vector<int> numbers = reversed(Mistake::kNone);
  REQUIRE(std::equal(numbers.rbegin(), numbers.rend(), counting().begin()));
}

TEST_CASE("LDS is poisoned") {
  reversed(Mistake::kNone);
  REQUIRE(reversed(Mistake::kUnwrittenLds) == std::vector<int>(kFaultyThreads, -1));
}

FA_PROPERTY("accesses are checked", 4) {
  expect_failure("reads 4 bytes at", Mistake::kReadPastGlobal);
  expect_failure("writes 4 bytes at", Mistake::kWriteBeforeGlobal);
  expect_failure("aligned to 4 bytes", Mistake::kMisaligned);
  expect_failure("LDS out of bounds", Mistake::kPastStaticLds);
  expect_failure("LDS out of bounds", Mistake::kPastDynamicLds);
}

// Each seed has its own order of waves.
FA_PROPERTY("missing barriers show", 16) {
  expect_failure("a barrier is missing", Mistake::kNoBarrierBeforeRead);
  expect_failure("a barrier is missing", Mistake::kNoBarrierBeforeWrite);
}

FA_PROPERTY("divergence shows", 8) {
  expect_failure("the lanes of a wave diverge", Mistake::kDivergentShuffle);
  expect_failure("the waves of a block diverge", Mistake::kDivergentBarrier);
}

TEST_CASE("no kernel ends or hangs the process") {
  expect_failure("divides an integer by 0", Mistake::kDivisionByZero);
  expect_failure("work limit", Mistake::kEndless);
}

TEST_CASE("launches are checked") {
  constexpr int kMostDynamic = gpu::amd::kLdsBytes - kFaultyLdsBytes;
  reversed(Mistake::kNone, {1, kFaultyThreads, kMostDynamic});
  expect_failure("64 KiB", Mistake::kNone, {1, kFaultyThreads, kMostDynamic + 1},
                 FLASHATTN_FAILURE);
  expect_failure("launch bounds", Mistake::kNone, {1, 2 * kFaultyThreads});
  expect_failure("a grid has", Mistake::kNone, {0, kFaultyThreads}, FLASHATTN_FAILURE);
  expect_failure("under 2^32 threads", Mistake::kNone, {1 << 25, kFaultyThreads},
                 FLASHATTN_FAILURE);
}

FA_PROPERTY("MFMA multiplies matrices", 8) {
  constexpr size_t kSide = 16;
  const auto matrix = [&random] {
    std::vector<float> numbers(kSide * kSide);
    for (float& x : numbers) x = static_cast<float>(random.between(-100, 100));
    return numbers;
  };
  const std::vector<float> a = matrix();
  const std::vector<float> b = matrix();
  std::vector<float> d = matrix();
  Bench bench;
  float* result = bench.upload(d);
  launch_product(bench.queue(), random.one_in(2) ? Type::kBf16 : Type::kFp16, bench.upload(a),
                 bench.upload(b), result);
  for (size_t i = 0; i < d.size(); ++i) {
    for (size_t k = 0; k < kSide; ++k) d[i] += a[i / kSide * kSide + k] * b[k * kSide + i % kSide];
  }
  REQUIRE(bench.download(result, d.size()) == d);
}

}  // namespace
}  // namespace flashattn::test
