// Converts a KV cache's elements to fp32, with the results of common/cache.h.
#pragma once

#include <type_traits>

#include "cpu/kernel/convert.h"

namespace flashattn::cpu::FA_TARGET {

// A cache is read in chunks of two vectors of channels.
inline constexpr int kChunk = 2 * kLanes;

struct Chunk {
  Floats vector[2];
};

FA_INLINE constexpr int chunk_bytes(Type type) {
  return kChunk * bytes_of(type) / channels_per_element(type);
}

template <bool kSigned>
FA_INLINE Integers widen_bytes(const char* from) {
#if FA_LANES == 16
  const auto bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return cast<Integers>(kSigned ? _mm512_maskz_cvtepi8_epi32(kAllLanes, bytes)
                                : _mm512_maskz_cvtepu8_epi32(kAllLanes, bytes));
#elif FA_LANES == 8
  const auto bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
  return cast<Integers>(kSigned ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#elif defined(FA_NEON)
  const auto word = load<uint32_t>(from);
  return kSigned ? cast<Integers>(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(word)))))
                 : cast<Integers>(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(word)))));
#else
  const auto word = load<uint32_t>(from);
  const Words high = {word << 24, word << 16, word << 8, word};
  return kSigned ? cast<Integers>(high) >> 24 : cast<Integers>(high >> 24);
#endif
}

// fp8 is widened by way of fp16, whose upper byte e5m2 is.
template <Type kType>
FA_INLINE Chunk widen_fp8(const char* from) {
  using Shorts = int16_t __attribute__((vector_size(2 * kChunk)));
  using Bits = uint16_t __attribute__((vector_size(2 * kChunk)));
#if FA_LANES == 16
  auto bits =
      cast<Bits>(_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))));
#elif FA_LANES == 8
  auto bits =
      cast<Bits>(_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#elif defined(FA_NEON)
  auto bits = cast<Bits>(vmovl_s8(vld1_s8(reinterpret_cast<const int8_t*>(from))));
#else
  using Bytes = int8_t __attribute__((vector_size(kChunk)));
  auto bits = __builtin_convertvector(load<Bytes>(from), Bits);
#endif
  if constexpr (kType == Type::kE5m2) {
    bits <<= 8;
  } else {
    const Shorts is_nan = (bits & 0x7F) == 0x7F;
    bits = ((bits << 7) & 0xBFFF) | cast<Bits>(is_nan);
  }
  const auto* halves = reinterpret_cast<const uint16_t*>(&bits);
  const float factor = kType == Type::kE4m3 ? 256 : 1;
  return {{from_fp16(load<Halves>(halves)) * factor,
           from_fp16(load<Halves>(halves + kLanes)) * factor}};
}

template <int... kLane>
FA_INLINE Chunk interleave(Floats even, Floats odd,
                           std::integer_sequence<int, kLane...> /*lanes*/) {
  return {{shuffle<(kLane / 2 + kLane % 2 * kLanes)...>(even, odd),
           shuffle<((kLanes + kLane) / 2 + kLane % 2 * kLanes)...>(even, odd)}};
}

// A chunk's codes as fp32, before any scale or zero point.
template <Type kType>
FA_INLINE Chunk widen_codes(const char* from) {
  const auto to_floats = [](Integers x)
                             FA_INLINE_LAMBDA { return __builtin_convertvector(x, Floats); };
  if constexpr (kType == Type::kUint4x2) {
    const Integers pairs = widen_bytes<false>(from);
    return interleave(to_floats(pairs & 15), to_floats(pairs >> 4), EachLane{});
  } else if constexpr (kType == Type::kInt8 || kType == Type::kUint8) {
    return {{to_floats(widen_bytes<kType == Type::kInt8>(from)),
             to_floats(widen_bytes<kType == Type::kInt8>(from + kLanes))}};
  } else {
    return widen_fp8<kType>(from);
  }
}

template <Type kType>
using TypeTag = std::integral_constant<Type, kType>;

// Calls `body` with the TypeTag of a quantised type.
template <class Body>
FA_INLINE void with_quantised(Type type, const Body& body) {
  switch (type) {
    case Type::kInt8:
      return body(TypeTag<Type::kInt8>{});
    case Type::kUint8:
      return body(TypeTag<Type::kUint8>{});
    case Type::kUint4x2:
      return body(TypeTag<Type::kUint4x2>{});
    case Type::kE4m3:
      return body(TypeTag<Type::kE4m3>{});
    default:
      return body(TypeTag<Type::kE5m2>{});
  }
}

// Likewise for any type of cache.
template <class Body>
FA_INLINE void with_type(Type type, const Body& body) {
  if (type == Type::kFp32) return body(TypeTag<Type::kFp32>{});
  if (type == Type::kFp16) return body(TypeTag<Type::kFp16>{});
  if (type == Type::kBf16) return body(TypeTag<Type::kBf16>{});
  with_quantised(type, body);
}

// A row's scales or zero points, as vectors. Their channel stride is 0 or 1.
class RowFactors {
 public:
  FA_INLINE void assign(const Rows& t, Slot slot, int head, float absent) {
    const float* row = t.data == nullptr ? &absent
                                         : static_cast<const float*>(t.data) +
                                               t.offset(slot.page, slot.token, head);
    same_ = broadcast(*row);
    data_ = t.channel_stride != 0 ? row : reinterpret_cast<const float*>(&same_);
    mask_ = t.channel_stride != 0 ? -1 : 0;
  }

  FA_INLINE Floats at(ptrdiff_t channel) const { return load<Floats>(data_ + (channel & mask_)); }

 private:
  Floats same_;  // what every channel gets, if they do not differ
  const float* data_;
  ptrdiff_t mask_;
};

// Dequantises one row.
struct RowQuantisation {
  RowFactors scales;
  RowFactors zeros;

  FA_INLINE void assign(const Quantisation& quantisation, Slot slot, int head) {
    scales.assign(quantisation.scales, slot, head, 1);
    zeros.assign(quantisation.zeros, slot, head, 0);
  }

  FA_INLINE Chunk apply(Chunk codes, ptrdiff_t channel) const {
    return {{(codes.vector[0] - zeros.at(channel)) * scales.at(channel),
             (codes.vector[1] - zeros.at(channel + kLanes)) * scales.at(channel + kLanes)}};
  }
};

// Whether a cache's channels can be read as chunks.
FA_INLINE bool has_chunks(const Rows& t, const Quantisation& quantisation) {
  return t.channel_stride == 1 && quantisation.scales.channel_stride <= 1 &&
         quantisation.zeros.channel_stride <= 1;
}

// Reads an mla656 token whose bytes are contiguous.
FA_INLINE void read_mla656(const char* from, float* to) {
  for (int first = 0; first < kLatentChannels; first += Mla656::kGroup) {
    const Floats scale = broadcast(load<float>(from + Mla656::scale_at(first)));
    for (int c = first; c < first + Mla656::kGroup; c += kChunk) {
      const Chunk codes = widen_fp8<Type::kE4m3>(from + c);
      store(to + c, codes.vector[0] * scale);
      store(to + c + kLanes, codes.vector[1] * scale);
    }
  }
  for (int c = kLatentChannels; c < Mla656::kChannels; c += kLanes) {
    store(to + c, from_bf16(load<Halves>(from + Mla656::rotary_at(c))));
  }
}

// Reads a cache row of any type. An mla656 row is always read whole.
__attribute__((noinline)) inline void read_cached(const Rows& t, const Quantisation& quantisation,
                                                  Slot slot, int head, int channels, float* to) {
  const Slice row = row_of(t, slot.page, slot.token, head, channels);
  if (!is_quantised(t.type)) return read_row(row, to);
  if (t.type == Type::kMla656 && t.channel_stride == 1) {
    return read_mla656(static_cast<const char*>(row.data), to);
  }
  const int whole = has_chunks(t, quantisation) ? channels & -kChunk : 0;
  RowQuantisation factors;
  factors.assign(quantisation, slot, head);
  with_quantised(t.type, [&](auto type) FA_INLINE_LAMBDA {
    constexpr Type kType = decltype(type)::value;
    const char* from = static_cast<const char*>(row.data);
    for (int c = 0; c < whole; c += kChunk, from += chunk_bytes(kType)) {
      const Chunk chunk = factors.apply(widen_codes<kType>(from), c);
      store(to + c, chunk.vector[0]);
      store(to + c + kLanes, chunk.vector[1]);
    }
  });
  for (int c = whole; c < channels; ++c) to[c] = load_cached(t, quantisation, slot, head, c);
}

// Reads a query of any type, of the sequence that starts at `first_token`.
FA_INLINE void read_query(const Attention& a, int b, int first_token, int query, int head,
                          float* to) {
  const int token = first_token + query;
  const int channels = a.q_rotary.data != nullptr ? a.value_size : a.head_size;
  // A sequence that is too long for its scales has no keys, but its queries are still read.
  const Quantisation scales = query < a.most_queries ? a.q_scales.of(b, query) : Quantisation{};
  read_cached(a.q, scales, {b, token}, head, channels, to);
  if (channels == a.head_size) return;
  read_cached(a.q_rotary, {}, {b, token}, head, a.head_size - channels, to + channels);
}

}  // namespace flashattn::cpu::FA_TARGET
