// Shows that racecheck reports hand-offs which are correct. One warp fills a buffer and another
// reads it, round after round, with an mbarrier for each direction. A warp ends its part with
// __syncwarp, which orders its lanes' accesses before whatever any of them does next. If all lanes
// then arrive, racecheck is silent. If one arrives for them, it reports the other lanes' accesses.
//
//   compute-sanitizer --tool racecheck hand_offs one
//   compute-sanitizer --tool racecheck hand_offs all
#include <cstdint>
#include <cstdio>
#include <string_view>

namespace {

constexpr int kLanes = 32;
constexpr uint32_t kRounds = 64;

enum class Write { kStore, kCopy, kBulkCopy };  // st.shared, cp.async, cp.async.bulk
enum class Read { kLoad, kMatrix };             // ld.shared, ldmatrix

__device__ uint4 rows[kRounds][kLanes];
__managed__ int wrong_values;

__device__ uint32_t address(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

__device__ void arrive(uint64_t& barrier, int arrivals) {
  __syncwarp();
  if (static_cast<int>(threadIdx.x) % kLanes >= arrivals) return;
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address(&barrier)) : "memory");
}

__device__ void await(uint64_t& barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred over;\n"
      "again: mbarrier.try_wait.parity.shared.b64 over, [%0], %1;\n"
      "@!over bra again; }"
      :
      : "r"(address(&barrier)), "r"(parity)
      : "memory");
}

template <Write kWrite>
__device__ void write(uint4& to, const uint4& from, uint64_t& full) {
  if (kWrite == Write::kStore) {
    to = from;
  } else if (kWrite == Write::kCopy) {
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16; cp.async.mbarrier.arrive.shared.b64 [%2];"
        :
        : "r"(address(&to)), "l"(&from), "r"(address(&full))
        : "memory");
  } else {
    asm volatile(
        "mbarrier.expect_tx.shared.b64 [%2], 16;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];"
        :
        : "r"(address(&to)), "l"(&from), "r"(address(&full))
        : "memory");
  }
}

template <Read kRead>
__device__ uint32_t read(const uint4& row) {
  if (kRead == Read::kLoad) return row.x;
  uint32_t word;
  asm volatile(
      "{ .reg .b32 b, c, d; ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, b, c, d}, [%1]; }"
      : "=r"(word)
      : "r"(address(&row))
      : "memory");
  return word;
}

__global__ void number_rows() {
  rows[blockIdx.x][threadIdx.x] = {blockIdx.x, blockIdx.x, blockIdx.x, blockIdx.x};
}

template <Write kWrite, Read kRead>
__global__ void hand_off(int arrivals) {
  __shared__ uint4 buffer[kLanes];
  __shared__ uint64_t full, empty;
  if (threadIdx.x < 2) {
    const uint32_t barrier = address(threadIdx.x == 0 ? &full : &empty);
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();
  const unsigned lane = threadIdx.x % kLanes;
#pragma unroll 1
  for (uint32_t round = 0; round < kRounds; ++round) {
    if (threadIdx.x < kLanes) {
      await(empty, round % 2 ^ 1);
      write<kWrite>(buffer[lane], rows[round][lane], full);
      arrive(full, arrivals);
    } else {
      await(full, round % 2);
      if (read<kRead>(buffer[lane]) != round) atomicAdd(&wrong_values, 1);
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      arrive(empty, arrivals);
    }
  }
}

template <Write... kWrites>
void launch_each(int arrivals) {
  ((hand_off<kWrites, Read::kLoad><<<1, 2 * kLanes>>>(arrivals)), ...);
  ((hand_off<kWrites, Read::kMatrix><<<1, 2 * kLanes>>>(arrivals)), ...);
}

}  // namespace

int main(int count, char** arguments) {
  const std::string_view lanes = count == 2 ? arguments[1] : "";
  if (lanes != "one" && lanes != "all") {
    std::fputs("Usage: hand_offs one|all\n", stderr);
    return 2;
  }
  number_rows<<<kRounds, kLanes>>>();
  launch_each<Write::kStore, Write::kCopy, Write::kBulkCopy>(lanes == "all" ? kLanes : 1);
  cudaDeviceSynchronize();
  if (const cudaError_t error = cudaGetLastError(); error != cudaSuccess) {
    std::fprintf(stderr, "%s\n", cudaGetErrorString(error));
    return 1;
  }
  std::printf("%d wrong values\n", wrong_values);
  return wrong_values == 0 ? 0 : 1;
}
