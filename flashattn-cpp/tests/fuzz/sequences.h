// Valid queries, keys and caches, in each of their forms.
#pragma once

#include "tests/fuzz/call.h"

namespace flashattn::fuzz {

enum class Form { kDense, kPadded, kRagged, kPaged };

// Where the tokens of a batch of sequences lie.
struct Sequences {
  Form form;
  Shape lengths;
  // The sizes of a tensor's axes before the heads.
  Shape axes;
  // Each is null unless the form has it.
  Tensor offsets = nullptr;
  Tensor counts = nullptr;
  Tensor page_table = nullptr;
  // Where the first sequence starts, if they are ragged.
  int64_t start = 0;
  // The most tokens that the offsets or counts could give one sequence.
  int64_t capacity = 0;

  int64_t batch() const { return static_cast<int64_t>(lengths.size()); }
  int64_t longest() const;
};

int64_t draw_batch(Dice& dice);
int64_t draw_head_size(Dice& dice);

// Dense sequences all take the first length. Each has room for `spare` more tokens.
Sequences lay_out(Call& c, Form form, Shape lengths, int64_t spare = 0);
Sequences draw_queries(Call& c, Form form);
// Paged ones may begin with the pages of the sequence before them, unless they have room to spare.
Sequences draw_keys(Call& c, Form form, int64_t batch, int64_t spare = 0);

// A tree of drafts for each sequence of `tokens`.
Tensor draw_parents(Call& c, const Sequences& tokens);

// Keys or values.
struct Stored {
  Tensor tensor = nullptr;
  Tensor scale = nullptr;
  Tensor zero = nullptr;
};

// In a quantised type it may have scales and zero points. `channels` suits the type.
Stored draw_stored(Call& c, Type type, const Shape& rows, int64_t channels, bool is_output = false);

// A cache's type for keys or values of so many channels.
Type draw_cache_type(Dice& dice, Type floating, int64_t channels);

inline int64_t blocks_for(int64_t tokens, int64_t block) { return (tokens + block - 1) / block; }

}  // namespace flashattn::fuzz
