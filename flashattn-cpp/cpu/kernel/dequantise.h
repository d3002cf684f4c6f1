// Converts a KV cache's elements to fp32, with the results of common/cache.h.
#pragma once

#include "cpu/kernel/convert.h"

namespace flashattn::cpu::FA_TARGET {

// A cache is read in chunks of two vectors of channels.
inline constexpr int kChunk = 2 * kLanes;

struct Chunk {
  Floats vector[2];
};

FA_INLINE void store_chunk(float* to, Chunk x) {
  store(to, x.vector[0]);
  store(to + kLanes, x.vector[1]);
}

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

// What a widened code has to be multiplied by. e4m3's exponent has a smaller bias than fp16's.
FA_INLINE constexpr float unit_of(Type type) { return type == Type::kE4m3 ? 256 : 1; }

// fp8 is widened by way of fp16, whose upper byte e5m2 is.
template <Type kType>
FA_INLINE Chunk widen_fp8(const char* from) {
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
  using Codes = int8_t __attribute__((vector_size(kChunk)));
  auto bits = __builtin_convertvector(load<Codes>(from), Bits);
#endif
  if constexpr (kType == Type::kE5m2) {
    bits <<= 8;
  } else {
    // The sign fills the top two bits. Only NaN's magnitude carries into the lower one, and so has
    // it set in the end.
    bits <<= 7;
    bits ^= (bits + 0x80) & 0x4000;
  }
  const auto* halves = reinterpret_cast<const uint16_t*>(&bits);
  return {{from_fp16(load<Halves>(halves)), from_fp16(load<Halves>(halves + kLanes))}};
}

template <int... kLane>
FA_INLINE Chunk interleave(Floats even, Floats odd,
                           std::integer_sequence<int, kLane...> /*lanes*/) {
  return {{shuffle<(kLane / 2 + kLane % 2 * kLanes)...>(even, odd),
           shuffle<((kLanes + kLane) / 2 + kLane % 2 * kLanes)...>(even, odd)}};
}

// The even channels, then the odd ones.
template <int... kLane>
FA_INLINE Chunk deinterleave(Chunk x, std::integer_sequence<int, kLane...> /*lanes*/) {
  return {{shuffle<(2 * kLane)...>(x.vector[0], x.vector[1]),
           shuffle<(2 * kLane + 1)...>(x.vector[0], x.vector[1])}};
}

// A chunk's codes as fp32, before their unit, and any scale or zero point.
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
  if (!is_quantised(type)) return with_unquantised(type, body);
  with_quantised(type, body);
}

// Reads a row's scales or zero points into whole vectors.
__attribute__((noinline)) inline void read_factors(const Rows& t, Slot slot, int head, int channels,
                                                   float absent, float* to) {
  if (t.data == nullptr) return fill(to, channels, absent);
  if (t.channel_stride == 0) return fill(to, channels, number_of(t, slot.page, slot.token, head));
  read_padded(row_of(t, slot.page, slot.token, head, channels), to);
}

// A row's scales or zero points, read in place. Their channel stride is 0 or 1.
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

// Whether a cache's channels can be read as chunks, the last of which may overlap the one before.
FA_INLINE bool has_chunks(const Rows& t, const Quantisation& quantisation, int channels) {
  return channels >= kChunk && t.channel_stride == 1 && quantisation.scales.channel_stride <= 1 &&
         quantisation.zeros.channel_stride <= 1;
}

// Reads an mla656 token whose bytes are contiguous.
FA_INLINE void read_mla656(const char* from, float* to) {
  for (int first = 0; first < kLatentChannels; first += Mla656::kGroup) {
    const Floats scale = broadcast(load<float>(from + Mla656::scale_at(first)));
    for (int c = first; c < first + Mla656::kGroup; c += kChunk) {
      const Chunk codes = widen_fp8<Type::kE4m3>(from + c);
      constexpr float kUnit = unit_of(Type::kE4m3);
      store_chunk(to + c, {{codes.vector[0] * kUnit * scale, codes.vector[1] * kUnit * scale}});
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
  if (!has_chunks(t, quantisation, channels)) {
    for (int c = 0; c < channels; ++c) to[c] = load_cached(t, quantisation, slot, head, c);
    return;
  }
  RowFactors scales;
  RowFactors zeros;
  scales.assign(quantisation.scales, slot, head, 1);
  zeros.assign(quantisation.zeros, slot, head, 0);
  with_quantised(t.type, [&](auto type) FA_INLINE_LAMBDA {
    constexpr Type kType = decltype(type)::value;
    for (int next = 0; next < channels; next += kChunk) {
      const int first = lesser(next, channels - kChunk);
      const Chunk codes =
          widen_codes<kType>(static_cast<const char*>(row.data) + elements_of(kType, first));
      FA_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int c = first + half * kLanes;
        store(to + c, (codes.vector[half] * unit_of(kType) - zeros.at(c)) * scales.at(c));
      }
    }
  });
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
