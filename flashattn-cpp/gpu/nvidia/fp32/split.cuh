// fp32 numbers on the tensor cores for fp16. A row is divided by its "unit", the power of two that
// brings its largest number to the top of fp16's range, and is then split into a high and a low
// part. docs/kernels/fp32.md has the reasons and the accuracy.
#pragma once

#include "gpu/nvidia/tile.cuh"

namespace flashattn::gpu::nvidia::fp32 {

// The larger magnitude, or NaN if either is.
FA_DEVICE float larger_magnitude(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(fabsf(a)), "f"(fabsf(b)));
  return larger;
}

// Two neighbouring numbers, as pairs of fp16.
struct SplitPair {
  uint32_t high;
  uint32_t low;
};

class RowUnit {
 public:
  // Of a row that kWidth neighbouring lanes hold. The whole warp calls.
  template <int kWidth>
  FA_DEVICE static RowUnit across(float own_largest) {
    uint32_t exponent = greater(bit_cast<uint32_t>(own_largest) & kNotFinite, kTop + kOne);
#pragma unroll
    for (int step = 1; step < kWidth; step *= 2) {
      exponent = greater(exponent, shuffle_xor(exponent, step));
    }
    return RowUnit(exponent - kTop);
  }

  FA_DEVICE float size() const { return bit_cast<float>(bits_); }
  FA_DEVICE bool is_of_finite_row() const { return bits_ != kNotFinite - kTop; }

  FA_DEVICE SplitPair split(float first, float second) const {
    const auto inverse = bit_cast<float>(254 * kOne - bits_);
    const uint32_t high = pack<Type::kFp16>(first * inverse, second * inverse);
    return {high, pack<Type::kFp16>(fmaf(first, inverse, -unpack_fp16(high)),
                                    fmaf(second, inverse, -unpack_fp16(high >> 16)))};
  }

 private:
  // Values of fp32's exponent field. A row's largest number becomes at least 2^14.
  static constexpr uint32_t kOne = 1U << 23;
  static constexpr uint32_t kTop = 14 * kOne;
  static constexpr uint32_t kNotFinite = 255 * kOne;

  FA_DEVICE explicit RowUnit(uint32_t bits) : bits_(bits) {}

  uint32_t bits_;
};

// A row that is not finite is held as zeros with a unit of NaN, so that a weight of 0 can hide it.
template <int kRows, int kSize, int kThreads>
struct SplitTile {
  Tile<kRows, 2 * kSize> parts;  // each row's high parts, and then its low parts
  float units[kRows];
};

// One thread's part in filling a SplitTile: rows are copied in as they are, and then split in
// place. Eight lanes take a row, a quad of channels at a time, and the block takes all in a few
// passes.
template <int kRows, int kSize, int kThreads>
class Filler {
 public:
  FA_DEVICE explicit Filler(SplitTile<kRows, kSize, kThreads>& tile) : tile_(tile) {}

  // Starts to copy the given rows, of which there is one at least, each from address(row). The
  // others repeat the nearest of them. `type` is fp32, fp16 or bf16.
  template <class Address>
  FA_DEVICE void fetch(Type type, Range rows, int channels, const Address& address) {
    const int lane = static_cast<int>(thread_ % 8);
    const int own_row = static_cast<int>(row_of(lane % kPasses));
    const auto own =
        reinterpret_cast<uintptr_t>(address(clamped(own_row, rows.begin, rows.end - 1)));
    const int chunks = type == Type::kFp32 ? channels / 4 : channels / 8;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto* from =
          reinterpret_cast<const uint4*>(__shfl_sync(kAllLanes, own, pass, 8)) + lane;
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        if (2 * i >= kQuads && type != Type::kFp32) break;
        copy_async<16>(&copied(pass, i), from + 8 * i, 8 * i + lane < chunks);
      }
    }
  }

  // Likewise for some tokens of an fp32 tensor, of which row 0 is `first`.
  FA_DEVICE void fetch(const Rows& t, int b, int head, int first, Range rows, int channels) {
    fetch(Type::kFp32, rows, channels,
          [&](int row) { return t.row<const float>(b, first + row, head); });
  }

  // The thread's copies have landed. The tile then stands for `factor` times the rows.
  FA_DEVICE void split(float factor = 1, Type type = Type::kFp32) {
    sync_warp();
#pragma unroll 1
    for (int first = 0; first < kPasses; first += kAtOnce) {
      float4 quads[kAtOnce][kQuads];
      if (type == Type::kFp32) {
        read<Type::kFp32>(first, quads);
      } else if (type == Type::kBf16) {
        read<Type::kBf16>(first, quads);
      } else {
        read<Type::kFp16>(first, quads);
      }
      sync_warp();
      write(first, quads, factor);
    }
  }

 private:
  using Parts = Tile<kRows, 2 * kSize>;

  static constexpr int kDown = kThreads / 8;
  static constexpr int kPasses = kRows / kDown;
  static constexpr int kQuads = kSize / 32;
  // Passes whose rows differ in their swizzle, and those whose numbers are in registers together.
  static constexpr int kDistinct = greater(8 / kDown, 1);
  static constexpr int kAtOnce = clamped(kQuads > 4 ? 1 : kQuads > 2 ? 2 : 4, kDistinct, kPasses);
  static_assert(kRows % kDown == 0 && kPasses <= 8 && kPasses % kAtOnce == 0 && kSize % 32 == 0);

  // Half a warp writes two rows at once. Those that are four apart fall into different banks.
  FA_DEVICE unsigned row_of(unsigned pass) const {
    const auto reorder = [](unsigned i) { return i / 8 * 8 + i % 2 * 4 + i / 2 % 4; };
    return reorder(thread_ / 8 % kDown) + reorder(pass * kDown);
  }

  // What lies `chunks` past the lane's first Element in its row of a pass.
  template <class Element>
  FA_DEVICE Element& at(unsigned pass, int chunks) {
    const unsigned own = thread_ % 8 * sizeof(Element);
    const unsigned first = Parts::index(row_of(pass % kDistinct), own / 16) * 16 + own % 16;
    return *reinterpret_cast<Element*>(
        reinterpret_cast<uint8_t*>(tile_.parts.chunks) +
        offset_past<Parts>(first, pass / kDistinct * kDistinct * kDown, chunks));
  }

  // The lane's i-th quad of 32-bit numbers, and that of 16-bit ones.
  FA_DEVICE float4& copied(int pass, int i) { return at<float4>(pass, 8 * i); }
  FA_DEVICE uint2& halves(int pass, int i) { return at<uint2>(pass, 4 * i); }

  template <Type kType>
  FA_DEVICE void read(int first, float4 (&quads)[kAtOnce][kQuads]) {
#pragma unroll
    for (int pass = 0; pass < kAtOnce; ++pass) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        if constexpr (kType == Type::kFp32) {
          quads[pass][i] = copied(first + pass, i);
        } else {
          const uint2 x = halves(first + pass, i);
          quads[pass][i] = {unpack<kType>(x.x), unpack<kType>(x.x >> 16), unpack<kType>(x.y),
                            unpack<kType>(x.y >> 16)};
        }
      }
    }
  }

  FA_DEVICE void write(int first, const float4 (&quads)[kAtOnce][kQuads], float factor) {
    bool is_finite[kAtOnce];
    bool all_are_finite = true;
#pragma unroll
    for (int pass = 0; pass < kAtOnce; ++pass) {
      float largest = 0;
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const float4 x = quads[pass][i];
        const float of_quad =
            larger_magnitude(larger_magnitude(x.x, x.y), larger_magnitude(x.z, x.w));
        largest = i == 0 ? of_quad : larger_magnitude(largest, of_quad);
      }
      const RowUnit unit = RowUnit::across<8>(largest);
      is_finite[pass] = unit.is_of_finite_row();
      all_are_finite &= is_finite[pass];
      if (thread_ % 8 == 0)
        tile_.units[row_of(first + pass)] = is_finite[pass] ? unit.size() * factor : kNaN;
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const float4 x = quads[pass][i];
        const SplitPair front = unit.split(x.x, x.y);
        const SplitPair back = unit.split(x.z, x.w);
        halves(first + pass, i) = {front.high, back.high};
        halves(first + pass, kQuads + i) = {front.low, back.low};
      }
    }
    if (all_lanes(all_are_finite)) return;
#pragma unroll
    for (int pass = 0; pass < kAtOnce; ++pass) {
#pragma unroll
      for (int i = 0; i < 2 * kQuads; ++i) {
        if (!is_finite[pass]) halves(first + pass, i) = {};
      }
    }
  }

  SplitTile<kRows, kSize, kThreads>& tile_;
  const unsigned thread_ = thread_index();
};

// Waits for all of the thread's copies.
FA_DEVICE void await_own_copies() {
  commit_copies();
  await_copies<0>();
}

}  // namespace flashattn::gpu::nvidia::fp32
