package org.flashattn.samples.examples.generate;

/** Everything between a model's QKV projections and its output projections, for one sequence. */
interface SelfAttention {
  /** The most tokens that one pass through the layers takes. */
  int MAX_TOKENS = 256;

  /** Starts a pass through the layers with this many new tokens. */
  void extend(int tokens);

  /** Takes and returns the new tokens' activations, as [tokens, heads, head size]. */
  float[] attend(int layer, float[] queries, float[] keys, float[] values);
}
