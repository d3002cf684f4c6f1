// The two products and the softmax of decoding, for a quad of rows and a tile of keys.
//
// Queries and outputs have channels in the lanes. Scores are in the order (key, row), so lane i of
// any vector of scores belongs to row i % kQuadRows.
#pragma once

#include "cpu/kernel/cache_tile.h"

namespace flashattn::cpu::FA_TARGET {

// Picks a0, a2, b0, b2 from each four lanes of a and b.
FA_INLINE constexpr int even_neighbour(int lane) {
  return lane / 4 * 4 + lane % 2 * 2 + lane / 2 % 2 * kLanes;
}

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

// scores = K * Q^T, for a pass.
template <Type kType>
void score_keys(const CacheTile& keys, Lookahead& lookahead, const QuadChunk* queries,
                Floats* scores) {
  // Reads two cache lines of a 16-bit type: one for each stream of the Lookahead.
  constexpr int kTurns = ceil_div(2 * 64, kVectorKeys * chunk_bytes(Type::kBf16));
  const ptrdiff_t chunks = keys.chunks();
  if (chunks <= 0) __builtin_unreachable();
  Lookahead ahead = lookahead;  // a copy stays in registers
#pragma GCC unroll 1
  for (int v = 0; v < kPassVectors; ++v) {
    Floats sums[kLanes] = {};
    const auto add_chunk = [&](ptrdiff_t c) FA_INLINE_LAMBDA {
      const ptrdiff_t channel = keys.first_channel(c);
      const CacheTile& rows = *opaque(&keys);
      Chunk key[kVectorKeys];
      FA_UNROLL
      for (int i = 0; i < kVectorKeys; ++i)
        key[i] = rows.chunk<kType>(v * kVectorKeys + i, channel);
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
        ahead.step<kType, kTurns, kVectorKeys>(turn);
        if (c + turn < chunks) add_chunk(c + turn);
      }
    }
    scores[v] = sum_each(sums, EachLane{});
  }
  lookahead = ahead;
}

// outputs += P * V, likewise. The keys that a short tile lacks have weight 0.
template <Type kType>
void add_values(const CacheTile& values, Lookahead& lookahead, const float* weights,
                QuadChunk* outputs) {
  const ptrdiff_t chunks = values.chunks();
  Lookahead ahead = lookahead;
  for (ptrdiff_t c = 0; c < chunks; ++c) {
    const ptrdiff_t channel = values.first_channel(c);
    Floats sums[kQuadRows][2] = {};
    const CacheTile& rows = *opaque(&values);
    weights = opaque(weights);
    FA_UNROLL
    for (int key = 0; key < kPassKeys; ++key) {
      ahead.step<kType, kPassKeys, 1>(key);
      const Chunk value = rows.chunk<kType>(key, channel);
      FA_UNROLL
      for (int row = 0; row < kQuadRows; ++row) {
        const Floats weight = broadcast(weights[key * kQuadRows + row]);
        sums[row][0] = multiply_add(weight, value.vector[0], sums[row][0]);
        sums[row][1] = multiply_add(weight, value.vector[1], sums[row][1]);
        settle(sums[row][0]);
        settle(sums[row][1]);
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
