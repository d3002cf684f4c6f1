#include "core/softmax.h"

#include <algorithm>

#include "core/arguments.h"

namespace flashattn {
namespace {

constexpr uint64_t kKnownOptions = FLASHATTN_CAUSAL | FLASHATTN_SCALE | FLASHATTN_DIAGONAL;

using Shape = std::array<int64_t, FLASHATTN_MAX_RANK>;

// The options of all but merge.
struct Scoring {
  float scale;
  bool causal;
  int64_t diagonal;
};

template <class Args>
Scoring read_scoring(const char* operation, const Args& args, int64_t rows, int64_t columns) {
  const Options options(operation, args.options, kKnownOptions);
  return {checked_scale(options.has(FLASHATTN_SCALE) ? args.scale : 1),
          options.has(FLASHATTN_CAUSAL),
          options.has(FLASHATTN_DIAGONAL) ? checked_diagonal(args.diagonal) : columns - rows};
}

void check_input(const Tensor& t, Device device, int least_rank, const char* axes) {
  t.require_on(device);
  t.require_floating();
  FA_REQUIRE(t.rank() >= least_rank, "%s has shape %s; expected rank %d or more: %s", t.name(),
             t.shape_text().c_str(), least_rank, axes);
}

// Checks a tensor whose type and shape follow from the others', if it is present.
void check_like(const Tensor& t, Device device, Type type, int rank, const int64_t* shape,
                const char* why) {
  if (!t) return;
  t.require_on(device);
  t.require_type(type);
  t.require_shape(rank, shape, why);
}

Shape with_columns(const Tensor& t, int64_t columns) {
  Shape shape{};
  std::copy_n(t.shape(), t.rank(), shape.begin());
  shape.at(t.rank() - 1) = columns;
  return shape;
}

int64_t stride_or_zero(const Tensor& t, int axis) { return t ? t.stride(axis) : 0; }

// An output that a plan lacks counts as packed.
int64_t output_stride(const Tensor& t, int rank, const int64_t* shape, int axis) {
  if (t) return t.stride(axis);
  int64_t stride = 1;
  for (int finer = axis + 1; finer < rank; ++finer) stride *= shape[finer];
  return stride;
}

Columns columns_of(const Tensor& t) {
  if (!t || t.elements() == 0) return {nullptr, 1};
  return {t.data(), t.size(-1) > 1 ? t.stride(-1) : 1};
}

float* floats_of(const Tensor& t) { return t ? static_cast<float*>(t.data()) : nullptr; }

// Whether `part` starts `offset` elements into `whole`, with the strides of its last axes.
bool lies_at(const Tensor& part, const Tensor& whole, int64_t offset) {
  if (part.elements() == 0 || whole.elements() == 0) return false;
  for (int axis = -part.rank(); axis < 0; ++axis) {
    if (part.size(axis) > 1 && part.stride(axis) != whole.stride(axis)) return false;
  }
  return part.data() == static_cast<char*>(whole.data()) + offset * bytes_of(whole.type());
}

void require_in_place_or_apart(const Tensor& output, const Tensor& input, int64_t offset) {
  if (!lies_at(input, output, offset)) output.require_apart_from({&input});
}

void require_one_part_or_apart(const Tensor& output, const Tensor& parts) {
  if (output.elements() == 0 || parts.elements() == 0) return;
  const uint64_t distance =
      reinterpret_cast<uintptr_t>(output.data()) - reinterpret_cast<uintptr_t>(parts.data());
  const uint64_t step = parts.stride(0) * bytes_of(parts.type());
  const uint64_t part = step == 0 ? 0 : lesser<uint64_t>(distance / step, parts.size(0) - 1);
  if (lies_at(output, parts, static_cast<int64_t>(part) * parts.stride(0))) {
    parts.require_writable({});
  } else {
    output.require_apart_from({&parts});
  }
}

// A plain softmax is one that extends nothing.
RowSoftmax validate_rows(const flashattn_stream& stream, const flashattn_softmax_extend_args& args,
                         bool extends) {
  const Device device = stream.device;
  const Tensor scores("scores", args.scores);
  const Tensor old_probs("old_probs", args.old_probs);
  const Tensor old_lse("old_lse", args.old_lse);
  const Tensor probs("probs", args.probs);
  const Tensor lse("lse", args.lse);
  check_input(scores, device, 1, "[..., columns]");
  const int rank = scores.rank();
  const char* const per_row = "a number for each row of scores";

  RowSoftmax s{};
  s.type = scores.type();
  s.columns = scores.size(-1);
  if (extends) {
    check_input(old_probs, device, 1, "[..., old columns]");
    s.old_columns = old_probs.size(-1);
    check_like(old_probs, device, s.type, rank, with_columns(scores, s.old_columns).data(),
               "the rows of scores");
    old_lse.require_present();
    check_like(old_lse, device, Type::kFp32, rank - 1, scores.shape(), per_row);
  }
  const Shape shape = with_columns(scores, s.old_columns + s.columns);
  check_like(probs, device, s.type, rank, shape.data(),
             extends ? "the old columns and then the new ones" : "that of scores");
  check_like(lse, device, Type::kFp32, rank - 1, scores.shape(), per_row);
  if (probs) {
    probs.require_writable({&old_lse, &lse});
    require_in_place_or_apart(probs, old_probs, 0);
    require_in_place_or_apart(probs, scores, s.old_columns * probs.stride(-1));
  }
  if (lse) {
    lse.require_writable({&scores, &old_probs});
    require_in_place_or_apart(lse, old_lse, 0);
  }

  for (int axis = 0; axis + 1 < rank; ++axis) {
    s.rows.add(shape[axis], {{scores.stride(axis), output_stride(probs, rank, shape.data(), axis),
                              stride_or_zero(lse, axis), stride_or_zero(old_probs, axis),
                              stride_or_zero(old_lse, axis)}});
  }
  // With nothing to write, there is no work.
  if (probs && probs.elements() == 0 && !lse) s.rows.count = 0;
  s.scores = columns_of(scores);
  s.probs = columns_of(probs);
  s.old_probs = columns_of(old_probs);
  s.lse = floats_of(lse);
  s.old_lse = floats_of(old_lse);
  s.queries = rank > 1 ? scores.size(-2) : 1;
  const Scoring scoring =
      read_scoring(extends ? "softmax_extend" : "softmax", args, s.queries, shape[rank - 1]);
  s.scale = scoring.scale;
  s.causal = scoring.causal;
  s.diagonal = scoring.diagonal - s.old_columns;
  return s;
}

RowSoftmax validate(const flashattn_stream& stream, const flashattn_softmax_args& args) {
  return validate_rows(stream,
                       {args.size, args.options, args.scale, args.diagonal, nullptr, nullptr,
                        args.scores, args.probs, args.lse},
                       false);
}

RowSoftmax validate(const flashattn_stream& stream, const flashattn_softmax_extend_args& args) {
  return validate_rows(stream, args, true);
}

SoftmaxMatmul validate(const flashattn_stream& stream, const flashattn_softmax_matmul_args& args) {
  const Device device = stream.device;
  const Tensor scores("scores", args.scores);
  const Tensor v("v", args.v);
  const Tensor out("out", args.out);
  const Tensor lse("lse", args.lse);
  for (const Tensor* input : {&scores, &v}) {
    input->require_on(device);
    input->require_floating();
  }
  scores.require_rank(4, "[batch, heads, queries, keys]");
  v.require_rank(4, "[batch, keys, heads, head size]");

  SoftmaxMatmul m{};
  m.batch = bounded(scores, 0, "batch", 0, kMaxTokens);
  m.q_heads = bounded(scores, 1, "number of heads", 0, kMaxHeads);
  m.queries = bounded(scores, 2, "number of queries", 0, kMaxTokens);
  m.keys = bounded(scores, 3, "number of keys", 0, kMaxTokens);
  m.k_heads = bounded(v, 2, "number of heads", 1, kMaxHeads);
  m.value_size = bounded(v, 3, "head size", 0, kMaxHeadSize);
  v.require_shape(4, Shape{m.batch, m.keys, m.k_heads, m.value_size}.data(),
                  "the batch and the keys of scores");
  FA_REQUIRE(m.q_heads % m.k_heads == 0, "v has %d heads; expected a divisor of the %d of scores",
             m.k_heads, m.q_heads);
  const Shape shape{m.batch, m.queries, m.q_heads, m.value_size};
  check_like(out, device, v.type(), 4, shape.data(), "[batch, queries, heads, head size of v]");
  check_like(lse, device, Type::kFp32, 3, shape.data(), "[batch, queries, heads]");
  for (const Tensor* output : {&out, &lse}) {
    if (*output) output->require_writable({&scores, &v, &out, &lse});
  }

  m.scores = scores.rows(true);
  std::swap(m.scores.token_stride, m.scores.head_stride);
  m.v = v.rows(true);
  const auto packed = [&](int axis) { return output_stride(out, 4, shape.data(), axis); };
  m.out = out ? out.rows(true) : Rows{nullptr, v.type(), packed(0), packed(1), packed(2), 1};
  m.lse = lse.rows(true);
  const Scoring scoring = read_scoring("softmax_matmul", args, m.queries, m.keys);
  m.scale = scoring.scale;
  m.band_end = scoring.causal
                   ? static_cast<int>(clamped<int64_t>(scoring.diagonal + 1, -m.queries, m.keys))
                   : m.keys;
  if (out && out.elements() == 0 && !lse) m.batch = 0;
  return m;
}

Merge validate(const flashattn_stream& stream, const flashattn_merge_args& args) {
  const Options none("merge", args.options, 0);
  const Device device = stream.device;
  const Tensor outs("outs", args.outs);
  const Tensor lses("lses", args.lses);
  const Tensor out("out", args.out);
  const Tensor lse("lse", args.lse);
  check_input(outs, device, 2, "[parts, ..., head size]");
  const int rank = outs.rank() - 1;
  const int64_t* const shape = outs.shape() + 1;
  lses.require_present();
  check_like(lses, device, Type::kFp32, rank, outs.shape(), "a number for each row of outs");
  check_like(out, device, outs.type(), rank, shape, "that of one part of outs");
  check_like(lse, device, Type::kFp32, rank - 1, shape, "that of one part of lses");

  Merge m{};
  m.type = outs.type();
  m.outs = columns_of(outs);
  m.out = columns_of(out);
  m.lses = floats_of(lses);
  m.lse = floats_of(lse);
  m.parts = bounded(outs, 0, "number of parts", 0, kMaxTokens);
  m.outs_part_stride = outs.stride(0);
  m.lses_part_stride = lses.stride(0);
  m.value_size = outs.size(-1);
  for (int axis = 0; axis + 1 < rank; ++axis) {
    m.rows.add(shape[axis], {{outs.stride(axis + 1), lses.stride(axis + 1),
                              output_stride(out, rank, shape, axis), stride_or_zero(lse, axis)}});
  }
  if (out && out.elements() == 0 && !lse) m.rows.count = 0;

  if (out) {
    out.require_writable({&lses, &lse});
    require_one_part_or_apart(out, outs);
  }
  if (lse) {
    lse.require_writable({&outs});
    require_one_part_or_apart(lse, lses);
  }
  return m;
}

bool has_work(const RowSoftmax& s) { return s.rows.count > 0; }
bool has_work(const SoftmaxMatmul& m) { return m.batch > 0 && m.queries > 0 && m.q_heads > 0; }
bool has_work(const Merge& m) { return m.rows.count > 0; }

template <class Call>
flashattn_plan plan(const Entry<const Queue&, const Call&, flashattn_plan&>& entry,
                    const Queue& queue, const Call& call) {
  if (!has_work(call)) return empty_plan("there is nothing to write");
  flashattn_plan described{};
  entry(queue, call, described);
  return described;
}

template <class Call>
void run(const Entry<const Queue&, const Call&, Workspace>& entry, const Queue& queue,
         const Call& call, Workspace workspace) {
  if (has_work(call)) entry(queue, call, workspace);
}

}  // namespace

flashattn_plan plan_softmax(flashattn_stream& stream, const flashattn_softmax_args& args) {
  return plan(stream.backend.plan_softmax, stream.queue, validate(stream, args));
}

void run_softmax(flashattn_stream& stream, const flashattn_softmax_args& args,
                 Workspace workspace) {
  FA_REQUIRE(args.probs != nullptr, "probs is missing");
  run(stream.backend.softmax, stream.queue, validate(stream, args), workspace);
}

flashattn_plan plan_softmax(flashattn_stream& stream, const flashattn_softmax_extend_args& args) {
  return plan(stream.backend.plan_softmax, stream.queue, validate(stream, args));
}

void run_softmax(flashattn_stream& stream, const flashattn_softmax_extend_args& args,
                 Workspace workspace) {
  FA_REQUIRE(args.probs != nullptr, "probs is missing");
  run(stream.backend.softmax, stream.queue, validate(stream, args), workspace);
}

flashattn_plan plan_softmax(flashattn_stream& stream, const flashattn_softmax_matmul_args& args) {
  return plan(stream.backend.plan_softmax_matmul, stream.queue, validate(stream, args));
}

void run_softmax(flashattn_stream& stream, const flashattn_softmax_matmul_args& args,
                 Workspace workspace) {
  FA_REQUIRE(args.out != nullptr, "out is missing");
  run(stream.backend.softmax_matmul, stream.queue, validate(stream, args), workspace);
}

flashattn_plan plan_merge(flashattn_stream& stream, const flashattn_merge_args& args) {
  return plan(stream.backend.plan_merge, stream.queue, validate(stream, args));
}

void run_merge(flashattn_stream& stream, const flashattn_merge_args& args, Workspace workspace) {
  FA_REQUIRE(args.out != nullptr, "out is missing");
  run(stream.backend.merge, stream.queue, validate(stream, args), workspace);
}

}  // namespace flashattn
