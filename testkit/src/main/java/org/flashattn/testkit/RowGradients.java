package org.flashattn.testkit;

/**
 * What one row contributes to the gradients. It makes all of its query's, and one term of each of
 * its keys', its values', its bias's and its sink's, which the caller sums over the rows that share
 * them.
 *
 * <pre>
 * delta = dOut . out - dLse
 * dP[j] = dropout's factor * (dOut . v[j])
 * dS[j] = P[j] * (dP[j] - delta)
 * </pre>
 */
public final class RowGradients {
  private final AttentionRow row;
  private final double[] dOut;
  private final double delta;
  private final double deltaMagnitude;

  /** The gradient of each score, from the range's first key on. */
  private final double[] dScore;

  private final double[] dScoreMagnitude;

  RowGradients(AttentionRow row, Rows values, double[] out, double[] dOut, double dLse) {
    this.row = row;
    this.dOut = dOut;
    delta = Vectors.dot(dOut, out) - dLse;
    double magnitude = Math.abs(dLse);
    for (int c = 0; c < out.length; c++) {
      magnitude += Math.abs(dOut[c] * out[c]);
    }
    deltaMagnitude = magnitude;

    dScore = new double[row.range().size()];
    dScoreMagnitude = new double[dScore.length];
    double[] v = new double[values.channels()];
    for (int n = 0; n < dScore.length; n++) {
      int key = row.range().first() + n;
      double p = row.probability(key);
      if (p != 0) {
        double dP = row.dropoutFactor(key) * Vectors.dot(dOut, values.read(key, v));
        dScore[n] = p * (dP - delta);
        dScoreMagnitude[n] = p * (Math.abs(dP) + deltaMagnitude);
      }
    }
  }

  /** Returns the gradient of the query. */
  public VectorSum dq() {
    Rows keys = row.query.keys;
    VectorSum dq = new VectorSum(keys.channels());
    double[] k = new double[keys.channels()];
    for (int n = 0; n < dScore.length; n++) {
      int key = row.range().first() + n;
      if (row.probability(key) != 0) {
        addByProduct(key, dq, keys.read(key, k));
      }
    }
    return dq;
  }

  /** Adds the row's term to the gradient of one of its keys. */
  public void addDk(int key, VectorSum dk) {
    addByProduct(key, dk, row.query.q);
  }

  /** Adds the row's term to the gradient of the bias of one of its keys, which has one channel. */
  public void addDBias(int key, VectorSum dBias) {
    int n = key - row.range().first();
    dBias.add(dScore[n], dScoreMagnitude[n], 1);
  }

  /** Adds the row's term to the gradient of one of its values. */
  public void addDv(int key, VectorSum dv) {
    double weight = row.probability(key) * row.dropoutFactor(key);
    dv.add(weight, weight, dOut);
  }

  /** Adds the row's term to the gradient of its head's sink, which has one channel. */
  public void addDSink(VectorSum dSink) {
    double p = row.softmax().sinkProbability();
    dSink.add(-p * delta, p * deltaMagnitude, 1);
  }

  /** Adds a vector times the gradient of the product of the query and a key. */
  private void addByProduct(int key, VectorSum sum, double[] vector) {
    int n = key - row.range().first();
    double derivative = row.derivative(key);
    sum.add(dScore[n] * derivative, dScoreMagnitude[n] * Math.abs(derivative), vector);
  }
}
