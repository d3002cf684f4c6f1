// Our kernels in PyTorch's dispatcher.
//
// The one for scaled_dot_product_attention decides who serves a call. It sends ours on, with a
// Ticket, to _scaled_dot_product_flash_attention_for_cpu, whose derivative PyTorch knows on any
// device. The kernels for that and for its backward run flashattn if they get a ticket, and
// otherwise PyTorch's own code.
//
// They stay registered for good, so that uninstalling is safe while calls run, and before backward.
#pragma once

namespace flashattn::torch {

void install(bool cuda);
void uninstall();

}  // namespace flashattn::torch
