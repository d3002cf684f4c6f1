// The two products and the softmax of decoding, for a quad of rows and a tile of keys.
//
// Queries and outputs have channels in the lanes. Scores are in the order (key, row), so lane i of
// any vector of scores belongs to row i % kQuadRows.
#pragma once

#include "cpu/kernel/cache_tile.h"

namespace flashattn::cpu::FA_TARGET {

inline constexpr int kVectorKeys = kLanes / kQuadRows;
inline constexpr int kScoreVectors = kDecodeKeys / kVectorKeys;

// One chunk of channels for each row of a quad. Queries and outputs are arrays of these.
struct QuadChunk {
  Chunk row[kQuadRows];
};

// Picks a0, a2, b0, b2 from each four lanes of a and b.
FA_INLINE constexpr int even_neighbour(int lane) {
  return lane / 4 * 4 + lane % 2 * 2 + lane / 2 % 2 * kLanes;
}

// Adds up the lanes of each of kLanes vectors, and returns the sums in the lanes of one. Each step
// halves the vectors: first within each four lanes, then by adding lanes that are kStep apart.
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

// Gives each lane the largest of its row's lanes.
template <int kStep = kQuadRows, int... kLane>
FA_INLINE Floats row_maxima(Floats x, std::integer_sequence<int, kLane...> lanes) {
  if constexpr (kStep < kLanes) {
    return row_maxima<2 * kStep>(maximum(x, shuffle<(kLane ^ kStep)...>(x, x)), lanes);
  }
  return x;
}

// scores = K * Q^T
template <Type kType>
void score_keys(const CacheTile& keys, Lookahead& lookahead, const QuadChunk* queries,
                Floats* scores) {
  const ptrdiff_t chunks = keys.chunks();
  if (chunks <= 0) __builtin_unreachable();
  for (int v = 0; v < kScoreVectors; ++v) {
    lookahead.step(kVectorKeys);
    Floats sums[kLanes] = {};
    for (ptrdiff_t c = 0; c < chunks; ++c) {
      Chunk key[kVectorKeys];
      FA_UNROLL
      for (int i = 0; i < kVectorKeys; ++i) key[i] = keys.chunk<kType>(v * kVectorKeys + i, c);
      FA_UNROLL
      for (int half = 0; half < 2; ++half) {
        FA_UNROLL
        for (int row = 0; row < kQuadRows; ++row) {
          const Floats query = in_register(queries[c].row[row].vector[half]);
          FA_UNROLL
          for (int i = 0; i < kVectorKeys; ++i) {
            Floats& sum = sums[i * kQuadRows + row];
            sum = multiply_add(key[i].vector[half], query, sum);
          }
        }
      }
    }
    scores[v] = sum_each(sums, EachLane{});
  }
}

// outputs = outputs * decay + P * V, over the tile's first `count` keys.
template <Type kType>
void add_values(const CacheTile& values, Lookahead& lookahead, int count, const float* weights,
                const float* decay, QuadChunk* outputs) {
  const int chunks = values.chunks();
  const int rows_ahead = ceil_div(kDecodeKeys, chunks);
  if (count <= 0) __builtin_unreachable();
  for (ptrdiff_t c = 0; c < chunks; ++c) {
    lookahead.step(rows_ahead);
    Floats sums[kQuadRows][2] = {};
#pragma GCC unroll 4
    for (int key = 0; key < count; ++key) {
      const Chunk value = values.chunk<kType>(key, c);
      FA_UNROLL
      for (int row = 0; row < kQuadRows; ++row) {
        const Floats weight = broadcast(weights[key * kQuadRows + row]);
        sums[row][0] = multiply_add(weight, value.vector[0], sums[row][0]);
        sums[row][1] = multiply_add(weight, value.vector[1], sums[row][1]);
      }
    }
    FA_UNROLL
    for (int row = 0; row < kQuadRows; ++row) {
      Floats* const output = outputs[c].row[row].vector;
      output[0] = multiply_add(output[0], broadcast(decay[row]), sums[row][0]);
      output[1] = multiply_add(output[1], broadcast(decay[row]), sums[row][1]);
    }
  }
}

// The two products, for the types that a call reads.
struct Products {
  decltype(&score_keys<Type::kFp32>) score;
  decltype(&add_values<Type::kFp32>) add;

  FA_INLINE Products(Type key_type, Type value_type) {
    with_type(key_type, [&](auto type) { score = score_keys<decltype(type)::value>; });
    with_type(value_type, [&](auto type) { add = add_values<decltype(type)::value>; });
  }
};

// A quad's result over some keys. Its outputs, not yet normalised, follow it in memory.
struct Partial {
  Floats max;  // of the lane's row, before softmax_scale
  Floats sum;  // of the lane's share of its row's weights

  FA_INLINE QuadChunk* outputs() { return reinterpret_cast<QuadChunk*>(this + 1); }
  FA_INLINE const QuadChunk* outputs() const {
    return reinterpret_cast<const QuadChunk*>(this + 1);
  }

  // The factor that takes the weights to a maximum that is no less.
  FA_INLINE Floats decay_to(Floats new_max, float slope) const {
    Floats decay[] = {(max - reference_of(new_max)) * slope};
    powers_of_two(decay);
    return decay[0];
  }

  // Replaces a tile's scores by weights, and returns the decay of the earlier ones.
  FA_INLINE Floats advance(Floats* scores, float slope) {
    Floats largest = max;
    FA_UNROLL
    for (int v = 0; v < kScoreVectors; ++v) largest = maximum(scores[v], largest);
    largest = row_maxima(largest, EachLane{});
    const Floats decay = decay_to(largest, slope);
    max = largest;
    sum *= decay;
    constexpr int kStep = lesser(kScoreVectors, 4);
    for (int v = 0; v < kScoreVectors; v += kStep) {
      Floats weights[kStep];
      FA_UNROLL
      for (int i = 0; i < kStep; ++i) weights[i] = (scores[v + i] - reference_of(largest)) * slope;
      powers_of_two(weights);
      Floats total{};
      FA_UNROLL
      for (int i = 0; i < kStep; ++i) {
        scores[v + i] = weights[i];
        total += weights[i];
      }
      sum += total;
    }
    return decay;
  }

 private:
  static FA_INLINE Floats reference_of(Floats x) { return x == -kInfinity ? Floats{} : x; }
};

}  // namespace flashattn::cpu::FA_TARGET
