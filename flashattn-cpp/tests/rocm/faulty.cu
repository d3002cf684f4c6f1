#include "gpu/amd/mfma/matrix.cuh"
#include "gpu/device/launch.cuh"
#include "tests/rocm/faulty.h"

namespace flashattn::test {
namespace {

using namespace gpu;
using namespace gpu::amd;

__global__ void __launch_bounds__(kFaultyThreads) reversal_kernel(Mistake mistake, int* numbers) {
  __shared__ int fixed[kFaultyThreads];
  int* dynamic = dynamic_shared<int>();
  const auto thread = static_cast<int>(threadIdx.x);
  const auto made = [mistake](Mistake which) { return mistake == which ? 1 : 0; };

  int x = numbers[thread + made(Mistake::kReadPastGlobal)];
  if (made(Mistake::kMisaligned))
    x += *reinterpret_cast<int*>(reinterpret_cast<char*>(numbers) + 1);
  if (made(Mistake::kDivisionByZero)) x /= thread;
  while (made(Mistake::kEndless) && load_past_l1(reinterpret_cast<uint32_t*>(numbers)) != 12345) {
  }
  if (made(Mistake::kDivergentShuffle) && thread % 2 == 0) x = shuffle_xor(x, 2);
  if (made(Mistake::kDivergentBarrier) && thread < kLanes) __syncthreads();

  if (!made(Mistake::kUnwrittenLds)) fixed[thread + made(Mistake::kPastStaticLds)] = x;
  if (!made(Mistake::kNoBarrierBeforeRead)) __syncthreads();
  dynamic[thread + made(Mistake::kPastDynamicLds)] = fixed[kFaultyThreads - 1 - thread];
  if (!made(Mistake::kNoBarrierBeforeWrite)) __syncthreads();
  fixed[thread] = 0;
  numbers[thread - made(Mistake::kWriteBeforeGlobal)] = dynamic[thread];
}

template <Type kType>
__global__ void __launch_bounds__(kLanes) product_kernel(const float* a, const float* b, float* d) {
  const int n = lane_column();
  const int first = 4 * lane_group();
  Quad of_a;
  Quad of_b;
  Quad sums;
  for (int e = 0; e < 4; ++e) {
    of_a[e] = a[n * kSide + first + e];
    of_b[e] = b[(first + e) * kSide + n];
    sums[e] = d[(first + e) * kSide + n];
  }
  sums = multiply<kType>(pack_quad<kType>(of_a), pack_quad<kType>(of_b), sums);
  for (int e = 0; e < 4; ++e) d[(first + e) * kSide + n] = sums[e];
}

}  // namespace

void launch_reversal(const Queue& queue, Grid grid, Mistake mistake, int* numbers) {
  launch<reversal_kernel>(queue, grid, mistake, numbers);
}

void launch_product(const Queue& queue, Type type, const float* a, const float* b, float* d) {
  if (type == Type::kBf16) return launch<product_kernel<Type::kBf16>>(queue, {1, kLanes}, a, b, d);
  launch<product_kernel<Type::kFp16>>(queue, {1, kLanes}, a, b, d);
}

}  // namespace flashattn::test
