// A panel is kPanelRows query rows, one in each lane of two vectors.
#pragma once

#include "cpu/kernel/dequantise.h"
#include "cpu/kernel/dropout.h"
#include "cpu/kernel/mask.h"
#include "cpu/kernel/prefetcher.h"
#include "cpu/kernel/scores.h"

namespace flashattn::cpu::FA_TARGET {

FA_INLINE Lanes* lanes_at(float* words) { return reinterpret_cast<Lanes*>(words); }
FA_INLINE float* words_of(Floats& vector) { return reinterpret_cast<float*>(&vector); }

// These two transpose kLanes rows, of whole vectors of words, to and from the lanes of vector v.

FA_INLINE void to_lanes(Lanes* to, int v, const float* rows, ptrdiff_t words) {
  for (ptrdiff_t c = 0; c < words; c += kLanes) {
    transpose(words_of(to[c].vector[v]), kPanelRows, rows + c, words);
  }
}

FA_INLINE void from_lanes(float* rows, ptrdiff_t words, Lanes* from, int v) {
  for (ptrdiff_t c = 0; c < words; c += kLanes) {
    transpose(rows + c, words, words_of(from[c].vector[v]), kPanelRows);
  }
}

struct Panel {
  Mask mask;
  DropoutRng rng[kPanelVectors];
  Lanes* queries;  // Q^T times the sign of the scale: an entry for each word of channels
  int rows;
  // Where each row lies in q, out and lse.
  int batch;
  int token[kPanelRows];
  int head[kPanelRows];
  int place[kPanelRows];   // in the Block
  int first_token;         // of the sequence
  int64_t first_position;  // of the sequence's query 0

  // Makes this the panel that starts at the block's row `first`.
  FA_INLINE void assign(const Attention& a, const Block& block, int first,
                        Lanes* room_for_queries) {
    queries = room_for_queries;
    rows = lesser(kPanelRows, block.rows - first);
    batch = block.batch;
    first_token = block.sequence.q_start;
    const int group = a.group();
    int query = static_cast<int>((block.first_row + block.place(first)) / group);
    int member = static_cast<int>((block.first_row + block.place(first)) % group);
    for (int row = 0; row < rows; ++row) {
      place[row] = block.place(first + row);
      if (row > 0) member += place[row] - place[row - 1];
      const int passed = member <= group ? int{member == group} : member / group;
      query += passed;
      member -= passed * group;
      token[row] = first_token + query;
      head[row] = block.k_head * group + member;
    }
    first_position = diagonal_of(a, block.sequence.q_len, block.sequence.k_len);
    mask.reset(block, TreeMask(a, batch, block.sequence), token, head, rows);
    if (a.dropout) assign_rng(a.dropout);
  }

  FA_INLINE int query_of(int row) const { return token[row] - first_token; }

  FA_INLINE Slice row_in(const Rows& tensor, int row, int channels) const {
    return row_of(tensor, batch, token[row], head[row], channels);
  }

  void prefetch(Rows tensor, int channels, Prefetcher& prefetcher) const {
    for (int row = 0; row < rows; ++row) prefetcher.add(row_in(tensor, row, channels));
  }

  // Block-sparse: these two save accumulators to, and restore them from, `parked`, which has whole
  // vectors for each row of the block.

  FA_INLINE void park(const Lanes* sums, float* parked, ptrdiff_t pitch) const {
    for (int first = 0, v = 0; first < rows; first += kLanes, ++v) {
      const int count = lesser(kLanes, rows - first);
      for (ptrdiff_t c = 0; c < pitch; c += kLanes) {
        Floats square[kLanes];
        FA_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = sums[c + i].vector[v];
        swap_quarters<kLanes / 2>(square, EachLane{});
        FA_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (i < count) store(parked + place[first + i] * pitch + c, square[i]);
        }
      }
    }
  }

  FA_INLINE void unpark(Lanes* sums, const float* parked, ptrdiff_t pitch) const {
    for (int first = 0, v = 0; first < rows; first += kLanes, ++v) {
      const float* from[kLanes];
      for (int i = 0; i < kLanes; ++i)
        from[i] = parked + place[lesser(first + i, rows - 1)] * pitch;
      for (ptrdiff_t c = 0; c < pitch; c += kLanes) {
        Floats square[kLanes];
        FA_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load<Floats>(from[i] + c);
        swap_quarters<kLanes / 2>(square, EachLane{});
        FA_UNROLL
        for (int i = 0; i < kLanes; ++i) sums[c + i].vector[v] = square[i];
      }
    }
  }

  // Unused lanes get whatever `staging` holds; their results are never stored.
  template <class Operands>
  FA_INLINE void read_queries(const Attention& a, float* staging) {
    const Rows q = a.q;
    const int head_size = a.head_size;
    const ptrdiff_t words = round_up(ceil_div(head_size, Operands::kPerWord), kLanes);
    for (int first = 0, v = 0; first < rows; first += kLanes, ++v) {
      for (int row = first; row < lesser(first + kLanes, rows); ++row) {
        float* const to = staging + (row - first) * words;
        if (Operands::kPerWord == 1 && is_quantised(q.type)) {
          read_query(a, batch, first_token, query_of(row), head[row], to);
        } else if (a.q_rotary.data != nullptr) {
          Operands::pack_channels(row_in(q, row, a.value_size), to);
          Operands::pack_channels(row_in(a.q_rotary, row, head_size - a.value_size),
                                  to + a.value_size / Operands::kPerWord);
        } else {
          Operands::pack_channels(row_in(q, row, head_size), to);
        }
      }
      take_queries<Operands>(a, v, staging, words);
    }
  }

  // Transposes vector v's packed rows into `queries`.
  template <class Operands>
  FA_INLINE void take_queries(const Attention& a, int v, const float* packed, ptrdiff_t words) {
    to_lanes(queries, v, packed, words);
    if (a.scale >= 0) return;
    for (ptrdiff_t c = 0; c < words; ++c) {
      Floats& query = queries[c].vector[v];
      query = cast<Floats>(cast<Words>(query) ^ Operands::kSignBits);
    }
  }

  // Reads the terms of some keys of a tile, if it needs any. Returns false if they hide every key.
  FA_INLINE bool gather_terms(const Attention& a, Range keys, Lanes* terms) const {
    return !mask.needs_terms() || read_all_terms(a, keys, terms);
  }

  // Turns the products of its first kVectors vectors into scores: minus infinity where a key is
  // hidden. Returns whether that has changed any.
  template <int kVectors = kPanelVectors>
  FA_INLINE bool score(const Attention& a, Range keys, const Lanes* terms, Lanes* scores) const {
    const bool adjusted = adjusts_scores(a);
    const bool masked = mask.hides_some(keys);
    if (adjusted) adjust(a, keys, scores);
    if (mask.needs_terms()) add_terms(keys.size(), terms, scores);
    if (masked) mask.apply<kVectors>(keys, scores);
    return adjusted || masked || mask.needs_terms();
  }

  // Calls visit(i, v, dropped) for the i-th of the keys and each vector v that has rows.
  template <class Visit>
  FA_INLINE void for_each_drop(const Attention& a, Range keys, const Visit& visit) const {
    const Dropout dropout = a.dropout;
    for (int v = 0; v * kLanes < rows; ++v) {
      for (int first = keys.begin / 16 * 16; first < keys.end; first += 16) {
        Words dropped[16];
        rng[v].drops(dropout, first, dropped);
        const Range part = overlap({first, first + 16}, keys);
        for (int key = part.begin; key < part.end; ++key) {
          visit(key - keys.begin, v, dropped[key - first]);
        }
      }
    }
  }

  // Sets the sign bits of the probabilities that dropout drops.
  __attribute__((noinline)) void mark_dropped(const Attention& a, Range keys, Lanes* probs) const {
    for_each_drop(a, keys, [&](int i, int v, Words dropped) FA_INLINE_LAMBDA {
      probs[i].vector[v] = cast<Floats>(cast<Words>(probs[i].vector[v]) | (dropped << 31));
    });
  }

 private:
  // Applies the ScoreRule. No bit of a score depends on where its tile starts.
  __attribute__((noinline)) void adjust(const Attention& a, Range keys, Lanes* scores) const {
    const ScoreRule rule(a);
    for (int v = 0; v * kLanes < rows; ++v) {
      if (!a.alibi) {
        for (int i = 0; i < keys.size(); ++i) scores[i].vector[v] = rule.apply(scores[i].vector[v]);
        continue;
      }
      Floats slope{};
      // ALiBi's distance may overflow an int, so the part beyond all keys is a float.
      Floats beyond{};
      Integers within{};
      for (int lane = 0, row = v * kLanes; lane < kLanes && row < rows; ++lane, ++row) {
        slope[lane] = a.alibi[head[row]];
        const int64_t position = first_position + mask.tree().depth_of(query_of(row));
        const int64_t nearest = clamped<int64_t>(position, 0, kMaxTokens);
        beyond[lane] = static_cast<float>(position - nearest);
        within[lane] = static_cast<int>(nearest);
      }
      for (int i = 0; i < keys.size(); ++i) {
        const int key = mask.tree().position_of(keys.begin + i);
        const Floats distance = beyond + __builtin_convertvector(within - key, Floats);
        scores[i].vector[v] = rule.apply(scores[i].vector[v], slope, distance);
      }
    }
  }

  __attribute__((noinline)) void add_terms(int keys, const Lanes* terms, Lanes* scores) const {
    for (int v = 0; v * kLanes < rows; ++v) {
      for (int i = 0; i < keys; ++i) {
        scores[i].vector[v] = with_term(scores[i].vector[v], terms[i].vector[v]);
      }
    }
  }

  __attribute__((noinline)) bool read_all_terms(const Attention& a, Range keys,
                                                Lanes* terms) const {
    const ptrdiff_t pitch = round_up(keys.size(), kLanes);
    alignas(64) float by_row[kLanes * kTileKeys];
    Integers shown{};
    for (int first = 0, v = 0; first < rows; first += kLanes, ++v) {
      for (int row = first; row < first + kLanes; ++row) {
        float* const to = by_row + (row - first) * pitch;
        const ptrdiff_t unread = row < rows ? pitch - kLanes : 0;
        for (ptrdiff_t i = unread; i < pitch; i += kLanes) store(to + i, broadcast(-kInfinity));
        if (row < rows) read_terms(a, batch, query_of(row), head[row], keys, to);
      }
      to_lanes(terms, v, by_row, pitch);
      for (int i = 0; i < keys.size(); ++i) shown |= terms[i].vector[v] != -kInfinity;
    }
    return any(shown);
  }

  __attribute__((noinline)) void assign_rng(const Dropout& dropout) {
    for (DropoutRng& vector : rng) vector = {};
    for (int row = 0; row < rows; ++row) {
      rng[row / kLanes].assign(row % kLanes, dropout.nonce(batch, head[row]), query_of(row));
    }
  }
};

}  // namespace flashattn::cpu::FA_TARGET
