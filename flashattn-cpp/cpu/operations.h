// The CPU's operations, as Backend describes them.
#pragma once

#include "common/backend.h"

namespace flashattn::cpu {

void copy(const Queue& queue, const Copy& copy);

void plan_attention(const Queue& queue, const Attention& a, flashattn_plan& plan);
void attention(const Queue& queue, const Attention& a, Workspace workspace);
void measure_tables(const Attention& a, uint64_t& bytes);
void prepare_tables(const Queue& queue, const Attention& a);
void blank_padding(const Queue& queue, const Attention& a);

void plan_backward(const Queue& queue, const Backward& b, flashattn_plan& plan);
void backward(const Queue& queue, const Backward& b, Workspace workspace);

void append(const Queue& queue, const Append& a);

void summarize(const Queue& queue, const Summarize& s);

void plan_select(const Queue& queue, const Select& s, flashattn_plan& plan);
void select(const Queue& queue, const Select& s, Workspace workspace);

void plan_quantize(const Queue& queue, const Quantize& z, flashattn_plan& plan);
void quantize(const Queue& queue, const Quantize& z, Workspace workspace);

void plan_softmax(const Queue& queue, const RowSoftmax& s, flashattn_plan& plan);
void softmax(const Queue& queue, const RowSoftmax& s, Workspace workspace);

void plan_softmax_matmul(const Queue& queue, const SoftmaxMatmul& m, flashattn_plan& plan);
void softmax_matmul(const Queue& queue, const SoftmaxMatmul& m, Workspace workspace);

void plan_merge(const Queue& queue, const Merge& m, flashattn_plan& plan);
void merge(const Queue& queue, const Merge& m, Workspace workspace);

}  // namespace flashattn::cpu
