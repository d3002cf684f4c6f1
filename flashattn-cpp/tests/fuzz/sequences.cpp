#include "tests/fuzz/sequences.h"

#include <algorithm>
#include <numeric>

namespace flashattn::fuzz {
namespace {

void lay_out_pages(Call& c, int64_t spare, Sequences& s) {
  Dice& dice = c.dice;
  const int64_t size = dice.pick<int64_t>({dice.between(1, 20), 16, 48, 64, 128});
  const int64_t width = blocks_for(s.longest() + spare, size) + dice.between(0, 1);
  int64_t pages = dice.between(0, 1);
  for (const int64_t length : s.lengths) pages += blocks_for(length + spare, size);
  Shape free(pages);
  std::iota(free.begin(), free.end(), 0);
  Shape table(s.batch() * width, -1);
  for (int64_t b = 0; b < s.batch(); ++b) {
    const int64_t shared =
        b == 0 || spare > 0 ? 0 : dice.pick({int64_t{0}, dice.between(0, width), width, width});
    for (int64_t i = 0; i < blocks_for(s.lengths[b] + spare, size); ++i) {
      if (i < shared && table[(b - 1) * width + i] >= 0) {
        table[b * width + i] = table[(b - 1) * width + i];
        continue;
      }
      std::swap(free[dice.between(0, static_cast<int64_t>(free.size()) - 1)], free.back());
      table[b * width + i] = free.back();
      free.pop_back();
    }
  }
  s.axes = {pages, size};
  s.capacity = width * size;
  s.page_table = c.tensors.ints({s.batch(), width}, table);
}

}  // namespace

int64_t Sequences::longest() const {
  if (form == Form::kDense) return capacity;
  return lengths.empty() ? 0 : *std::max_element(lengths.begin(), lengths.end());
}

int64_t draw_batch(Dice& dice) { return dice.one_in(40) ? 0 : dice.between(1, 3); }

int64_t draw_head_size(Dice& dice) {
  return dice.one_in(40)
             ? dice.between(1, 576)
             : dice.pick({dice.between(1, 40), 8 * dice.between(1, 8), 32 * dice.between(1, 4)});
}

Sequences lay_out(Call& c, Form form, Shape lengths, int64_t spare) {
  Sequences s{form, std::move(lengths), {}};
  if (form == Form::kRagged) {
    s.start = c.dice.between(0, 1);
    Shape offsets{s.start};
    for (const int64_t length : s.lengths) offsets.push_back(offsets.back() + length);
    s.capacity = offsets.back() + c.dice.between(0, 1);
    s.axes = {s.capacity};
    s.offsets = c.tensors.ints({s.batch() + 1}, offsets);
    return s;
  }
  if (form == Form::kDense) {
    s.capacity = s.lengths.empty() ? 1 : s.lengths[0];
    std::fill(s.lengths.begin(), s.lengths.end(), s.capacity);
  } else {
    s.capacity = s.longest() + spare + c.dice.between(0, 1);
    s.counts = c.tensors.ints({s.batch()}, s.lengths);
  }
  s.axes = {s.batch(), s.capacity};
  if (form == Form::kPaged) lay_out_pages(c, spare, s);
  return s;
}

Sequences draw_queries(Call& c, Form form) {
  const int64_t batch = draw_batch(c.dice);
  const int64_t most = c.dice.pick({1, 1, 4, 4, 20, 20, 70, 140});
  Shape lengths(batch);
  for (int64_t& length : lengths) length = c.dice.between(c.dice.one_in(8) ? 0 : 1, most);
  return lay_out(c, form, lengths);
}

Sequences draw_keys(Call& c, Form form, int64_t batch, int64_t spare) {
  Shape lengths(batch);
  // Long sequences are split among threads.
  for (int64_t& length : lengths) length = c.dice.length() * (c.dice.one_in(100) ? 8 : 1);
  return lay_out(c, form, lengths, spare);
}

Tensor draw_parents(Call& c, const Sequences& tokens) {
  const bool is_ragged = tokens.form == Form::kRagged;
  Shape parents((is_ragged ? 1 : tokens.batch()) * tokens.capacity, INT32_MAX);
  int64_t start = tokens.start;
  for (const int64_t length : tokens.lengths) {
    const int64_t reach = c.dice.pick<int64_t>({1, 2, 6, length});
    for (int64_t i = 0; i < length; ++i) {
      parents[start + i] = c.dice.between(std::max<int64_t>(i - reach, -1), i - 1);
    }
    start += is_ragged ? length : tokens.capacity;
  }
  return c.tensors.ints(tokens.axes, parents);
}

Stored draw_stored(Call& c, Type type, const Shape& rows, int64_t channels, bool is_output) {
  const int64_t elements = type == kMla656 ? 656 : type == kUint4x2 ? channels / 2 : channels;
  const Shape shape = rows + Shape{elements};
  Stored stored{is_output ? c.tensors.output(type, shape) : c.tensors.input(type, shape)};
  if (type.bytes() > 1 || type == kMla656) return stored;
  for (Tensor* factor : {&stored.scale, &stored.zero}) {
    if (c.dice.one_in(3) && !(factor == &stored.scale && type.is_integer())) continue;
    *factor = c.tensors.input(kFp32, thinned(c.dice, rows + Shape{channels}));
  }
  return stored;
}

Type draw_cache_type(Dice& dice, Type floating, int64_t channels) {
  const Type type = dice.one_in(2) ? floating : any_quantised(dice);
  return type == kUint4x2 && channels % 2 != 0 ? kUint8 : type;
}

}  // namespace flashattn::fuzz
