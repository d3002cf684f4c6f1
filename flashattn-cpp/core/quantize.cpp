#include "core/quantize.h"

#include "core/eight_bit.h"

namespace flashattn {
namespace {

struct Tensors {
  explicit Tensors(const flashattn_quantize_args& args)
      : input("input", args.input),
        offsets("offsets", args.offsets),
        lengths("lengths", args.lengths),
        codes("codes", args.codes),
        scale("scale", args.scale),
        mean("mean", args.mean) {}

  Tensor input, offsets, lengths, codes, scale, mean;
};

void read_input(const Tensors& t, Device device, Quantize& z) {
  t.input.require_floating();
  t.input.require_on(device);
  z.batch = count_sequences(t.input, t.offsets, device);
  z.tokens = bounded(t.input, -3, "number of tokens", 0, kMaxTokens);
  z.heads = bounded(t.input, -2, "number of heads", 1, kMaxHeads);
  const int64_t all_heads = int64_t{z.batch} * z.heads;
  FA_REQUIRE(all_heads <= int64_t{1} << 29,
             "input has %lld heads in all its sequences; expected 2^29 at most",
             static_cast<long long>(all_heads));
  z.channels = bounded(t.input, -1, "head size", 1, kMaxHeadSize);
  FA_REQUIRE(!t.offsets || !t.lengths,
             "lengths and offsets are both set; expected one of them at most");
  check_vector(t.lengths, device, Type::kInt32, z.batch, "a length for each sequence");
  z.input = t.input.rows(!t.offsets);
  z.offsets = t.offsets.vector<const int32_t>();
  z.lengths = t.lengths.vector<const int32_t>();
}

void read_scale(const Tensors& t, Device device, Quantize& z) {
  const Tensor& scale = t.scale;
  scale.require_on(device);
  scale.require_type(Type::kFp32);
  scale.require_rank(4, "[batch, blocks, heads, channels]");
  if (z.block != 0) {
    const int64_t shape[] = {z.batch, scale.size(1), z.heads, 1};
    scale.require_shape(4, shape, "for batch, blocks, heads and 1, with scale_block");
    if (!t.offsets && !t.lengths) require_blocks(scale, z.block, z.tokens);
  } else {
    const int64_t full[] = {z.batch, 1, z.heads, z.channels};
    for (int axis = 0; axis < 4; ++axis) {
      if (scale.size(axis) == 1 || scale.size(axis) == full[axis]) continue;
      scale.require_shape(4, full, "or 1 on any of these axes, without scale_block");
    }
  }
  z.scales = scale.rows(true);
  z.scale_batch = static_cast<int>(scale.size(0));
  z.scale_blocks = bounded(scale, 1, "number of blocks", 0, kMaxTokens);
  z.scale_heads = static_cast<int>(scale.size(2));
  z.scale_channels = static_cast<int>(scale.size(3));
}

void read_outputs(const Tensors& t, Device device, Quantize& z) {
  require_eight_bits(t.codes);
  t.codes.require_on(device);
  t.codes.require_shape(t.input.rank(), t.input.shape(), "that of input");
  z.codes = t.codes.rows(!t.offsets);
  read_scale(t, device, z);
  if (t.mean) {
    const int64_t shape[] = {z.batch, 1, z.heads, z.channels};
    t.mean.require_on(device);
    t.mean.require_type(Type::kFp32);
    t.mean.require_shape(4, shape, "a number for each sequence, head and channel");
    z.means = t.mean.rows(true);
  }
  for (const Tensor* output : {&t.codes, &t.scale, &t.mean}) {
    if (!*output) continue;
    output->require_writable({&t.input, &t.offsets, &t.lengths, &t.codes, &t.scale, &t.mean});
  }
}

Quantize validate(const flashattn_stream& stream, const flashattn_quantize_args& args) {
  const Options options("quantize", args.options, FLASHATTN_SCALE_BLOCK);
  const Tensors t(args);
  Quantize z{};
  z.block = read_scale_block(options, args.scale_block);
  read_input(t, stream.device, z);
  read_outputs(t, stream.device, z);
  z.faults = stream.queue.faults;
  if (z.batch == 0 && z.scale_batch == 1) {
    // A scale that all sequences share is written even if there are none, as for an empty one.
    z.batch = 1;
    z.tokens = 0;
    z.offsets = {};
    z.means = {};
  }
  return z;
}

}  // namespace

flashattn_plan plan_quantize(flashattn_stream& stream, const flashattn_quantize_args& args) {
  const Quantize z = validate(stream, args);
  if (z.batch == 0) return empty_plan("there are no sequences");
  flashattn_plan plan{};
  stream.backend.plan_quantize(stream.queue, z, plan);
  return plan;
}

void run_quantize(flashattn_stream& stream, const flashattn_quantize_args& args,
                  Workspace workspace) {
  const Quantize z = validate(stream, args);
  if (z.batch > 0) stream.backend.quantize(stream.queue, z, workspace);
}

}  // namespace flashattn
