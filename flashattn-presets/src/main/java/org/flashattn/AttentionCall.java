package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.util.Arrays;
import org.bytedeco.javacpp.Loader;
import org.flashattn.Slots.Slot;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_attention_args;

/** The arguments of one attention call, in the form that the C ABI takes. Used once. */
final class AttentionCall {
  private static final int SMALL_ROWS = 1 << 15;

  private final DeviceStream stream;
  private final AttentionInputs inputs;
  private final Operands operands = new Operands();
  private final flashattn_attention_args args;
  private final Call<flashattn_attention_args> call;

  AttentionCall(DeviceStream stream, Attention attention, AttentionInputs inputs) {
    this.stream = stream;
    this.inputs = inputs;
    args = describe(attention, inputs, operands);
    call =
        new Call<>(
            stream,
            operands,
            args,
            FlashAttn::flashattn_attention_plan,
            FlashAttn::flashattn_attention);
  }

  /** A new struct with the options and the inputs, and no outputs yet. */
  static flashattn_attention_args describe(
      Attention attention, AttentionInputs inputs, Operands operands) {
    requireNonNull(inputs, "inputs is null").requireKeysFor(attention);
    flashattn_attention_args args =
        operands.struct(flashattn_attention_args.class, flashattn_attention_args::new);
    args.size(Loader.sizeof(flashattn_attention_args.class));
    attention.describe(args);
    inputs.describe(args, operands);
    return args;
  }

  /** Validates the call. */
  Plan plan() {
    return call.plan();
  }

  /** Completes the call with its outputs. */
  Call<?> into(AttentionResult into) {
    requireNonNull(into, "into is null").describeAsOutput(args, operands);
    return call;
  }

  /** Allocates the outputs and queues the call, for all of their rows. */
  AttentionResult forward() {
    args.options(args.options() | FlashAttn.FLASHATTN_ALL_ROWS);
    return stream.exclusively(() -> Allocations.allOrNone(stream, this::forward));
  }

  private AttentionResult forward(Allocations allocations) {
    Tensor q = inputs.queries();
    if (!hasSmallOutput()) {
      call.workspaceBytes(); // Bad shapes must not decide what is allocated.
    }
    long[] shape = q.shape();
    shape[shape.length - 1] = inputs.valueSize();
    AttentionResult result =
        AttentionResult.of(
            allocations.tensor(q.type().isEightBitOperand() ? DataType.BF16 : q.type(), shape),
            allocations.tensor(DataType.FP32, Arrays.copyOf(shape, shape.length - 1)));
    into(result).run();
    return result;
  }

  /**
   * Such a call is left for its launch to validate, since doing it twice would show in its time.
   */
  private boolean hasSmallOutput() {
    Tensor q = inputs.queries();
    Tensor v = inputs.slots().get(Slot.V);
    return q.rank() > 0
        && q.elements() > 0
        && q.elements() / q.size(-1) <= SMALL_ROWS
        && (v == null || v.rank() > 0)
        && inputs.valueSize() > 0
        && inputs.valueSize() <= FlashAttn.FLASHATTN_MAX_HEAD_SIZE;
  }
}
