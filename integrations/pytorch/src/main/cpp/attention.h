// PyTorch's attention as calls of flashattn. The same code serves the CPU and CUDA.
#pragma once

#include <array>
#include <optional>

#include "tensor.h"
#include "ticket.h"

namespace flashattn::torch {

// What forward and backward have in common.
struct Inputs {
  Tensor q, k, v, mask;
  bool causal;
  std::optional<double> scale;
};

// Null if we serve the call. Whatever PyTorch would refuse has a reason too, and so gets PyTorch's
// own error. The texts are static.
const char* why_not(const Inputs& inputs, double dropout, bool grouped);

// Gives the output and lse.
std::array<Tensor, 2> forward(const Inputs& inputs, const Ticket& ticket);

// Gives the gradients of q, k and v.
std::array<Tensor, 3> backward(const Inputs& inputs, const Ticket& ticket, const Tensor& out,
                               const Tensor& lse, const Tensor& d_out);

}  // namespace flashattn::torch
