package org.flashattn.distributed;

import org.flashattn.AttentionGradients;

/** An algorithm for sharded attention, with arguments that are valid and that all ranks share. */
interface Form {
  /**
   * One rank's tensors in backward.
   *
   * @param into room for the gradients of q, k and v
   * @param dSinks room for its terms of the sinks' gradient
   */
  record Backward(
      ShardInputs inputs,
      Outputs result,
      Outputs gradient,
      AttentionGradients into,
      SinkTerms dSinks) {}

  /** What messages call it. */
  String name();

  /** Throws if the algorithm cannot take inputs that attention itself can. */
  default void check(ShardInputs inputs) {}

  void forward(Wire wire, Scratch scratch, ShardInputs inputs, Outputs into);

  void backward(Wire wire, Scratch scratch, Backward pass);
}
