// The validated calls of online softmax, as back ends receive them. Strides count elements. When a
// call is only planned, its outputs may lack data, and then count as packed.
#pragma once

#include "common/views.h"
#include "flashattn.h"

namespace flashattn {

// The axes that number the rows of several tensors alike. Axes of one element are left out, and
// neighbours that all tensors step through evenly are merged.
template <int kTensors>
struct RowAxes {
  // A number for each tensor.
  struct Steps {
    int64_t of[kTensors];
  };

  int64_t count = 1;  // of rows
  int rank = 0;
  int64_t shape[FLASHATTN_MAX_RANK - 1] = {};
  Steps strides[FLASHATTN_MAX_RANK - 1] = {};

  // Axes are added from the outermost on. A tensor that is absent has stride 0.
  void add(int64_t size, const Steps& stride) {
    if (size == 1) return;
    count *= size;
    bool merges = rank > 0;
    for (int t = 0; t < kTensors && merges; ++t) {
      merges = strides[rank - 1].of[t] == size * stride.of[t];
    }
    if (!merges) shape[rank++] = 1;
    shape[rank - 1] *= size;
    strides[rank - 1] = stride;
  }

  // Where the row with the given row-major index starts in each tensor.
  FA_INLINE Steps offsets(int64_t row) const {
    Steps at{};
    for (int axis = rank - 1; axis > 0; --axis) {
      const int64_t outer = row / shape[axis];
      const int64_t i = row - outer * shape[axis];
      for (int t = 0; t < kTensors; ++t) at.of[t] += i * strides[axis].of[t];
      row = outer;
    }
    for (int t = 0; t < kTensors; ++t) at.of[t] += row * strides[0].of[t];
    return at;
  }
};

// A tensor whose rows RowAxes finds.
struct Columns {
  void* data;
  int64_t stride;  // of the last axis; 1 if that has under two elements
};

// Softmax, extended from `old_columns` that may be 0. There is at least one row, but perhaps no
// column. An input may alias the part of an output that replaces it.
struct RowSoftmax {
  enum Operand { kScores, kProbs, kLse, kOldProbs, kOldLse, kOperands };

  RowAxes<kOperands> rows;
  Type type;
  Columns scores, probs, old_probs;
  float* lse;  // optional
  // Null for a plain softmax. Otherwise it counts even without old columns; where it is -infinity,
  // the old columns become 0 whatever they hold.
  const float* old_lse;
  int64_t columns;  // of scores; they follow the old ones in probs
  int64_t old_columns;
  float scale;  // finite; it may be 0 or negative
  bool causal;
  int64_t queries;   // the extent of the last but one axis; 1 if there is none
  int64_t diagonal;  // counted in the columns of scores, so less old_columns

  // How many of its scores, from the first on, a row sees.
  FA_INLINE int64_t visible(int64_t row) const {
    return causal ? clamped<int64_t>(row % queries + diagonal + 1, 0, columns) : columns;
  }
};

// Every extent is positive, except that `keys` and `value_size` may be 0. The batch and the tokens
// are at most kMaxTokens, the heads at most kMaxHeads, and value_size at most kMaxHeadSize.
struct SoftmaxMatmul {
  Rows scores;  // a token is a query, and a channel is a key
  Rows v, out;
  Rows lse;  // optional
  int batch;
  int queries;
  int keys;
  int q_heads;
  int k_heads;
  int value_size;
  float scale;  // finite; it may be 0 or negative
  // Query i sees the keys before i + band_end. From -queries to keys; the latter if not causal.
  int band_end;

  FA_INLINE int group() const { return q_heads / k_heads; }
  FA_INLINE int visible(int query) const { return clamped(query + band_end, 0, keys); }
};

// There is at least one row, but there may be no part or no channel. `out` and `lse` may each be
// one of the parts.
struct Merge {
  enum Operand { kOuts, kLses, kOut, kLse, kOperands };

  RowAxes<kOperands> rows;
  Type type;
  Columns outs, out;
  const float* lses;
  float* lse;  // optional
  int64_t parts;
  int64_t outs_part_stride;
  int64_t lses_part_stride;
  int64_t value_size;
};

}  // namespace flashattn
