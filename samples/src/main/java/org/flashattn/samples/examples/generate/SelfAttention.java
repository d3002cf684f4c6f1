package org.flashattn.samples.examples.generate;

import java.util.function.UnaryOperator;
import org.flashattn.Tensor;

/** Everything between a model's QKV projections and its output projections, for one sequence. */
interface SelfAttention {
  /** The most tokens that one pass through the layers takes. */
  int MAX_TOKENS = 256;

  /** Starts a pass through the layers with this many new tokens. */
  void extend(int tokens);

  /** Takes the new tokens from the first rows of the model's {@link Heads}, and fills its out. */
  void attend(int layer);

  /** What a model and its attention hand each other, each as [tokens, heads, head size]. */
  record Heads(Tensor q, Tensor k, Tensor v, Tensor out) {
    Heads map(UnaryOperator<Tensor> change) {
      return new Heads(change.apply(q), change.apply(k), change.apply(v), change.apply(out));
    }

    Heads first(int tokens) {
      return map(tensor -> tensor.slice(0, 0, tokens));
    }
  }
}
