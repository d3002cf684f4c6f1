// The operations on plain rows: the softmax family, and copies.
#include <algorithm>

#include "tests/fuzz/operations.h"
#include "tests/fuzz/sequences.h"

namespace flashattn::fuzz {
namespace {

Shape draw_rows(Dice& dice, int most_rank) {
  Shape rows(dice.between(0, dice.one_in(4) ? most_rank : 2));
  const int64_t most = rows.size() > 2 ? 2 : 9;
  for (int64_t& size : rows) size = dice.one_in(30) ? 0 : dice.between(1, most);
  return rows;
}

// A few long rows are split among threads.
int64_t draw_columns(Dice& dice, const Shape& rows) {
  return dice.length() * (rows.size() < 2 && dice.one_in(10) ? dice.between(1, 500) : 1);
}

// The struct's tensors start at `first_tensor`.
template <class Args>
void draw_scoring(Call& c, Args& args, size_t first_tensor) {
  args.options = c.dice.bits() & (FLASHATTN_CAUSAL | FLASHATTN_SCALE | FLASHATTN_DIAGONAL);
  args.scale = c.dice.real(-2, 2);
  args.diagonal = c.dice.length() - 9;
  c.expose(args, first_tensor, first_tensor);
}

// The view of one part, without the axis of the parts.
Tensor part_of(Call& c, Tensor parts, int64_t part) {
  flashattn_tensor* t = c.tensors.slice(parts, 0, part, 1);
  --t->rank;
  std::copy_n(parts->shape + 1, t->rank, t->shape);
  std::copy_n(parts->strides + 1, t->rank, t->strides);
  return t;
}

}  // namespace

Outcome softmax(Call& c) {
  const Shape rows = draw_rows(c.dice, FLASHATTN_MAX_RANK - 1);
  const Shape shape = rows + Shape{draw_columns(c.dice, rows)};
  const Type type = any_floating(c.dice);
  flashattn_softmax_args s{};
  draw_scoring(c, s, offsetof(flashattn_softmax_args, scores));
  s.probs = c.tensors.output(type, shape);
  s.scores = c.dice.one_in(3) ? s.probs : c.tensors.input(type, shape);
  if (c.dice.one_in(2)) s.lse = c.tensors.output(kFp32, rows);
  c.damage();
  return c.make(flashattn_softmax_plan, flashattn_softmax, s);
}

Outcome softmax_extend(Call& c) {
  const Shape rows = draw_rows(c.dice, FLASHATTN_MAX_RANK - 1);
  const int64_t old = draw_columns(c.dice, rows);
  const int64_t fresh = draw_columns(c.dice, rows);
  const Type type = any_floating(c.dice);
  const auto last = static_cast<int>(rows.size());
  flashattn_softmax_extend_args s{};
  draw_scoring(c, s, offsetof(flashattn_softmax_extend_args, old_probs));
  s.probs = c.tensors.output(type, rows + Shape{old + fresh});
  s.old_probs = c.dice.one_in(3) ? c.tensors.slice(s.probs, last, 0, old)
                                 : c.tensors.input(type, rows + Shape{old});
  s.scores = c.dice.one_in(3) ? c.tensors.slice(s.probs, last, old, fresh)
                              : c.tensors.input(type, rows + Shape{fresh});
  if (c.dice.one_in(2)) s.lse = c.tensors.output(kFp32, rows);
  s.old_lse = s.lse != nullptr && c.dice.one_in(2) ? s.lse : c.tensors.input(kFp32, rows);
  c.damage();
  return c.make(flashattn_softmax_extend_plan, flashattn_softmax_extend, s);
}

Outcome softmax_matmul(Call& c) {
  Dice& dice = c.dice;
  const int64_t batch = draw_batch(dice);
  const int64_t k_heads = dice.between(1, 2);
  const int64_t q_heads = k_heads * dice.between(1, 3);
  const int64_t queries = dice.length() / 2;
  const int64_t keys = dice.length();
  const int64_t value_size = dice.one_in(30) ? 0 : draw_head_size(dice);
  const Type type = any_floating(dice);
  flashattn_softmax_matmul_args m{};
  draw_scoring(c, m, offsetof(flashattn_softmax_matmul_args, scores));
  m.scores = c.tensors.input(any_floating(dice), {batch, q_heads, queries, keys});
  m.v = c.tensors.input(type, {batch, keys, k_heads, value_size});
  m.out = c.tensors.output(type, {batch, queries, q_heads, value_size});
  if (dice.one_in(2)) m.lse = c.tensors.output(kFp32, {batch, queries, q_heads});
  c.damage();
  return c.make(flashattn_softmax_matmul_plan, flashattn_softmax_matmul, m);
}

Outcome merge(Call& c) {
  const Shape rows = draw_rows(c.dice, FLASHATTN_MAX_RANK - 2);
  const Shape shape = rows + Shape{c.dice.length() * c.dice.pick({1, 1, 1, 5})};
  const Shape parts{c.dice.between(0, c.dice.pick({3, 3, 70}))};
  const Type type = any_floating(c.dice);
  flashattn_merge_args m{};
  if (parts[0] > 0 && c.dice.one_in(3)) {
    m.outs = c.tensors.output(type, parts + shape);
    m.lses = c.tensors.output(kFp32, parts + rows);
    m.out = part_of(c, m.outs, c.dice.between(0, parts[0] - 1));
    m.lse = part_of(c, m.lses, c.dice.between(0, parts[0] - 1));
  } else {
    m.outs = c.tensors.input(type, parts + shape);
    m.lses = c.tensors.input(kFp32, parts + rows);
    m.out = c.tensors.output(type, shape);
    if (c.dice.one_in(2)) m.lse = c.tensors.output(kFp32, rows);
  }
  c.expose(m, 0, offsetof(flashattn_merge_args, outs));
  c.damage();
  return c.make(flashattn_merge_plan, flashattn_merge, m);
}

Outcome copy(Call& c) {
  Shape shape = draw_rows(c.dice, FLASHATTN_MAX_RANK - 1);
  if (!c.dice.one_in(4)) shape.push_back(draw_columns(c.dice, shape));
  const bool converts = c.dice.one_in(2);
  const Type type = converts ? any_floating(c.dice) : any_type(c.dice);
  Tensor to = c.tensors.output(type, shape);
  Tensor from = c.tensors.input(converts ? any_floating(c.dice) : type, shape);
  c.expose(to);
  c.expose(from);
  c.damage();
  return c.copy(to, from);
}

}  // namespace flashattn::fuzz
