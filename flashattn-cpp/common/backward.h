// A validated backward call, as back ends receive it.
#pragma once

#include "common/attention.h"

namespace flashattn {

// Of a tensor that has an element for each score.
struct ScoreShape {
  int sequences;
  int heads;
  int queries;
  int keys;
};

// The gradient of the bias. It is summed along each axis that has one element.
struct BiasSums : ScoreShape {
  Rows rows;  // fp32, indexed as the bias is
  bool is_wanted;

  FA_INLINE explicit operator bool() const { return is_wanted; }
};

// There may be no sequence, no query or no key; every element of the outputs still has to be
// written. When a call is only planned, the gradients may lack data, and then count as packed.
struct Backward {
  // Neither paged nor quantised. Its out and lse are inputs, and it has no other outputs.
  Attention a;
  Rows d_out;
  Rows d_lse;  // optional
  Rows dq, dk, dv;
  Strided<float> d_sinks;
  bool deterministic;
  BiasSums d_bias;
  // Whether a coarse lse is known to cover more keys. It is no Feature: all kernels of a GPU get
  // their rows' lse from split_coarse_lse.
  bool has_merged_lse;
  // Set only by a back end that launches two forms of a call: this one writes no gradient if the
  // number on the device is 0.
  const int* is_chosen;
};

}  // namespace flashattn
