// Decoding for sequences that begin with the same pages. See docs/kernels/cpu.md.
#pragma once

#include "cpu/schedule.h"

namespace flashattn::cpu {

// Whether a call has the hint, and nothing that makes a shared key's score depend on the sequence.
bool may_share(const Attention& a);

// In floats: a thread's scratch memory, and the memory that all have in common.
int64_t sharing_scratch(const Attention& a);
int64_t sharing_memory(const Attention& a);

// Takes the place of run_decode.
void run_sharing(const Call& call, float* memory);

}  // namespace flashattn::cpu
