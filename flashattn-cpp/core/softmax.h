// Validates the operations of online softmax, and hands them to the back end.
#pragma once

#include "core/stream.h"

namespace flashattn {

flashattn_plan plan_softmax(flashattn_stream& stream, const flashattn_softmax_args& args);
void run_softmax(flashattn_stream& stream, const flashattn_softmax_args& args, Workspace workspace);

flashattn_plan plan_softmax(flashattn_stream& stream, const flashattn_softmax_extend_args& args);
void run_softmax(flashattn_stream& stream, const flashattn_softmax_extend_args& args,
                 Workspace workspace);

flashattn_plan plan_softmax(flashattn_stream& stream, const flashattn_softmax_matmul_args& args);
void run_softmax(flashattn_stream& stream, const flashattn_softmax_matmul_args& args,
                 Workspace workspace);

flashattn_plan plan_merge(flashattn_stream& stream, const flashattn_merge_args& args);
void run_merge(flashattn_stream& stream, const flashattn_merge_args& args, Workspace workspace);

}  // namespace flashattn
