// The two products and the softmax of decoding, for a quad of rows and a tile of keys.
//
// Queries and outputs have channels in the lanes. Scores are in the order (key, row), so lane i of
// any vector of scores belongs to row i % kQuadRows.
#pragma once

#include "cpu/kernel/cache_tile.h"

namespace flashattn::cpu::FA_TARGET {

// Lane i of the result is the sum of x[i]'s lanes. Each step halves the vectors: first within
// groups of four lanes, then across lanes that are kStep apart.
template <int kStep = 1, int... kLane>
FA_INLINE Floats sum_each(Floats* x, std::integer_sequence<int, kLane...> lanes) {
  FA_UNROLL
  for (ptrdiff_t i = 0; i < kLanes / kStep / 2; ++i) {
    const Floats a = x[2 * i];
    const Floats b = x[2 * i + 1];
    if constexpr (kStep < 4) {
      x[i] =
          shuffle<even_neighbour(kLane)...>(a, b) + shuffle<(even_neighbour(kLane) + 1)...>(a, b);
    } else {
      x[i] = shuffle<((kLane & kStep) != 0 ? kLanes + kLane : kLane)...>(a, b) +
             shuffle<((kLane & kStep) != 0 ? kLanes + kLane - kStep : kLane + kStep)...>(a, b);
    }
  }
  if constexpr (2 * kStep < kLanes) return sum_each<2 * kStep>(x, lanes);
  return x[0];
}

// Gives each lane the maximum of its row's lanes.
FA_INLINE Floats row_maxima(Floats x) { return maxima_across<kQuadRows>(x, EachLane{}); }

// The kIndex-th vector of scores from sums that have kRows lanes for each key. Spare rows repeat
// the last real one.
template <int kRows, int kIndex, int... kLane>
FA_INLINE Floats as_quads(Floats sums, std::integer_sequence<int, kLane...> /*lanes*/) {
  return shuffle<((kIndex * kVectorKeys + kLane / kQuadRows) * kRows +
                  lesser(kLane % kQuadRows, kRows - 1))...>(sums, sums);
}

template <int kRows, int... kIndex>
FA_INLINE void store_scores(Floats* to, Floats sums,
                            std::integer_sequence<int, kIndex...> /*vectors*/) {
  ((to[kIndex] = as_quads<kRows, kIndex>(sums, EachLane{})), ...);
}

// scores = K * Q^T, for a pass and a quad's first kRows rows. Fewer rows take more keys at once.
template <Type kType, int kRows>
void score_keys(const CacheTile& keys, Lookahead& lookahead, const QuadChunk* queries,
                Floats* scores) {
  constexpr int kKeys = lesser(kLanes / kRows, kPassKeys);
  // Reads at least two cache lines of a 16-bit type: one for each stream of the Lookahead.
  constexpr int kTurns = ceil_div(2 * 64, kKeys * chunk_bytes(Type::kBf16));
  const ptrdiff_t chunks = keys.chunks();
  if (chunks <= 0) __builtin_unreachable();
  Lookahead ahead = lookahead;  // a copy stays in registers
#pragma GCC unroll 1
  for (int first = 0; first < kPassKeys; first += kKeys) {
    Floats sums[kLanes] = {};
    // For kVectorKeys keys from the given one on.
    const auto add_chunk = [&](ptrdiff_t c, int from) FA_INLINE_LAMBDA {
      const ptrdiff_t channel = keys.first_channel(c);
      const CacheTile& rows = *opaque(&keys);
      Chunk key[kVectorKeys];
      FA_UNROLL
      for (int i = 0; i < kVectorKeys; ++i) key[i] = rows.chunk<kType>(first + from + i, channel);
      FA_UNROLL
      for (int half = 0; half < 2; ++half) {
        FA_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const Floats query = in_register(queries[c].row[row].vector[half]);
          FA_UNROLL
          for (int i = 0; i < kVectorKeys; ++i) {
            Floats& sum = sums[(from + i) * kRows + row];
            sum = multiply_add(key[i].vector[half], query, sum);
            if (kKeys > kVectorKeys) settle(sum);
          }
        }
      }
    };
    for (ptrdiff_t c = 0; c < chunks; c += kTurns) {
      FA_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        ahead.step<kType, kTurns, kKeys>(turn);
        FA_UNROLL
        for (int from = 0; from < kKeys; from += kVectorKeys) {
          if (c + turn < chunks) add_chunk(c + turn, from);
        }
      }
    }
    store_scores<kRows>(scores + first / kVectorKeys, sum_each(sums, EachLane{}),
                        std::make_integer_sequence<int, kKeys / kVectorKeys>{});
  }
  lookahead = ahead;
}

// outputs += P * V, likewise. The keys that a short tile lacks have weight 0.
template <Type kType, int kRows>
void add_values(const CacheTile& values, Lookahead& lookahead, const float* weights,
                QuadChunk* outputs) {
  const ptrdiff_t chunks = values.chunks();
  Lookahead ahead = lookahead;
  for (ptrdiff_t c = 0; c < chunks; ++c) {
    const ptrdiff_t channel = values.first_channel(c);
    Floats sums[kRows][2] = {};
    const CacheTile& rows = *opaque(&values);
    weights = opaque(weights);
    FA_UNROLL
    for (int key = 0; key < kPassKeys; ++key) {
      ahead.step<kType, kPassKeys, 1>(key);
      const Chunk value = rows.chunk<kType>(key, channel);
      FA_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Floats weight = broadcast(weights[key * kQuadRows + row]);
        sums[row][0] = multiply_add(weight, value.vector[0], sums[row][0]);
        sums[row][1] = multiply_add(weight, value.vector[1], sums[row][1]);
        settle(sums[row][0]);
        settle(sums[row][1]);
      }
    }
    FA_UNROLL
    for (int row = 0; row < kRows; ++row) {
      outputs[c].row[row].vector[0] += sums[row][0];
      outputs[c].row[row].vector[1] += sums[row][1];
    }
  }
  lookahead = ahead;
}

// The two products, for the types that a call reads and the rows that a key head has.
struct Products {
  decltype(&score_keys<Type::kFp32, kQuadRows>) score;
  decltype(&add_values<Type::kFp32, kQuadRows>) add;

  FA_INLINE Products(Type key_type, Type value_type, int rows) {
    if (rows == 1) {
      choose<1>(key_type, value_type);
    } else if (rows == 2) {
      choose<2>(key_type, value_type);
    } else {
      choose<kQuadRows>(key_type, value_type);
    }
  }

 private:
  template <int kRows>
  FA_INLINE void choose(Type key_type, Type value_type) {
    with_type(key_type, [&](auto type) { score = score_keys<decltype(type)::value, kRows>; });
    with_type(value_type, [&](auto type) { add = add_values<decltype(type)::value, kRows>; });
  }
};

// A quad's result over some keys. Its outputs, not yet normalised, follow it in memory.
struct Partial {
  Floats row_max;   // may lag by kMostLag; before softmax_scale
  Floats true_max;  // of the lane's scores, or of its row's
  Floats row_sum;   // the lane's part of it

  FA_INLINE QuadChunk* outputs() { return reinterpret_cast<QuadChunk*>(this + 1); }
  FA_INLINE const QuadChunk* outputs() const {
    return reinterpret_cast<const QuadChunk*>(this + 1);
  }

  // The factor that makes the weights relative to `new_max`.
  FA_INLINE Floats rescale_to(Floats new_max, float scale_log2) const {
    Floats rescale[] = {(row_max - safe_max(new_max)) * scale_log2};
    powers_of_two(rescale);
    return rescale[0];
  }

  // Replaces a tile's scores by weights. The outputs have `chunks` chunks.
  FA_INLINE void advance(Floats* scores, float scale_log2, int chunks) {
    Floats new_max = true_max;
    FA_UNROLL
    for (int v = 0; v < kScoreVectors; ++v) new_max = maximum(scores[v], new_max);
    true_max = new_max;
    if (any((new_max - row_max) * scale_log2 > kMostLag)) {
      raise_max(row_maxima(new_max), scale_log2, chunks);
    }
    constexpr int kStep = lesser(kScoreVectors, 4);
    for (int v = 0; v < kScoreVectors; v += kStep) {
      Floats weights[kStep];
      FA_UNROLL
      for (int i = 0; i < kStep; ++i) weights[i] = (scores[v + i] - safe_max(row_max)) * scale_log2;
      powers_of_two(weights);
      Floats total{};
      FA_UNROLL
      for (int i = 0; i < kStep; ++i) {
        scores[v + i] = weights[i];
        total += weights[i];
      }
      row_sum += total;
    }
  }

 private:
  // Lazy rescaling: row_max rises only when a weight would pass 2^kMostLag, so on few tiles.
  static constexpr float kMostLag = 4;

  FA_INLINE void raise_max(Floats new_max, float scale_log2, int chunks) {
    const Floats rescale = rescale_to(new_max, scale_log2);
    row_max = new_max;
    row_sum *= rescale;
    for (int c = 0; c < chunks; ++c) {
      for (int row = 0; row < kQuadRows; ++row) {
        for (Floats& output : outputs()[c].row[row].vector) output *= rescale[row];
      }
    }
  }

  static FA_INLINE Floats safe_max(Floats x) { return x == -kInfinity ? Floats{} : x; }
};

}  // namespace flashattn::cpu::FA_TARGET
