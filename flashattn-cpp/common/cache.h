// Where a cache keeps a token, and what its stored numbers stand for.
#pragma once

#include "common/divisor.h"
#include "common/latent.h"
#include "common/views.h"

namespace flashattn {

// A token's place on the first two axes of k, of v and of their scales.
struct Slot {
  int page;  // the sequence, if the cache is not paged
  int token;
};

struct Pages {
  Matrix<const int32_t> table;  // absent if the cache is not paged, or has no room at all
  Divisor size;                 // tokens in a page
  int count;                    // pages in the cache

  FA_INLINE explicit operator bool() const { return static_cast<bool>(table); }
  FA_INLINE bool exists(int page) const { return 0 <= page && page < count; }

  // Where token j of sequence b lies. The page is not checked.
  FA_INLINE Slot slot(int b, int j) const {
    return table ? Slot{table.at(b, j / size), j % size} : Slot{b, j};
  }
};

// A stored u stands for (u - zero) * scale. Both are optional, fp32, and indexed by channel even if
// the cache packs two in a byte.
struct Quantisation {
  Rows scales;
  Rows zeros;

  FA_INLINE float scale(Slot slot, int head, int channel) const {
    return read(scales, slot, head, channel, 1);
  }
  FA_INLINE float zero(Slot slot, int head, int channel) const {
    return read(zeros, slot, head, channel, 0);
  }

 private:
  FA_INLINE static float read(const Rows& t, Slot slot, int head, int channel, float absent) {
    if (t.data == nullptr) return absent;
    return static_cast<const float*>(
        t.data)[t.offset(slot.page, slot.token, head) + channel * t.channel_stride];
  }
};

FA_INLINE bool varies_by_token(const Rows& t) { return t.batch_stride != 0 || t.token_stride != 0; }

// The number that a cache of any type holds in one channel.
FA_INLINE float load_cached(const Rows& t, const Quantisation& quantisation, Slot slot, int head,
                            int channel) {
  const int64_t row = t.offset(slot.page, slot.token, head);
  if (!is_quantised(t.type)) return load_float(t.data, t.type, row + channel * t.channel_stride);
  const auto* bytes = static_cast<const uint8_t*>(t.data) + row;
  if (t.type == Type::kMla656) return Mla656::load({bytes, t.channel_stride}, channel);
  const uint32_t code = t.type == Type::kUint4x2
                            ? (bytes[channel / 2 * t.channel_stride] >> (channel % 2 * 4)) & 15U
                            : bytes[channel * t.channel_stride];
  return (from_code(t.type, code) - quantisation.zero(slot, head, channel)) *
         quantisation.scale(slot, head, channel);
}

}  // namespace flashattn
