package org.flashattn.distributed;

import org.flashattn.AttentionGradients;

/** An algorithm for sharded attention, with arguments that are valid and that all ranks share. */
interface Form {
  /** What messages call it. */
  String name();

  /** Throws if the algorithm cannot take inputs that attention itself can. */
  default void check(ShardInputs inputs) {}

  void forward(Wire wire, Scratch scratch, ShardInputs inputs, Outputs into);

  /** Writes the gradients of q, k and v, and this rank's terms of the sinks'. */
  void backward(
      Wire wire,
      Scratch scratch,
      ShardInputs inputs,
      Outputs result,
      Outputs gradient,
      AttentionGradients into,
      SinkTerms dSinks);
}
