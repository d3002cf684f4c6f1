package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.util.Arrays;
import java.util.function.Consumer;
import java.util.function.Function;
import org.bytedeco.javacpp.Loader;
import org.flashattn.Slots.Slot;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_merge_args;
import org.flashattn.peer.flashattn_softmax_args;
import org.flashattn.peer.flashattn_softmax_extend_args;
import org.flashattn.peer.flashattn_softmax_matmul_args;

/**
 * One of {@link Softmax}'s operations with its inputs, but without its outputs yet. Used once.
 *
 * @param describe adds a result to the call's arguments
 * @param allocate makes a result, for inputs that are known to be valid
 */
record SoftmaxCall<R>(
    DeviceStream stream, Call<?> call, Consumer<R> describe, Function<Allocations, R> allocate) {

  static SoftmaxCall<SoftmaxResult> softmax(DeviceStream stream, Softmax options, Tensor scores) {
    Operands operands = new Operands();
    flashattn_softmax_args args =
        operands.struct(flashattn_softmax_args.class, flashattn_softmax_args::new);
    args.size(Loader.sizeof(flashattn_softmax_args.class))
        .options(options.optionBits())
        .scale(options.scaleOrZero())
        .diagonal(options.diagonalOrZero())
        .scores(operands.input("scores", requireNonNull(scores, "scores is null")));
    return new SoftmaxCall<>(
        stream,
        new Call<>(
            stream,
            operands,
            args,
            FlashAttn::flashattn_softmax_plan,
            FlashAttn::flashattn_softmax),
        into ->
            args.probs(into.slots().output(Slot.PROBS, operands))
                .lse(into.slots().output(Slot.LSE, operands)),
        room -> SoftmaxResult.of(room.like(scores), lseFor(scores.shape(), room)));
  }

  static SoftmaxCall<SoftmaxResult> extend(
      DeviceStream stream, Softmax options, SoftmaxResult old, Tensor scores) {
    requireNonNull(old, "old is null");
    Operands operands = new Operands();
    flashattn_softmax_extend_args args =
        operands.struct(flashattn_softmax_extend_args.class, flashattn_softmax_extend_args::new);
    args.size(Loader.sizeof(flashattn_softmax_extend_args.class))
        .options(options.optionBits())
        .scale(options.scaleOrZero())
        .diagonal(options.diagonalOrZero())
        .old_probs(operands.input("old_probs", old.probabilities()))
        .old_lse(operands.input("old_lse", old.slots().get(Slot.LSE)))
        .scores(operands.input("scores", requireNonNull(scores, "scores is null")));
    return new SoftmaxCall<>(
        stream,
        new Call<>(
            stream,
            operands,
            args,
            FlashAttn::flashattn_softmax_extend_plan,
            FlashAttn::flashattn_softmax_extend),
        into ->
            args.probs(into.slots().output(Slot.PROBS, operands))
                .lse(into.slots().output(Slot.LSE, operands)),
        room -> {
          long[] shape = scores.shape();
          shape[shape.length - 1] += old.probabilities().size(-1);
          return SoftmaxResult.of(room.tensor(scores.type(), shape), lseFor(shape, room));
        });
  }

  static SoftmaxCall<AttentionResult> matmul(
      DeviceStream stream, Softmax options, Tensor scores, Tensor v) {
    Operands operands = new Operands();
    flashattn_softmax_matmul_args args =
        operands.struct(flashattn_softmax_matmul_args.class, flashattn_softmax_matmul_args::new);
    args.size(Loader.sizeof(flashattn_softmax_matmul_args.class))
        .options(options.optionBits())
        .scale(options.scaleOrZero())
        .diagonal(options.diagonalOrZero())
        .scores(operands.input("scores", requireNonNull(scores, "scores is null")))
        .v(operands.input("v", requireNonNull(v, "v is null")));
    return new SoftmaxCall<>(
        stream,
        new Call<>(
            stream,
            operands,
            args,
            FlashAttn::flashattn_softmax_matmul_plan,
            FlashAttn::flashattn_softmax_matmul),
        into -> {
          Slots slots = into.withoutExtras("matmul");
          args.out(slots.output(Slot.OUT, operands)).lse(slots.output(Slot.LSE, operands));
        },
        room -> {
          long[] shape = {scores.size(0), scores.size(2), scores.size(1), v.size(3)};
          return AttentionResult.of(room.tensor(v.type(), shape), lseFor(shape, room));
        });
  }

  static SoftmaxCall<AttentionResult> merge(DeviceStream stream, AttentionResult parts) {
    requireNonNull(parts, "parts is null");
    Operands operands = new Operands();
    flashattn_merge_args args =
        operands.struct(flashattn_merge_args.class, flashattn_merge_args::new);
    args.size(Loader.sizeof(flashattn_merge_args.class));
    parts.describeAsParts(args, operands);
    return new SoftmaxCall<>(
        stream,
        new Call<>(
            stream, operands, args, FlashAttn::flashattn_merge_plan, FlashAttn::flashattn_merge),
        into -> {
          Slots slots = into.withoutExtras("merge");
          args.out(slots.output(Slot.OUT, operands)).lse(slots.output(Slot.LSE, operands));
        },
        room -> {
          Tensor outs = parts.output();
          long[] shape = Arrays.copyOfRange(outs.shape(), 1, outs.rank());
          return AttentionResult.of(room.tensor(outs.type(), shape), lseFor(shape, room));
        });
  }

  /** Completes the call with its outputs. */
  Call<?> into(R into) {
    describe.accept(requireNonNull(into, "into is null"));
    return call;
  }

  /** Allocates the outputs and queues the call. */
  R allocating() {
    return stream.exclusively(() -> Allocations.allOrNone(stream, this::allocating));
  }

  private R allocating(Allocations room) {
    call.workspaceBytes(); // Refuses bad inputs before their shapes are relied on.
    R result = allocate.apply(room);
    into(result).run();
    return result;
  }

  private static Tensor lseFor(long[] shape, Allocations room) {
    return room.tensor(DataType.FP32, Arrays.copyOf(shape, shape.length - 1));
  }
}
