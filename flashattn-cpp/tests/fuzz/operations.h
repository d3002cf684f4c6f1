// Each of these draws a valid call of one operation, lets it be damaged, and makes it.
#pragma once

#include "tests/fuzz/call.h"

namespace flashattn::fuzz {

Outcome attention(Call& c);
Outcome backward(Call& c);
Outcome select(Call& c);

Outcome append(Call& c);
Outcome summarize(Call& c);
Outcome quantize(Call& c);

Outcome softmax(Call& c);
Outcome softmax_extend(Call& c);
Outcome softmax_matmul(Call& c);
Outcome merge(Call& c);
Outcome copy(Call& c);

}  // namespace flashattn::fuzz
