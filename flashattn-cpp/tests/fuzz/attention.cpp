// The operations that take attention's arguments.
#include <algorithm>

#include "tests/fuzz/operations.h"
#include "tests/fuzz/sequences.h"

namespace flashattn::fuzz {
namespace {

constexpr int64_t kMostTokens = 1'000'000'000;

Form unpaged_form(Dice& dice) { return dice.pick({Form::kDense, Form::kPadded, Form::kRagged}); }

// Draws the parts of a forward call, which come in the order of these functions.
struct Forward {
  Forward(Call& call, Form form)
      : c(call),
        dice(call.dice),
        queries(draw_queries(c, unpaged_form(dice))),
        keys(draw_keys(c, form, queries.batch())),
        type(any_floating(dice)),
        k_heads(dice.between(1, 2)),
        q_heads(k_heads * dice.between(1, queries.longest() <= 4 && dice.one_in(3) ? 40 : 3)),
        head_size(draw_head_size(dice)),
        value_size(dice.one_in(2) ? head_size : draw_head_size(dice)) {
    a.cu_q = queries.offsets;
    a.cu_k = keys.offsets;
    a.q_len = queries.counts;
    a.k_len = keys.counts;
    a.page_table = keys.page_table;
    c.expose(a, offsetof(flashattn_attention_args, q), offsetof(flashattn_attention_args, q));
  }

  void floating_inputs() {
    a.q = c.tensors.input(type, by_query({head_size}));
    a.k = c.tensors.input(type, by_key({head_size}));
    a.v = c.tensors.input(type, by_key({value_size}));
  }

  void cached_inputs() {
    a.q = c.tensors.input(type, by_query({head_size}));
    set_keys(draw_cache_type(dice, type, head_size));
    const Stored v =
        draw_stored(c, draw_cache_type(dice, type, value_size), by_key({}), value_size);
    a.v = v.tensor;
    a.v_scale = v.scale;
    a.v_zero = v.zero;
  }

  void latent_inputs() {
    const bool is_mla656 = queries.longest() <= 20 && dice.one_in(4);
    head_size = is_mla656 ? 576 : head_size;
    a.v_from_k = value_size = is_mla656 ? 512 : dice.between(1, head_size);
    a.options |= FLASHATTN_V_FROM_K;
    const bool in_parts = value_size < head_size && dice.one_in(2);
    a.q = c.tensors.input(type, by_query({in_parts ? value_size : head_size}));
    if (in_parts) a.q_rotary = c.tensors.input(type, by_query({head_size - value_size}));
    set_keys(is_mla656 ? kMla656 : draw_cache_type(dice, type, head_size));
  }

  void eight_bit_inputs() {
    type = dice.pick({kFp16, kBf16});
    const Type q = any_eight_bit(dice);
    a.q = c.tensors.input(q, by_query({head_size}));
    a.k = c.tensors.input(q == kInt8 ? q : dice.pick({kE4m3, kE5m2}), by_key({head_size}));
    a.v = c.tensors.input(any_eight_bit(dice), by_key({value_size}));
    a.scale_block = maybe(2, FLASHATTN_SCALE_BLOCK) ? 64 * dice.between(1, 2) : 0;
    const auto scales = [&](int64_t tokens, int64_t heads, int64_t channels) -> Tensor {
      const int64_t blocks = a.scale_block == 0 ? 1 : blocks_for(tokens, a.scale_block);
      if (dice.one_in(4)) return nullptr;
      return c.tensors.input(kFp32, thinned(dice, {keys.batch(), blocks, heads, channels}));
    };
    a.q_scale = scales(queries.longest(), q_heads, 1);
    a.k_scale = scales(keys.longest(), k_heads, 1);
    a.v_scale = scales(1, k_heads, value_size);
  }

  // A narrow window somewhere in as many keys as there may be, which are all one in memory.
  void far_inputs() {
    c.vouch();
    const int64_t tokens = kMostTokens - dice.between(0, 1) * dice.length();
    a.q = c.tensors.input(type, by_query({head_size}));
    for (Tensor* side : {&a.k, &a.v}) {
      flashattn_tensor* t =
          c.tensors.input(type, {keys.batch(), 1, k_heads, side == &a.k ? head_size : value_size});
      t->shape[1] = tokens;
      t->strides[1] = 0;
      *side = t;
    }
    bands();
    a.options |= FLASHATTN_WINDOW_LEFT | FLASHATTN_WINDOW_RIGHT;
    a.diagonal += dice.pick({tokens, dice.between(0, tokens), int64_t{INT32_MAX}});
    a.chunk = dice.pick({a.chunk, tokens - a.chunk, int64_t{INT32_MAX}});
  }

  // What does not depend on a key's position.
  void formulas() {
    a.scale = maybe(3, FLASHATTN_SCALE) ? dice.real(-1, 1) : 0;
    a.softcap = maybe(4, FLASHATTN_SOFTCAP) ? dice.real(0.1, 50) : 0;
    maybe(4, FLASHATTN_BATCH_INVARIANT);
    if (dice.one_in(4)) a.sinks = c.tensors.input(kFp32, {q_heads});
  }

  // All numbers are set, since damage may switch an option on.
  void bands() {
    maybe(2, FLASHATTN_CAUSAL);
    for (const int option : {FLASHATTN_DIAGONAL, FLASHATTN_WINDOW_LEFT, FLASHATTN_WINDOW_RIGHT,
                             FLASHATTN_CHUNK, FLASHATTN_DROPOUT}) {
      maybe(4, option);
    }
    a.diagonal = dice.length();
    a.diagonal -= dice.length();
    a.window_left = dice.length();
    a.window_right = dice.length();
    a.chunk = 1 + dice.length();
    a.dropout = dice.real(0, 1);
    a.seed = dice.bits();
    a.offset = dice.extreme();
    if ((a.options & FLASHATTN_DROPOUT) != 0 && dice.one_in(3))
      a.device_offset = c.tensors.input(kInt32, {1});
    if (dice.one_in(4)) a.alibi = c.tensors.input(kFp32, {q_heads});
  }

  // Only where each sequence has a key for each of its drafts, or none at all.
  void trees() {
    for (int64_t b = 0; b < keys.batch(); ++b) {
      if (0 < keys.lengths[b] && keys.lengths[b] < queries.lengths[b]) return;
    }
    a.options = (a.options | FLASHATTN_CAUSAL) & ~uint64_t{FLASHATTN_DIAGONAL};
    a.parents = draw_parents(c, queries);
  }

  void tables() {
    if (dice.one_in(4)) {
      const Shape shape = thinned(dice, by_score());
      a.bias = c.tensors.input(dice.pick({type, kFp32}), shape);
    }
    if (dice.one_in(4)) a.mask = c.tensors.input(kBool, thinned(dice, by_score()));
    if (dice.one_in(4)) ranges();
    if ((a.bias || a.mask || a.ranges) && dice.one_in(2)) c.prepare_mask(a);
  }

  void ranges() {
    const Shape rows = thinned(dice, {keys.batch(), q_heads, queries.longest()});
    const int64_t count = dice.between(1, FLASHATTN_MAX_RANGES);
    Shape bounds(rows[0] * rows[1] * rows[2] * count * 2);
    for (int64_t& bound : bounds) {
      bound = dice.one_in(20) ? INT32_MAX : dice.between(0, keys.longest() + 1);
    }
    a.ranges = c.tensors.ints(rows + Shape{count, 2}, bounds);
  }

  // Returns the shape of the rows of a mask or of lists.
  Shape block_sizes() {
    a.options |= FLASHATTN_BLOCKS;
    a.block_q = dice.pick({1, 1, 16, 48, 128});
    a.block_k = dice.pick({64, 64, 128, 192});
    return {keys.batch(), dice.pick<int64_t>({1, k_heads, q_heads}),
            blocks_for(queries.longest(), a.block_q)};
  }

  // Those of lists, which may be packed if q is ragged.
  Shape list_rows(const Shape& padded) {
    if (queries.offsets == nullptr || dice.one_in(2)) return padded;
    return {queries.capacity / a.block_q + (a.block_q > 1 ? queries.batch() : 0), padded[1]};
  }

  void blocks() {
    Shape rows = block_sizes();
    rows[0] = dice.one_in(4) ? 1 : rows[0];
    const int64_t count = blocks_for(keys.longest(), a.block_k);
    if (dice.one_in(2)) {
      a.block_mask = c.tensors.input(kBool, rows + Shape{count});
      return;
    }
    const int64_t width = dice.between(0, count + 1);
    rows = list_rows(rows);
    Shape entries(rows[0] * rows[1] * (rows.size() > 2 ? rows[2] : 1) * width);
    for (size_t n = 0; n < entries.size(); ++n) {
      const bool is_first = n % width == 0;
      const int64_t last = is_first ? -1 : entries[n - 1];
      const bool has_ended = (!is_first && last < 0) || dice.one_in(5);
      entries[n] = has_ended ? -1 : last + dice.between(1, 2);
    }
    a.block_lists = c.tensors.ints(rows + Shape{width}, entries);
  }

  void indices() {
    const int64_t width = dice.between(0, dice.pick({5, 70, 140}));
    Shape entries((queries.offsets ? 1 : queries.batch()) * queries.capacity * width);
    // Without pages an entry has to suit its own sequence, and these suit all.
    int64_t slots = keys.page_table ? keys.axes[0] * keys.axes[1] : keys.capacity;
    for (const int64_t length : keys.lengths) {
      if (!keys.page_table && length > 0) slots = std::min(slots, length);
    }
    for (int64_t& entry : entries) entry = dice.between(-1 - slots / 4, slots - 1);
    a.indices = c.tensors.ints(queries.axes + Shape{width}, entries);
  }

  void outputs() {
    maybe(3, FLASHATTN_ALL_ROWS);
    a.out = c.tensors.output(type, by_query({value_size}));
    if (!dice.one_in(4)) a.lse = c.tensors.output(kFp32, by_query({}));
    if (dice.one_in(4)) {
      a.row_max = c.tensors.output(kFp32, by_query({}));
      a.row_sum = c.tensors.output(kFp32, by_query({}));
    }
  }

  Shape by_query(const Shape& rest) const { return queries.axes + Shape{q_heads} + rest; }
  Shape by_key(const Shape& rest) const { return keys.axes + Shape{k_heads} + rest; }
  Shape by_score() const { return {keys.batch(), q_heads, queries.longest(), keys.longest()}; }

  bool maybe(int one_in, int option) {
    const bool is_set = dice.one_in(one_in);
    a.options |= is_set ? option : 0;
    return is_set;
  }

  void set_keys(Type stored) {
    const Stored k = draw_stored(c, stored, by_key({}), head_size);
    a.k = k.tensor;
    a.k_scale = k.scale;
    a.k_zero = k.zero;
  }

  Call& c;
  Dice& dice;
  const Sequences queries;
  const Sequences keys;
  Type type;
  int64_t k_heads;
  int64_t q_heads;
  int64_t head_size;
  int64_t value_size;
  flashattn_attention_args a{};
};

Form any_form(Dice& dice) {
  return dice.pick({Form::kDense, Form::kPadded, Form::kRagged, Form::kPaged, Form::kPaged});
}

}  // namespace

Outcome attention(Call& c) {
  Forward f(c, any_form(c.dice));
  const bool is_far = f.keys.form == Form::kDense && c.dice.one_in(8);
  const bool has_eight_bits = !is_far && c.dice.one_in(6);
  if (is_far) {
    f.far_inputs();
  } else if (has_eight_bits) {
    f.eight_bit_inputs();
  } else if (c.dice.one_in(4)) {
    f.latent_inputs();
  } else {
    f.cached_inputs();
  }
  f.formulas();
  f.outputs();
  f.maybe(2, FLASHATTN_SHARED_PREFIX);
  if (!has_eight_bits && f.type.bytes() == 2 && f.maybe(8, FLASHATTN_PRECISION)) {
    f.a.precision = c.dice.between(FLASHATTN_PRECISION_FP16, FLASHATTN_PRECISION_BF16);
  }
  if (!is_far && !has_eight_bits && c.dice.one_in(5)) {
    f.indices();
  } else if (!is_far) {
    f.bands();
    if (c.dice.one_in(3)) f.trees();
    f.tables();
    if (c.dice.one_in(3)) f.blocks();
    if (f.a.lse != nullptr && c.dice.one_in(6)) f.a.probs = c.tensors.output(f.type, f.by_score());
  }
  c.damage();
  return c.make(flashattn_attention_plan, flashattn_attention, f.a);
}

Outcome backward(Call& c) {
  Forward f(c, unpaged_form(c.dice));
  f.floating_inputs();
  f.formulas();
  f.bands();
  f.tables();
  if (c.dice.one_in(3)) f.blocks();
  f.a.out = c.tensors.input(f.type, f.by_query({f.value_size}));
  f.a.lse = c.tensors.input(kFp32, f.by_query({}));

  flashattn_backward_args b{};
  b.options = c.dice.one_in(2) ? FLASHATTN_DETERMINISTIC : 0;
  if (c.dice.one_in(4)) b.options |= FLASHATTN_MERGED_LSE;
  b.d_out = c.tensors.input(f.type, f.by_query({f.value_size}));
  if (c.dice.one_in(3)) b.d_lse = c.tensors.input(kFp32, f.by_query({}));
  b.dq = c.tensors.output(f.type, f.by_query({f.head_size}));
  b.dk = c.tensors.output(f.type, f.by_key({f.head_size}));
  b.dv = c.tensors.output(f.type, f.by_key({f.value_size}));
  if (f.a.sinks != nullptr && !c.dice.one_in(3)) b.d_sinks = c.tensors.output(kFp32, {f.q_heads});
  if (f.a.bias != nullptr && c.dice.one_in(2)) {
    b.d_bias = c.tensors.output(kFp32, Shape(f.a.bias->shape, f.a.bias->shape + f.a.bias->rank));
  }
  c.expose(b, 0, offsetof(flashattn_backward_args, d_out));
  c.damage();
  b.forward = c.sealed(f.a);
  return c.make(flashattn_backward_plan, flashattn_backward, b);
}

Outcome select(Call& c) {
  Forward f(c, any_form(c.dice));
  f.cached_inputs();
  f.bands();
  f.a.options |= FLASHATTN_CAUSAL;
  const Shape rows = f.list_rows(f.block_sizes());
  f.a.block_lists =
      c.tensors.output(kInt32, rows + Shape{blocks_for(f.keys.longest(), f.a.block_k)});

  flashattn_select_args s{};
  s.best_blocks = c.dice.between(0, c.dice.pick({2, 2, 64}));
  s.first_blocks = c.dice.between(0, 2);
  s.newest_blocks = c.dice.between(1, 2);
  s.dense_below = c.dice.one_in(3) ? c.dice.length() : 0;
  Shape blocks = f.keys.axes;
  blocks.back() = blocks_for(blocks.back(), f.a.block_k);
  s.summaries = c.tensors.input(kFp32, blocks + Shape{f.k_heads, f.head_size});
  c.expose(s, offsetof(flashattn_select_args, attention),
           offsetof(flashattn_select_args, summaries));
  c.damage();
  s.attention = c.sealed(f.a);
  return c.make(flashattn_select_plan, flashattn_select, s);
}

}  // namespace flashattn::fuzz
