package org.flashattn.testkit;

/**
 * One row of the attention matrix, from which its output and its gradients follow. Keys are counted
 * from their sequence's first, and those that are asked about must lie in {@link #range}.
 */
public final class AttentionRow {
  final Query query;
  private final RowSoftmax softmax;
  private final double[] derivatives;
  private final double[] dropoutFactors;

  AttentionRow(Query query, RowSoftmax softmax, double[] derivatives, double[] dropoutFactors) {
    this.query = query;
    this.softmax = softmax;
    this.derivatives = derivatives;
    this.dropoutFactors = dropoutFactors;
  }

  /** Returns the keys outside of which all probabilities are 0. */
  public KeyRange range() {
    return query.range;
  }

  /** Returns the lse, the statistics, and the probabilities from the range's first key on. */
  public RowSoftmax softmax() {
    return softmax;
  }

  /** Returns a key's probability, before dropout. */
  public double probability(int key) {
    return softmax.probabilities()[key - range().first()];
  }

  /** Returns dropout's factor on a key's probability: 0 where it drops, and 1 without dropout. */
  public double dropoutFactor(int key) {
    return dropoutFactors[key - range().first()];
  }

  /** Returns the output. Values that are hidden or dropped are not read. */
  public VectorSum output(Rows values) {
    return VectorSum.of(values, range(), key -> probability(key) * dropoutFactor(key));
  }

  /**
   * Returns what the row contributes to the gradients.
   *
   * @param out the row's output: the exact one, or the rounded one that a backward pass is given
   * @param dOut the gradient of the output
   * @param dLse the gradient of the lse, which is 0 if nothing depends on it
   */
  public RowGradients backward(Rows values, double[] out, double[] dOut, double dLse) {
    return new RowGradients(this, values, out, dOut, dLse);
  }

  /** The derivative of a key's score by the product of the query and the key. */
  double derivative(int key) {
    return derivatives[key - range().first()];
  }
}
