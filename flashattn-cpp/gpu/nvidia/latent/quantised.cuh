// Products with an e4m3 or mla656 cache are in fp16, which holds every e4m3 number exactly. This
// brings their operands into that type.
#pragma once

#include "gpu/nvidia/softmax.cuh"

namespace flashattn::gpu::nvidia {

// Scales a bf16 row of queries by a power of two, so that its largest number is from 2^14 to 2^15,
// and gives the factor that undoes that. kRowLanes neighbouring lanes hold the row, and
// for_each_pair(use) calls `use` with each of this lane's registers.
template <int kRowLanes, class ForEachPair>
FA_DEVICE float bring_into_fp16(Type type, const ForEachPair& for_each_pair) {
  if (type == Type::kFp16) return 1;
  float largest = 0x1p-112F;
  for_each_pair([&](uint32_t pair) {
    largest = fmaxf(largest, fmaxf(fabsf(from_bf16(pair)), fabsf(from_bf16(pair >> 16))));
  });
  const uint32_t exponent = __float_as_uint(max_across<kRowLanes>(largest)) >> 23;
  const float inverse = __uint_as_float((268 - exponent) << 23);
  for_each_pair([&](uint32_t& pair) {
    pair = pack<Type::kFp16>(from_bf16(pair) * inverse, from_bf16(pair >> 16) * inverse);
  });
  return __uint_as_float((exponent - 14) << 23);
}

// The scales of mla656 values go into the weights, in units of the largest so far.
struct WeightUnit {
  float value = 1e-30F;

  // Takes in the lanes' magnitudes of scales, and gives what the output has to be multiplied by.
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
