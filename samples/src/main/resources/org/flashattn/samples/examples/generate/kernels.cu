// What a Llama needs on a GPU besides cuBLAS and attention; Arithmetic.java says what each does.
// NVRTC compiles this with NUMBER as Bf16 or float. blockIdx.y is the token, and sums are in fp32.

// cuda_bf16.h would need CUDA's headers at run time.
class Bf16 {
 public:
  Bf16() = default;
  __device__ Bf16(float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits_) : "f"(value)); }
  __device__ operator float() const { return __uint_as_float(unsigned{bits_} << 16); }

 private:
  unsigned short bits_;
};

using Number = NUMBER;

constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;

// From Hopper on, a kernel starts before the one ahead of it has ended, and has to wait here.
__device__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

template <class T, class Combine>
__device__ T warp_reduce(T value, Combine combine) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

// Every thread gets the result. A block is whole warps, and combining with 0 changes nothing.
template <class T, class Combine>
__device__ T block_reduce(T value, Combine combine) {
  __shared__ T of_warp[kWarp];
  const int lane = threadIdx.x % kWarp;
  value = warp_reduce(value, combine);
  if (lane == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / kWarp ? of_warp[lane] : T{0}, combine);
}

__device__ float block_sum(float term) {
  return block_reduce(term, [](float a, float b) { return a + b; });
}

// What a thread loads at once.
constexpr int kChunkNumbers = 16 / sizeof(Number);
struct alignas(16) Chunk {
  Number numbers[kChunkNumbers];
};

// For one token, with a block for each output. Weights do not depend on the kernel ahead, so the
// first ones are on their way while that ends.
extern "C" __global__ void multiply(const Chunk* x, const Chunk* weight, int chunks, float keep,
                                    Number* y) {
  constexpr int kInFlight = 4;
  weight += size_t{blockIdx.x} * chunks;
  float sum = 0;
  for (int first = threadIdx.x; first < chunks; first += kInFlight * blockDim.x) {
    Chunk weights[kInFlight];
    for (int n = 0, i = first; n < kInFlight; ++n, i += blockDim.x) {
      weights[n] = i < chunks ? weight[i] : Chunk{};
    }
    wait_for_inputs();
    for (int n = 0, i = first; n < kInFlight; ++n, i += blockDim.x) {
      const Chunk inputs = i < chunks ? x[i] : Chunk{};
      for (int j = 0; j < kChunkNumbers; ++j) sum += inputs.numbers[j] * weights[n].numbers[j];
    }
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) y[blockIdx.x] = keep == 0 ? sum : sum + keep * y[blockIdx.x];
}

// A block for each run of `length` channels.
extern "C" __global__ void normalise(const Number* x, int x_stride, const Number* gain, int length,
                                     float epsilon, Number* y, int y_stride) {
  x += blockIdx.y * x_stride + blockIdx.x * length;
  y += blockIdx.y * y_stride + blockIdx.x * length;
  wait_for_inputs();
  float squares = 0;
  for (int i = threadIdx.x; i < length; i += blockDim.x) squares += x[i] * x[i];
  const float scale = rsqrtf(block_sum(squares) / length + epsilon);
  for (int i = threadIdx.x; i < length; i += blockDim.x) y[i] = x[i] * scale * gain[i];
}

extern "C" __global__ void embed(const int* tokens, const Number* table, Number* y, int width) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  y += blockIdx.y * width;
  wait_for_inputs();
  const size_t token = max(tokens[blockIdx.y], 0);
  if (i < width) y[i] = table[token * width + i];
}

extern "C" __global__ void add(const Number* bias, Number* y, int width) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  y += blockIdx.y * width;
  wait_for_inputs();
  if (i < width) y[i] = y[i] + bias[i];
}

extern "C" __global__ void gate(const Number* x, Number* y, int width) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  x += blockIdx.y * 2 * width;
  y += blockIdx.y * width;
  wait_for_inputs();
  if (i < width) y[i] = x[i] / (1 + expf(-x[i])) * x[width + i];
}

// One block of kMaxThreads finds the greatest key: a logit's bits, in the order of the numbers,
// above the complement of its token. That of a logit that is not finite beats all, and has the
// token -1.
extern "C" __global__ void likeliest(const float* logits, int count, int* token) {
  using Key = unsigned long long;
  wait_for_inputs();
  Key best = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += kMaxThreads) {
    const float logit = logits[i] + 0.0f;  // -0 becomes 0
    const unsigned bits = __float_as_uint(logit);
    const Key order = logit < 0 ? ~bits : bits | 0x80000000u;
    best = max(best, isfinite(logit) ? order << 32 | ~unsigned(i) : ~Key{0} << 32);
  }
  best = block_reduce(best, [](Key a, Key b) { return max(a, b); });
  if (threadIdx.x == 0) *token = ~unsigned(best);
}
