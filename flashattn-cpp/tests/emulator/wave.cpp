#include "tests/emulator/wave.h"

#include <immintrin.h>

#include "common/portability.h"
#include "tests/emulator/grid.h"

namespace flashattn::emulator {
namespace {

constexpr int kSide = 16;  // of MFMA's matrices

void broadcast(Wave& wave, Quad result) {
  for (Fiber& lane : wave.lanes) lane.result = result;
}

// A lane that has returned gives 0, as on the GPU.
void permute(Wave& wave) {
  for (int lane = 0; lane < kWaveLanes; ++lane) {
    const uint32_t from = wave.operands[lane][1] / 4 % kWaveLanes;
    wave.lanes[lane].result = Quad{(wave.active >> from & 1) != 0 ? wave.operands[from][0] : 0};
  }
}

void ballot(Wave& wave) {
  uint64_t mask = 0;
  for (int lane = 0; lane < kWaveLanes; ++lane) mask |= uint64_t{wave.operands[lane][0]} << lane;
  mask &= wave.active;
  broadcast(wave, Quad{static_cast<uint32_t>(mask), static_cast<uint32_t>(mask >> 32)});
}

__m256 widened(Operation operation, Quad eight) {
  const auto bits = bit_cast<__m128i>(eight);
  if (operation == Operation::kMfmaFp16) return _mm256_cvtph_ps(bits);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

// D = A B + C. Lane 16 g + n holds A[n][4 g + e], B[4 g + e][n], and C and D [4 g + e][n], e < 4.
void mfma(Operation operation, Wave& wave) {
  if (wave.active != ~uint64_t{0}) stop(hip::kLaunchFailure, "MFMA after some lanes have returned");
  alignas(32) float a_column[kSide][kSide];
  alignas(32) float b_column[kSide][kSide];
  for (int first = 0; first < kWaveLanes; first += 4) {
    const int n = first % kSide;
    const int k = first / kSide * 4;
    __m128 a[4];
    for (int i = 0; i < 4; ++i) {
      const __m256 both = widened(operation, wave.operands[first + i]);
      a[i] = _mm256_castps256_ps128(both);
      _mm_store_ps(&b_column[n + i][k], _mm256_extractf128_ps(both, 1));
    }
    _MM_TRANSPOSE4_PS(a[0], a[1], a[2], a[3]);
    for (int e = 0; e < 4; ++e) _mm_store_ps(&a_column[k + e][n], a[e]);
  }
  constexpr int kColumns = 4;  // at a time, for enough independent sums
  for (int first = 0; first < kSide; first += kColumns) {
    __m256 d[kColumns][2];
    for (int j = 0; j < kColumns; ++j) {
      for (int half = 0; half < 2; ++half) {
        const int lane = 2 * kSide * half + first + j;
        d[j][half] = _mm256_set_m128(bit_cast<__m128>(wave.sums[lane + kSide]),
                                     bit_cast<__m128>(wave.sums[lane]));
      }
    }
    for (int k = 0; k < kSide; ++k) {
      for (int j = 0; j < kColumns; ++j) {
        const __m256 b = _mm256_set1_ps(b_column[first + j][k]);
        d[j][0] = _mm256_fmadd_ps(_mm256_load_ps(&a_column[k][0]), b, d[j][0]);
        d[j][1] = _mm256_fmadd_ps(_mm256_load_ps(&a_column[k][8]), b, d[j][1]);
      }
    }
    for (int j = 0; j < kColumns; ++j) {
      for (int half = 0; half < 2; ++half) {
        const int lane = 2 * kSide * half + first + j;
        wave.lanes[lane].result = bit_cast<Quad>(_mm256_castps256_ps128(d[j][half]));
        wave.lanes[lane + kSide].result = bit_cast<Quad>(_mm256_extractf128_ps(d[j][half], 1));
      }
    }
  }
}

}  // namespace

void execute(Operation operation, Wave& wave) {
  switch (operation) {
    case Operation::kPermute:
      return permute(wave);
    case Operation::kFirstLane:
      return broadcast(wave, wave.operands[__builtin_ctzll(wave.active)]);
    case Operation::kBallot:
      return ballot(wave);
    case Operation::kMfmaFp16:
    case Operation::kMfmaBf16:
      return mfma(operation, wave);
    default:
      return;
  }
}

}  // namespace flashattn::emulator
