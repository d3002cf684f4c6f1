// A validated backward call, as back ends receive it.
#pragma once

#include "common/attention.h"

namespace flashattn {

// There may be no sequence, no query or no key; every element of the outputs still has to be
// written. When a call is only planned, dq, dk and dv may lack data, and then count as packed.
struct Backward {
  // Neither paged nor quantised. Its out and lse are inputs, and it has no other outputs.
  Attention a;
  Rows d_out;
  Rows d_lse;  // optional
  Rows dq, dk, dv;
  Strided<float> d_sinks;
  bool deterministic;
};

}  // namespace flashattn
