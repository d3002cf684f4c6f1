// A prepared mask: what a back end finds in a call's tables, kept by the caller for other calls.
#pragma once

#include "core/stream.h"
#include "core/tensor.h"

namespace flashattn {

// Sets a.survey.prepared, if the tensor is there and has the size that the call's tables need.
void read_prepared_mask(const Tensor& t, const flashattn_stream& stream, Attention& a);

flashattn_plan plan_prepare_mask(flashattn_stream& stream, const flashattn_attention_args& args);

void run_prepare_mask(flashattn_stream& stream, const flashattn_attention_args& args,
                      Workspace workspace);

}  // namespace flashattn
