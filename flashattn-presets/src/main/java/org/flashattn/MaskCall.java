package org.flashattn;

import static java.util.Objects.requireNonNull;

import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_attention_args;
import org.flashattn.peer.flashattn_plan;

/** The arguments of one call that prepares a mask, in the form that the C ABI takes. Used once. */
final class MaskCall {
  private final DeviceStream stream;
  private final Operands operands = new Operands();
  private final flashattn_attention_args args;
  private final Call<flashattn_attention_args> call;

  MaskCall(DeviceStream stream, Attention attention, AttentionInputs inputs) {
    this.stream = stream;
    args = AttentionCall.describe(attention, inputs, operands).prepared_mask(null);
    call =
        new Call<>(
            stream,
            operands,
            args,
            FlashAttn::flashattn_prepare_mask_plan,
            FlashAttn::flashattn_prepare_mask);
  }

  /** Allocates the result and queues the call. */
  Tensor prepareMask() {
    long bytes = call.validate(flashattn_plan::prepared_mask_bytes);
    return stream.exclusively(
        () -> Allocations.allOrNone(stream, all -> run(all.tensor(DataType.UINT8, bytes))));
  }

  Tensor run(Tensor into) {
    args.prepared_mask(operands.output("prepared_mask", requireNonNull(into, "into is null")));
    call.run();
    return into;
  }
}
