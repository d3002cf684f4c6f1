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
  // Enough to read two cache lines of a 16-bit type, which is one step along each stream.
  constexpr int kTurns = ceil_div(2 * 64, kVectorKeys * chunk_bytes(Type::kBf16));
  const ptrdiff_t chunks = keys.chunks();
  if (chunks <= 0) __builtin_unreachable();
  Lookahead ahead = lookahead;  // a copy stays in registers
#pragma GCC unroll 1
  for (int v = 0; v < kScoreVectors; ++v) {
    Floats sums[kLanes] = {};
    const auto add_chunk = [&](ptrdiff_t c) FA_INLINE_LAMBDA {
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
    };
    for (ptrdiff_t c = 0; c < chunks; c += kTurns) {
      FA_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        ahead.step<kTurns, kVectorKeys * chunk_bytes(kType)>(turn);
        if (c + turn < chunks) add_chunk(c + turn);
      }
    }
    scores[v] = sum_each(sums, EachLane{});
  }
  lookahead = ahead;
}

// outputs += P * V. The keys that a short tile lacks have weight 0.
template <Type kType>
void add_values(const CacheTile& values, Lookahead& lookahead, const float* weights,
                QuadChunk* outputs) {
  constexpr int kTurns = 8;
  const ptrdiff_t chunks = values.chunks();
  Lookahead ahead = lookahead;
  for (ptrdiff_t c = 0; c < chunks; ++c) {
    Floats sums[kQuadRows][2] = {};
#pragma GCC unroll 1
    for (ptrdiff_t first = 0; first < kDecodeKeys; first += kTurns) {
      FA_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        ahead.step<kTurns, chunk_bytes(kType)>(turn);
        const Chunk value = values.chunk<kType>(first + turn, c);
        FA_UNROLL
        for (int row = 0; row < kQuadRows; ++row) {
          const Floats weight = broadcast(weights[(first + turn) * kQuadRows + row]);
          sums[row][0] = multiply_add(weight, value.vector[0], sums[row][0]);
          sums[row][1] = multiply_add(weight, value.vector[1], sums[row][1]);
          settle(sums[row][0]);
          settle(sums[row][1]);
        }
      }
    }
    FA_UNROLL
    for (int row = 0; row < kQuadRows; ++row) {
      outputs[c].row[row].vector[0] += sums[row][0];
      outputs[c].row[row].vector[1] += sums[row][1];
    }
  }
  lookahead = ahead;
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
  Floats max;  // of the lane's row, or a little less; before softmax_scale
  Floats top;  // the largest of the lane's scores, or of its row's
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

  // Replaces a tile's scores by weights. The outputs have `chunks` chunks.
  FA_INLINE void advance(Floats* scores, float slope, int chunks) {
    Floats largest = top;
    FA_UNROLL
    for (int v = 0; v < kScoreVectors; ++v) largest = maximum(scores[v], largest);
    top = largest;
    if (any((largest - max) * slope > kMostLag)) {
      raise_max(row_maxima(largest, EachLane{}), slope, chunks);
    }
    constexpr int kStep = lesser(kScoreVectors, 4);
    for (int v = 0; v < kScoreVectors; v += kStep) {
      Floats weights[kStep];
      FA_UNROLL
      for (int i = 0; i < kStep; ++i) weights[i] = (scores[v + i] - reference_of(max)) * slope;
      powers_of_two(weights);
      Floats total{};
      FA_UNROLL
      for (int i = 0; i < kStep; ++i) {
        scores[v + i] = weights[i];
        total += weights[i];
      }
      sum += total;
    }
  }

 private:
  // `max` may lag until a weight would pass 2^kMostLag, so few tiles have to rescale the outputs.
  static constexpr float kMostLag = 4;

  FA_INLINE void raise_max(Floats new_max, float slope, int chunks) {
    const Floats decay = decay_to(new_max, slope);
    max = new_max;
    sum *= decay;
    for (int c = 0; c < chunks; ++c) {
      for (int row = 0; row < kQuadRows; ++row) {
        for (Floats& output : outputs()[c].row[row].vector) output *= decay[row];
      }
    }
  }

  static FA_INLINE Floats reference_of(Floats x) { return x == -kInfinity ? Floats{} : x; }
};

}  // namespace flashattn::cpu::FA_TARGET
