// The quantiser's work on one row, with the results of common/quantised.h.
#pragma once

#include "cpu/kernel/convert.h"

namespace flashattn::cpu::FA_TARGET {

// A row minus its means, in whole vectors.
class CentredRow {
 public:
  FA_INLINE CentredRow(const Slice& row, const float* means) : means_(means) {
    read_padded(row, channels_);
  }

  FA_INLINE Floats at(int c) const {
    return load<Floats>(channels_ + c) - load<Floats>(means_ + c);
  }

 private:
  const float* means_;
  float channels_[kMaxHeadSize];
};

FA_INLINE Floats magnitudes(Floats x) { return cast<Floats>(cast<Words>(x) & 0x7FFFFFFFU); }

// Each code is its lane's low byte.
template <Type kType>
FA_INLINE Words to_codes(Floats x) {
  const Integers is_number = are_numbers(x);
  x = x < lowest_of(kType) ? broadcast(lowest_of(kType)) : x;
  x = x > highest_of(kType) ? broadcast(highest_of(kType)) : x;
  if constexpr (is_quantised_integer(kType)) {
    return is_number ? cast<Words>(x + 0x1.8p23F) : Words{};
  } else {
    constexpr uint32_t kDropped = kType == Type::kE4m3 ? 20 : 21;
    constexpr uint32_t kRebias = (kType == Type::kE4m3 ? 120U : 112U) << 23;
    constexpr uint32_t kRounder = kRebias + ((kDropped + 1) << 23);
    const Floats size = magnitudes(x);
    const auto bits = cast<Words>(size);
    const Words subnormal = cast<Words>(size + bit_cast<float>(kRounder));
    const Words normal =
        (bits - kRebias + ((1U << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1U)) >> kDropped;
    const Words code = size < bit_cast<float>(kRebias + (1U << 23)) ? subnormal : normal;
    return is_number ? code | (cast<Words>(x) >> 31 << 7) : Words{} + 0x7FU;
  }
}

inline void measure(const Slice& row, const float* means, float magnitude_of_nan, float* amax) {
  const CentredRow centred(row, means);
  for (int c = 0; c < row.count; c += kLanes) {
    const Floats x = centred.at(c);
    const Floats size = are_numbers(x) ? magnitudes(x) : broadcast(magnitude_of_nan);
    const auto so_far = load<Floats>(amax + c);
    store(amax + c, size > so_far ? size : so_far);
  }
}

template <Type kType>
FA_INLINE void encode_as(const CentredRow& row, const float* factors, Slice codes) {
  auto* const to = static_cast<uint8_t*>(codes.data);
  const int whole = in_vectors(codes);
  for (int c = 0; c < codes.count; c += kLanes) {
    const Words words = to_codes<kType>(row.at(c) * load<Floats>(factors + c));
    const Bytes bytes = low_bytes(words);
    if (c < whole) {
      store(to + c, bytes);
    } else {
      for (int i = 0; i < lesser(kLanes, codes.count - c); ++i)
        to[(c + i) * codes.stride] = bytes[i];
    }
  }
}

inline void encode(const Slice& row, const float* means, const float* factors, const Slice& codes) {
  const CentredRow centred(row, means);
  if (codes.type == Type::kInt8) return encode_as<Type::kInt8>(centred, factors, codes);
  if (codes.type == Type::kE4m3) return encode_as<Type::kE4m3>(centred, factors, codes);
  encode_as<Type::kE5m2>(centred, factors, codes);
}

}  // namespace flashattn::cpu::FA_TARGET
