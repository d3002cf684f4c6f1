// A validated append, and its arithmetic, which every back end shares.
#pragma once

#include "common/tree.h"

namespace flashattn {

// Rotates `pairs` pairs of channels, from channel `start` on; none without tables.
struct Rotary {
  Matrix<const float> cos, sin;
  int positions;
  int pairs;
  int start;
  bool interleaved;

  FA_INLINE int first_of(int pair) const { return start + (interleaved ? 2 * pair : pair); }
  FA_INLINE int second_of(int pair) const { return first_of(pair) + (interleaved ? 1 : pairs); }

  // One channel of the row at `origin`, as it is after the rotation.
  FA_INLINE float apply(const Rows& t, int64_t origin, int channel, int position) const {
    const float x = load_float(t.data, t.type, origin + channel * t.channel_stride);
    const int i = channel - start;
    if (i < 0 || i >= 2 * pairs) return x;
    const int pair = interleaved ? i / 2 : (i < pairs ? i : i - pairs);
    const bool is_first = channel == first_of(pair);
    const int other = is_first ? second_of(pair) : first_of(pair);
    const float y = load_float(t.data, t.type, origin + other * t.channel_stride);
    // In fp64 both products are exact, so every back end gives the same bits, fused or not.
    return static_cast<float>(double{x} * cos.at(position, pair) +
                              double{is_first ? -y : y} * sin.at(position, pair));
  }
};

// Keys or values: the new rows, and their cache.
struct AppendSide {
  Rows fresh;
  Rows cache;
  Quantisation quantisation;
  int channels;  // 0 if there are no values
};

// Back ends get no call without a sequence, but there may be no new token.
struct Append {
  AppendSide k, v;
  Rows q;
  int q_first_channel;  // how many of q's channels come before those in the tensor
  Ints cu_q, k_len;
  Strided<int32_t> new_k_len;
  Matrix<const int32_t> positions;  // by (batch, token)
  Matrix<const int32_t> parents;    // likewise; not with positions
  Pages pages;
  Rotary rotary;
  int batch;
  int tokens;    // the extent of the new tokens' axis
  int capacity;  // of one sequence
  int q_heads;   // 0 if there is no q to rotate
  int k_heads;
  bool dynamic_scales;
  Faults* faults;
  // Only if a cache holds integers: workspace with an entry for each new token, which a back end
  // fills with find_non_finite before it checks any addition.
  Fault* token_faults;

  FA_INLINE int64_t all_tokens() const { return cu_q ? tokens : int64_t{batch} * tokens; }
  // A new token's index across all sequences.
  FA_INLINE int64_t number_of(int b, int token) const {
    return cu_q ? token : int64_t{b} * tokens + token;
  }
};

// One sequence's new tokens, and its length before them.
struct Addition {
  int b;
  Range tokens;
  int length;
  int trunk = 0;  // as a Tree's

  FA_INLINE Tree tree(const Append& a) const { return tree_of(a.parents, b, tokens.begin, trunk); }
  FA_INLINE int place(int token) const { return length + (token - tokens.begin); }
  FA_INLINE int position(const Append& a, int token) const {
    if (a.parents) return length + tree(a).depth_of(token - tokens.begin);
    return a.positions ? a.positions.at(b, token) : place(token);
  }
};

FA_INLINE Addition read_addition(const Append& a, int b) {
  return {b, checked_tokens(a.cu_q, b, a.tokens, a.faults, Fault::kCuQ), a.k_len[b]};
}

// Returns the fault of a new token with a NaN or an infinity for an integer cache, or else
// Fault::kCount. Threads may divide the channels by `first` and `step`.
FA_INLINE Fault find_non_finite(const Append& a, int b, int token, int first = 0, int step = 1) {
  const auto has_one = [&](const AppendSide& side) {
    if (!is_quantised_integer(side.cache.type)) return false;
    const Rows& t = side.fresh;
    bool found = false;
    for (int head = 0; head < a.k_heads; ++head) {
      const int64_t row = t.offset(b, token, head);
      for (int c = first; c < side.channels; c += step) {
        found |= !is_finite(load_float(t.data, t.type, row + c * t.channel_stride));
      }
    }
    return found;
  };
  return has_one(a.k) ? Fault::kKNew : has_one(a.v) ? Fault::kVNew : Fault::kCount;
}

// Checks capacity, pages, parents, positions and values. A fault leaves the sequence out. Threads
// may divide the work by `first` and `step`.
FA_INLINE bool check_addition(const Append& a, const Addition& s, int first = 0, int step = 1) {
  Fault fault = Fault::kCount;
  if (s.length < 0 || s.length > a.capacity) {
    fault = Fault::kKLen;
  } else if (s.tokens.size() > a.capacity - s.length) {
    fault = Fault::kCapacity;
  } else {
    for (int token = s.tokens.begin + first; token < s.tokens.end; token += step) {
      if (a.token_faults != nullptr) fault = lesser(fault, a.token_faults[a.number_of(s.b, token)]);
      const int position = s.position(a, token);
      if (a.rotary.pairs > 0 && (position < 0 || position >= a.rotary.positions)) {
        fault = Fault::kPositions;
      }
      if (a.parents && !Tree::is_good(token - s.tokens.begin, a.parents.at(s.b, token))) {
        fault = Fault::kParents;
      }
      if (a.pages && !a.pages.exists(a.pages.slot(s.b, s.place(token)).page)) {
        fault = Fault::kPageTable;
      }
    }
  }
  if (fault != Fault::kCount) a.faults->raise(fault, s.b);
  return fault == Fault::kCount;
}

// The least scale under which x does not saturate; 0 if no scale helps.
FA_INLINE float scale_to_fit(Type type, float x, float zero) {
  const float room = (x > 0 ? highest_of(type) : lowest_of(type)) - zero;
  const float scale = x / room;
  return scale > 0 && scale < kInfinity ? scale : 0;
}

// The code of x under a scale, which may be 0. Infinity becomes NaN rather than saturate.
FA_INLINE uint32_t encode(Type type, float x, float scale, float zero) {
  if (!is_finite(x)) return to_code(type, kNaN);
  return to_code(type, (scale != 0 ? x / scale : 0) + zero);
}

// Below, a Team is the threads that work on one row: it has rank(), size() and the reduction
// max(x).

template <class Team>
FA_INLINE void rotate_query(const Append& a, const Addition& s, int token, int head, Team team) {
  const int64_t origin = a.q.offset(s.b, token, head) - a.q_first_channel * a.q.channel_stride;
  const int position = s.position(a, token);
  for (int pair = team.rank(); pair < a.rotary.pairs; pair += team.size()) {
    const int first = a.rotary.first_of(pair);
    const int second = a.rotary.second_of(pair);
    const float x = a.rotary.apply(a.q, origin, first, position);
    const float y = a.rotary.apply(a.q, origin, second, position);
    store_float(a.q.data, a.q.type, origin + first * a.q.channel_stride, x);
    store_float(a.q.data, a.q.type, origin + second * a.q.channel_stride, y);
  }
}

// Writes a token whose channel c is value(c).
template <class Value, class Team>
FA_INLINE void write_mla656(Strided<uint8_t> row, const Value& value, Team team) {
  for (int first = 0; first < kLatentChannels; first += Mla656::kGroup) {
    const int end = first + Mla656::kGroup;
    float scale = 0;
    for (int c = first + team.rank(); c < end; c += team.size()) {
      scale = greater(scale, scale_to_fit(Type::kE4m3, value(c), 0));
    }
    scale = team.max(scale);
    if (team.rank() == 0) Mla656::put<4>(row, Mla656::scale_at(first), bit_cast<uint32_t>(scale));
    for (int c = first + team.rank(); c < end; c += team.size()) {
      row[c] = static_cast<uint8_t>(encode(Type::kE4m3, value(c), scale, 0));
    }
  }
  for (int c = kLatentChannels + team.rank(); c < Mla656::kChannels; c += team.size()) {
    const float x = value(c);
    Mla656::put<2>(row, Mla656::rotary_at(c), to_bf16(is_finite(x) ? x : kNaN));
  }
}

template <class Team>
FA_INLINE void append_row(const Append& a, const AppendSide& side, const Rotary& rotary,
                          const Addition& s, int token, int head, Team team) {
  const Rows& cache = side.cache;
  const Quantisation& quantisation = side.quantisation;
  const Slot slot = a.pages.slot(s.b, s.place(token));
  const int64_t from = side.fresh.offset(s.b, token, head);
  const int64_t to = cache.offset(slot.page, slot.token, head);
  const int position = s.position(a, token);
  if (!is_quantised(cache.type)) {
    for (int c = team.rank(); c < side.channels; c += team.size()) {
      store_float(cache.data, cache.type, to + c * cache.channel_stride,
                  rotary.apply(side.fresh, from, c, position));
    }
    return;
  }
  if (cache.type == Type::kMla656) {
    const auto value = [&](int c) { return rotary.apply(side.fresh, from, c, position); };
    return write_mla656({static_cast<uint8_t*>(cache.data) + to, cache.channel_stride}, value,
                        team);
  }

  float own_scale = 0;
  if (a.dynamic_scales) {
    for (int c = team.rank(); c < side.channels; c += team.size()) {
      const float x = rotary.apply(side.fresh, from, c, position);
      own_scale = greater(own_scale, scale_to_fit(cache.type, x, quantisation.zero(slot, head, c)));
    }
    own_scale = team.max(own_scale);
    const Rows& scales = quantisation.scales;
    if (team.rank() == 0) {
      static_cast<float*>(scales.data)[scales.offset(slot.page, slot.token, head)] = own_scale;
    }
  }
  const int per_byte = channels_per_element(cache.type);
  for (int i = team.rank(); i * per_byte < side.channels; i += team.size()) {
    uint32_t byte = 0;
    for (int half = 0; half < per_byte; ++half) {
      const int c = i * per_byte + half;
      const float scale = a.dynamic_scales ? own_scale : quantisation.scale(slot, head, c);
      const float x = rotary.apply(side.fresh, from, c, position);
      // The token's own numbers are finite by now, but cos and sin may not be.
      if (is_quantised_integer(cache.type) && !is_finite(x)) a.faults->raise(Fault::kKNew, s.b);
      byte |= encode(cache.type, x, scale, quantisation.zero(slot, head, c)) << (4 * half);
    }
    static_cast<uint8_t*>(cache.data)[to + i * cache.channel_stride] = static_cast<uint8_t>(byte);
  }
}

// A token has a row for each key head, each value head and each rotated query head.
FA_INLINE int rows_per_token(const Append& a) {
  return (a.v.channels > 0 ? 2 : 1) * a.k_heads + a.q_heads;
}

template <class Team>
FA_INLINE void append_token_row(const Append& a, const Addition& s, int token, int row, Team team) {
  if (row < a.q_heads) {
    rotate_query(a, s, token, row, team);
  } else if (row < a.q_heads + a.k_heads) {
    append_row(a, a.k, a.rotary, s, token, row - a.q_heads, team);
  } else {
    append_row(a, a.v, Rotary{}, s, token, row - a.q_heads - a.k_heads, team);
  }
}

}  // namespace flashattn
