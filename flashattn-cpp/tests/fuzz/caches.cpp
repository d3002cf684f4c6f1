// The operations that write or summarise a cache, and the quantiser.
#include "tests/fuzz/operations.h"
#include "tests/fuzz/sequences.h"

namespace flashattn::fuzz {
namespace {

void draw_rotation(Call& c, const Sequences& fresh, int64_t places, Type type, int64_t head_size,
                   flashattn_append_args& a) {
  Dice& dice = c.dice;
  a.options |= dice.pick({FLASHATTN_ROTARY_INTERLEAVED, FLASHATTN_ROTARY_HALVES});
  const int64_t pairs = dice.between(1, head_size / 2);
  a.rotary_start = dice.between(0, head_size - 2 * pairs);
  if (dice.one_in(2)) {
    places = dice.between(1, 20);
    Shape positions((fresh.offsets ? 1 : fresh.batch()) * fresh.capacity);
    for (int64_t& position : positions) position = dice.between(0, places - 1);
    a.positions = c.tensors.ints(fresh.axes, positions);
  }
  a.cos = c.tensors.input(kFp32, {places, pairs});
  a.sin = c.tensors.input(kFp32, {places, pairs});
  const Shape rows = fresh.axes + Shape{dice.between(1, 4)};
  if (dice.one_in(2)) {
    a.q = c.tensors.output(type, rows + Shape{head_size});
  } else if (dice.one_in(2)) {
    a.q_rotary = c.tensors.output(type, rows + Shape{head_size - a.rotary_start});
  }
}

}  // namespace

Outcome append(Call& c) {
  Dice& dice = c.dice;
  const Sequences fresh = draw_queries(c, dice.pick({Form::kDense, Form::kRagged}));
  const Sequences cache =
      draw_keys(c, dice.pick({Form::kPadded, Form::kPaged}), fresh.batch(), fresh.longest());
  const Type type = any_floating(dice);
  const bool is_mla656 = dice.one_in(10);
  const bool wants_dynamic_scales = !is_mla656 && dice.one_in(3);
  const int64_t heads = dice.between(1, 3);
  const Shape rows = cache.axes + Shape{heads};

  flashattn_append_args a{};
  bool holds_integers = false;
  const auto draw_side = [&](int64_t channels, Tensor& source, Tensor& stored, Tensor& scale,
                             Tensor& zero) {
    const Type cached = is_mla656 ? kMla656 : draw_cache_type(dice, any_floating(dice), channels);
    const Stored side = draw_stored(c, cached, rows, channels, true);
    source = c.tensors.input(type, fresh.axes + Shape{heads, channels});
    stored = side.tensor;
    scale = side.scale;
    zero = side.zero;
    if (wants_dynamic_scales && cached.bytes() == 1) {
      a.options |= FLASHATTN_DYNAMIC_SCALES;
      scale = c.tensors.output(kFp32, rows + Shape{1});
      if (zero == nullptr && cached.code == FLASHATTN_TYPE_UINT) {
        zero = c.tensors.input(kFp32, {1, 1, 1, 1});
      }
    }
    holds_integers |= cached.is_integer();
  };
  const int64_t head_size = is_mla656 ? 576 : draw_head_size(dice);
  draw_side(head_size, a.k_new, a.k, a.k_scale, a.k_zero);
  if (!is_mla656 && !dice.one_in(4)) {
    draw_side(draw_head_size(dice), a.v_new, a.v, a.v_scale, a.v_zero);
  }
  if (head_size > 1 && dice.one_in(2)) {
    draw_rotation(c, fresh, cache.longest() + fresh.longest(), type, head_size, a);
  }
  if (a.positions == nullptr && dice.one_in(3)) a.parents = draw_parents(c, fresh);
  if (holds_integers) c.tensors.spoil_by_any_bits();
  a.cu_q = fresh.offsets;
  a.k_len = cache.counts;
  a.page_table = cache.page_table;
  if (dice.one_in(2)) a.new_k_len = c.tensors.output(kInt32, {fresh.batch()});
  c.expose(a, offsetof(flashattn_append_args, k_new), offsetof(flashattn_append_args, k_new));
  c.damage();
  return c.make(flashattn_append_plan, flashattn_append, a);
}

Outcome summarize(Call& c) {
  Dice& dice = c.dice;
  const Form form = dice.pick({Form::kDense, Form::kPadded, Form::kRagged, Form::kPaged});
  const Sequences keys = draw_keys(c, form, draw_batch(dice));
  const int64_t heads = dice.between(1, 3);
  const int64_t head_size = draw_head_size(dice);
  const Type type = draw_cache_type(dice, any_floating(dice), head_size);
  const Stored k = draw_stored(c, type, keys.axes + Shape{heads}, head_size);

  flashattn_summarize_args s{};
  s.block_k = dice.pick({64, 64, 128, 192});
  s.k = k.tensor;
  s.k_scale = k.scale;
  s.k_zero = k.zero;
  s.cu_k = keys.offsets;
  s.k_len = keys.counts;
  s.page_table = keys.page_table;
  if (keys.counts != nullptr && dice.one_in(2)) {
    Shape old = keys.lengths;
    for (int64_t& length : old) length = dice.between(0, length);
    s.old_k_len = c.tensors.ints({keys.batch()}, old);
  }
  if (dice.one_in(2)) s.weights = c.tensors.input(kFp32, {heads, s.block_k, head_size});
  Shape blocks = keys.axes;
  blocks.back() = blocks_for(blocks.back(), s.block_k);
  s.summaries = c.tensors.output(kFp32, blocks + Shape{heads, head_size});
  c.expose(s, offsetof(flashattn_summarize_args, k), offsetof(flashattn_summarize_args, k));
  c.damage();
  return c.make(flashattn_summarize_plan, flashattn_summarize, s);
}

Outcome quantize(Call& c) {
  Dice& dice = c.dice;
  const Form form = dice.pick({Form::kDense, Form::kPadded, Form::kRagged});
  const Sequences tokens = draw_keys(c, form, draw_batch(dice));
  const Shape row{dice.between(1, 3), draw_head_size(dice)};
  const Shape by_channel = Shape{tokens.batch(), 1} + row;

  flashattn_quantize_args z{};
  z.input = c.tensors.input(any_floating(dice), tokens.axes + row);
  z.offsets = tokens.offsets;
  z.lengths = tokens.counts;
  z.codes = c.tensors.output(any_eight_bit(dice), tokens.axes + row);
  z.scale_block = 64 * dice.between(1, 3);
  z.options = dice.one_in(2) ? FLASHATTN_SCALE_BLOCK : 0;
  const Shape by_block{tokens.batch(), blocks_for(tokens.longest(), z.scale_block), row[0], 1};
  z.scale = c.tensors.output(kFp32, z.options != 0 ? by_block : thinned(dice, by_channel));
  if (dice.one_in(2)) z.mean = c.tensors.output(kFp32, by_channel);
  c.expose(z, offsetof(flashattn_quantize_args, input), offsetof(flashattn_quantize_args, input));
  c.damage();
  return c.make(flashattn_quantize_plan, flashattn_quantize, z);
}

}  // namespace flashattn::fuzz
