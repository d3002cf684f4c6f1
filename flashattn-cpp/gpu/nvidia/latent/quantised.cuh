// Brings operands into fp16, in which e4m3 and mla656 caches are multiplied: it holds e4m3 exactly.
#pragma once

#include "gpu/nvidia/softmax.cuh"

namespace flashattn::gpu::nvidia {

// Scales a bf16 row of queries by a power of two, so that its largest number is from 2^14 to 2^15,
// and gives the factor that undoes that. kRowLanes neighbouring lanes hold the row, and
// for_each_pair(use) calls `use` with each of this lane's registers.
template <int kRowLanes, class ForEachPair>
FA_DEVICE float bring_into_fp16(Type type, const ForEachPair& for_each_pair) {
  if (type == Type::kFp16) return 1;
  float magnitude = 0x1p-112F;
  for_each_pair([&](uint32_t pair) {
    magnitude = fmaxf(magnitude, fmaxf(fabsf(from_bf16(pair)), fabsf(from_bf16(pair >> 16))));
  });
  const uint32_t exponent = __float_as_uint(max_across<kRowLanes>(magnitude)) >> 23;
  const float inverse = __uint_as_float((268 - exponent) << 23);
  for_each_pair([&](uint32_t& pair) {
    pair = pack<Type::kFp16>(from_bf16(pair) * inverse, from_bf16(pair >> 16) * inverse);
  });
  return __uint_as_float((exponent - 14) << 23);
}

// V's mla656 scales are folded into P. To fit fp16, they are divided by the largest so far.
struct WeightUnit {
  float value = 1e-30F;

  // Takes each lane's |scale|, and returns the factor that rescales the output.
  FA_DEVICE float admit(float magnitude) {
    const float before = value;
    value = fmaxf(value, largest_magnitude(magnitude));
    return value == before ? 1 : __fdividef(before, value);
  }
};

FA_DEVICE Rescale times(Rescale rescale, float x) {
  return {{rescale.factor[0] * x, rescale.factor[1] * x}};
}

}  // namespace flashattn::gpu::nvidia
