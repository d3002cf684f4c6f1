package org.flashattn;

import java.util.List;

/** Lets the tests in other packages reach the few package-private parts that they look into. */
public final class Internals {
  private Internals() {}

  /** The object that holds a tensor's memory, which its views share. */
  public static Object storageOf(Tensor tensor) {
    return tensor.storage();
  }

  /** A tensor's address, also once it is closed, without the effects of asking for it. */
  public static long addressOf(Tensor tensor) {
    return tensor.start();
  }

  /** The stream that owns a tensor. */
  public static DeviceStream streamOf(Tensor tensor) {
    return tensor.storage().stream();
  }

  /** The tensors k and v. */
  public static List<Tensor> keysAndValuesOf(AttentionInputs inputs) {
    return List.of(inputs.slots().get(Slots.Slot.K), inputs.slots().get(Slots.Slot.V));
  }

  public static Tensor keysOf(AttentionInputs inputs) {
    return inputs.slots().get(Slots.Slot.K);
  }

  public static Tensor summariesOf(AttentionInputs inputs) {
    return inputs.summaries();
  }

  /** The call by which a {@link KvCache} summarises the blocks filled since the old lengths. */
  public static Runnable summaryUpdate(
      DeviceStream stream,
      BlockSelection selection,
      Tensor summaries,
      AttentionInputs inputs,
      Tensor oldLengths) {
    return () ->
        selection
            .summariesIn(summaries)
            .update(stream, new Operands(), inputs.slots(), oldLengths)
            .run();
  }
}
