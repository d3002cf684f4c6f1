package org.flashattn;

import static java.util.Objects.requireNonNull;

import org.flashattn.peer.flashattn_attention_args;

/** The tensors that attention writes. Messages call them {@code out} and {@code lse}. */
public final class AttentionResult implements AutoCloseable {
  private final Tensor output;
  private final Tensor lse;

  private AttentionResult(Tensor output, Tensor lse) {
    this.output = requireNonNull(output, "output is null");
    this.lse = lse;
  }

  /**
   * {@return a target for {@link Attention#prepare} that leaves out the log-sum-exp}
   *
   * @param output of q's type and shape, but with Dv last
   */
  public static AttentionResult of(Tensor output) {
    return new AttentionResult(output, null);
  }

  /**
   * {@return a target for {@link Attention#prepare}}
   *
   * @param output of q's type and shape, but with Dv last
   * @param lse {@link DataType#FP32}, of q's shape without the last axis
   */
  public static AttentionResult of(Tensor output, Tensor lse) {
    return new AttentionResult(output, requireNonNull(lse, "lse is null"));
  }

  /** {@return the weighted sum of the values for each query and head; 0 if it sees no key} */
  public Tensor output() {
    return output;
  }

  /**
   * {@return ln(sum of e^score) for each query and head; negative infinity, or the head's sink, if
   * it sees no key}
   *
   * @throws IllegalStateException if this result was made without it
   */
  public Tensor lse() {
    if (lse == null) {
      throw new IllegalStateException(
          "this result has no lse; use AttentionResult.of(output, lse)");
    }
    return lse;
  }

  /** {@linkplain Tensor#close Closes} the tensors. */
  @Override
  public void close() {
    try {
      output.close();
    } finally {
      if (lse != null) {
        lse.close();
      }
    }
  }

  void describe(flashattn_attention_args args, Operands operands) {
    args.out(operands.output("out", output)).lse(operands.output("lse", lse));
  }
}
