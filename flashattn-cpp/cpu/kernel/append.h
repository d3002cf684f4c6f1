// Appends tokens to a cache, with the results of common/append.h.
#pragma once

#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/quantize.h"
#include "cpu/kernel/rotary.h"

namespace flashattn::cpu::FA_TARGET {

FA_INLINE Integers are_finite(Floats x) { return absolute(x) < kInfinity; }

// The arrays of floats in this file hold whole vectors, and a row's are padded with zeros.

FA_INLINE bool has_non_finite(const float* row, int channels) {
  Integers found{};
  for (int c = 0; c < channels; c += kLanes) found |= ~are_finite(load<Floats>(row + c));
  return any(found);
}

// The fault of a new token with a NaN or an infinity for an integer cache, or else Fault::kCount.
inline Fault scan_token(const Append& a, int b, int token) {
  const auto has_one = [&](const AppendSide& side) {
    if (!is_quantised_integer(side.cache.type)) return false;
    alignas(64) float row[kMaxHeadSize];
    for (int head = 0; head < a.k_heads; ++head) {
      read_padded(row_of(side.fresh, b, token, head, side.channels), row);
      if (has_non_finite(row, side.channels)) return true;
    }
    return false;
  };
  return has_one(a.k) ? Fault::kKNew : has_one(a.v) ? Fault::kVNew : Fault::kCount;
}

// The least scale under which no channel saturates; 0 if no scale helps.
FA_INLINE float scale_to_fit(Type type, const float* row, const float* zeros, int channels) {
  const Floats highest = broadcast(highest_of(type));
  const Floats lowest = broadcast(lowest_of(type));
  Floats most{};
  for (int c = 0; c < channels; c += kLanes) {
    const auto x = load<Floats>(row + c);
    const Floats scale = x / ((x > 0 ? highest : lowest) - load<Floats>(zeros + c));
    most = maximum(scale < kInfinity ? scale : Floats{}, most);
  }
  return largest_lane(most);
}

// Writes a byte for each channel. Infinity becomes NaN rather than saturate.
template <Type kType>
void encode_row(const float* row, const float* scales, const float* zeros, int channels,
                uint8_t* codes) {
  for (int c = 0; c < channels; c += kLanes) {
    const auto x = load<Floats>(row + c);
    const auto scale = load<Floats>(scales + c);
    const Floats u = (scale != 0 ? x / scale : Floats{}) + load<Floats>(zeros + c);
    store(codes + c, low_bytes(to_codes<kType>(are_finite(x) ? u : broadcast(kNaN))));
  }
}

// Rotates a token's rows, and writes them in the cache's type.
class Appender {
 public:
  FA_INLINE Appender(const Append& a, const Addition& addition)
      : a_(a), addition_(addition), rotation_(a.rotary) {}

  void append(int token) {
    const bool rotates = a_.rotary.pairs > 0;
    if (rotates) rotation_.turn_to(addition_.position(a_, token));
    if (a_.q_heads > 0) rotate_queries(token);
    const Slot slot = a_.pages.slot(addition_.b, addition_.place(token));
    append_heads(a_.k, rotates, token, slot);
    if (a_.v.channels > 0) append_heads(a_.v, false, token, slot);
  }

 private:
  static constexpr int kHeadsAtOnce = 8;
  static constexpr int kUnrotated = -1;

  // Reads and rotates each of `heads`, and calls write(head, row). Each step takes several rows,
  // since a load stalls if it straddles stores that have only just been made.
  template <class Write>
  FA_INLINE void for_each_row(const Sheet& heads, const Sheet& next, int rotated_from,
                              const Write& write) {
    for (int first = 0; first < heads.rows; first += kHeadsAtOnce) {
      const int count = lesser(kHeadsAtOnce, heads.rows - first);
      for (int i = 0; i < count; ++i) read_padded(heads.row(first + i), rows_[i]);
      for (int i = 0; i < count; ++i) {
        prefetch_row(next.row(first + i));
        if (rotated_from != kUnrotated)
          rotation_.apply(TypeTag<Type::kFp32>{}, rows_[i] + rotated_from);
      }
      for (int i = 0; i < count; ++i) write(first + i, rows_[i]);
    }
  }

  // A token's heads, from channel `first` on.
  static FA_INLINE Sheet heads_of(const Rows& t, Slot slot, int heads, int first, int count) {
    return {from_element(row_of(t, slot.page, slot.token, 0, first + count), first), t.head_stride,
            heads};
  }

  // The next new token, to prefetch.
  FA_INLINE Slot next_of(int token) const {
    return {addition_.b, lesser(token + 1, addition_.tokens.end - 1)};
  }

  __attribute__((noinline)) void rotate_queries(int token) {
    const auto rotated = [&](Slot slot) FA_INLINE_LAMBDA {
      return heads_of(a_.q, slot, a_.q_heads, a_.rotary.start - a_.q_first_channel,
                      2 * a_.rotary.pairs);
    };
    const Sheet queries = rotated({addition_.b, token});
    const Sheet next = rotated(next_of(token));
    if (a_.q.channel_stride == 1 && rotation_.fills_vectors()) {
      return with_unquantised(a_.q.type, [&](auto type) FA_INLINE_LAMBDA {
        for (int head = 0; head < queries.rows; ++head) {
          prefetch_row(next.row(head));
          rotation_.apply(type, queries.row(head).data);
        }
      });
    }
    for_each_row(queries, next, /*rotated_from=*/0,
                 [&](int head, const float* row)
                     FA_INLINE_LAMBDA { write_row(queries.row(head), row); });
  }

  __attribute__((noinline)) void append_heads(const AppendSide& side, bool rotates, int token,
                                              Slot slot) {
    const Type type = side.cache.type;
    const Sheet fresh = heads_of(side.fresh, {addition_.b, token}, a_.k_heads, 0, side.channels);
    const Sheet next = heads_of(side.fresh, next_of(token), a_.k_heads, 0, side.channels);
    const Sheet cache = heads_of(side.cache, slot, a_.k_heads, 0, elements_of(type, side.channels));
    if (type == Type::kBf16 && are_alike(fresh.first_row, cache.first_row) &&
        (!rotates || rotation_.fills_vectors())) {
      return copy_heads(cache, fresh, next, rotates);
    }
    for_each_row(fresh, next, rotates ? a_.rotary.start : kUnrotated,
                 [&](int head, const float* row) FA_INLINE_LAMBDA {
                   const Slice to = cache.row(head);
                   if (!is_quantised(type)) return write_row(to, row);
                   if (type == Type::kMla656) {
                     encode_mla656(row);
                   } else {
                     encode(side, row, rotates, slot, head);
                   }
                   write_bytes(to);
                 });
  }

  static FA_INLINE bool are_alike(Slice a, Slice b) {
    return a.type == b.type && in_vectors(a) > 0 && in_vectors(b) > 0;
  }

  // From bf16 to bf16, without the rounding that a way through fp32 would cost.
  FA_INLINE void copy_heads(const Sheet& cache, const Sheet& fresh, const Sheet& next,
                            bool rotates) const {
    const auto channels_of = [](const Sheet& heads, int head) FA_INLINE_LAMBDA {
      return static_cast<uint16_t*>(heads.row(head).data);
    };
    for (int head = 0; head < cache.rows; ++head) {
      prefetch_row(next.row(head));
      const uint16_t* const from = channels_of(fresh, head);
      uint16_t* const to = channels_of(cache, head);
      move_vectors(cache.first_row, [&](int i) FA_INLINE_LAMBDA {
        const auto x = load<Halves>(from + i);
        store(to + i, (x & 0x7FFF) > 0x7F80 ? Halves{} + 0x7FC0 : x);  // as to_bf16 writes NaN
      });
    }
    for (int head = 0; rotates && head < cache.rows; ++head) {
      rotation_.apply(TypeTag<Type::kBf16>{}, channels_of(cache, head) + a_.rotary.start);
    }
  }

  FA_INLINE void encode(const AppendSide& side, const float* row, bool is_rotated, Slot slot,
                        int head) {
    const Type type = side.cache.type;
    const int channels = side.channels;
    // The token's own numbers are finite by now, but cos and sin may not be.
    if (is_rotated && is_quantised_integer(type) && has_non_finite(row, channels)) {
      a_.faults->raise(Fault::kKNew, addition_.b);
    }
    read_factors(side.quantisation.zeros, slot, head, channels, 0, zeros_);
    if (a_.dynamic_scales) {
      number_of(side.quantisation.scales, slot.page, slot.token, head) =
          scale_to_fit(type, row, zeros_, channels);
    }
    read_factors(side.quantisation.scales, slot, head, channels, 1, scales_);
    with_quantised(type, [&](auto tag) FA_INLINE_LAMBDA {
      encode_row<decltype(tag)::value>(row, scales_, zeros_, channels, bytes_);
    });
    for (ptrdiff_t c = 0; type == Type::kUint4x2 && c < channels; c += kChunk) {
      const Words pairs = widen(load<Halves>(bytes_ + c));
      store(bytes_ + c / 2, low_bytes(pairs | (pairs >> 4)));
    }
  }

  FA_INLINE void encode_mla656(const float* row) {
    fill(zeros_, Mla656::kGroup, 0);
    for (int c = 0; c < kLatentChannels; c += Mla656::kGroup) {
      const float scale = scale_to_fit(Type::kE4m3, row + c, zeros_, Mla656::kGroup);
      store(bytes_ + Mla656::scale_at(c), scale);
      fill(scales_, Mla656::kGroup, scale);
      encode_row<Type::kE4m3>(row + c, scales_, zeros_, Mla656::kGroup, bytes_ + c);
    }
    for (int c = kLatentChannels; c < Mla656::kChannels; c += kLanes) {
      const auto x = load<Floats>(row + c);
      store(bytes_ + Mla656::rotary_at(c), to_bf16(are_finite(x) ? x : broadcast(kNaN)));
    }
  }

  FA_INLINE void write_bytes(Slice to) const {
    if (to.stride == 1) {
      __builtin_memcpy(to.data, bytes_, to.count);
      return;
    }
    for (int i = 0; i < to.count; ++i) static_cast<uint8_t*>(to.data)[i * to.stride] = bytes_[i];
  }

  const Append& a_;
  const Addition& addition_;
  Rotation rotation_;
  alignas(64) float rows_[kHeadsAtOnce][kMaxHeadSize + kChunk] = {};
  alignas(64) float scales_[kMaxHeadSize];
  alignas(64) float zeros_[kMaxHeadSize];
  alignas(64) uint8_t bytes_[Mla656::kBytes] = {};
};

inline void append(const Append& a, const Addition& addition, Range tokens) {
  Appender appender(a, addition);
  for (int token = tokens.begin; token < tokens.end; ++token) appender.append(token);
}

}  // namespace flashattn::cpu::FA_TARGET
