package org.flashattn;

import static java.util.Objects.requireNonNull;

import org.bytedeco.javacpp.Loader;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_attention_args;
import org.flashattn.peer.flashattn_backward_args;

/** The arguments of one backward call, in the form that the C ABI takes. Used once. */
final class BackwardCall {
  private final DeviceStream stream;
  private final AttentionInputs inputs;
  private final Operands operands = new Operands();
  private final flashattn_backward_args args;
  private final Call<flashattn_backward_args> call;

  BackwardCall(
      DeviceStream stream,
      Attention attention,
      AttentionInputs inputs,
      AttentionResult result,
      AttentionResult resultGradient) {
    this.stream = stream;
    this.inputs = inputs;
    flashattn_attention_args forward = AttentionCall.describe(attention, inputs, operands);
    requireNonNull(result, "result is null").describeAsInput(forward, operands);
    args = operands.struct(flashattn_backward_args.class, flashattn_backward_args::new);
    args.size(Loader.sizeof(flashattn_backward_args.class)).forward(forward);
    attention.describe(args);
    requireNonNull(resultGradient, "resultGradient is null").describeAsGradient(args, operands);
    call =
        new Call<>(
            stream,
            operands,
            args,
            FlashAttn::flashattn_backward_plan,
            FlashAttn::flashattn_backward);
  }

  /** Validates the call. */
  Plan plan() {
    return call.plan();
  }

  /** Completes the call with its outputs. */
  Call<?> into(AttentionGradients into) {
    requireNonNull(into, "into is null").describe(args, operands);
    return call;
  }

  /** Allocates the gradients and queues the call. */
  AttentionGradients backward() {
    return stream.exclusively(() -> Allocations.allOrNone(stream, this::backward));
  }

  private AttentionGradients backward(Allocations allocations) {
    call.workspaceBytes(); // Bad shapes must not decide what is allocated.
    boolean ofBias = (args.options() & FlashAttn.FLASHATTN_BIAS_GRADIENT) != 0;
    AttentionGradients gradients = inputs.allocateGradients(allocations, ofBias);
    into(gradients).run();
    return gradients;
  }
}
