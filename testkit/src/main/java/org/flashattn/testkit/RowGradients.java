package org.flashattn.testkit;

/**
 * What one row contributes to the gradients. It makes all of its query's, and one term of each of
 * its keys', its values' and its sink's, which the caller sums over the rows that share them.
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

  /** The gradient of each product of the query and a key, from the range's first key on. */
  private final double[] dProduct;

  private final double[] dProductMagnitude;

  RowGradients(AttentionRow row, Rows values, double[] out, double[] dOut, double dLse) {
    this.row = row;
    this.dOut = dOut;
    delta = Vectors.dot(dOut, out) - dLse;
    double magnitude = Math.abs(dLse);
    for (int c = 0; c < out.length; c++) {
      magnitude += Math.abs(dOut[c] * out[c]);
    }
    deltaMagnitude = magnitude;

    dProduct = new double[row.range().size()];
    dProductMagnitude = new double[dProduct.length];
    double[] v = new double[values.channels()];
    for (int n = 0; n < dProduct.length; n++) {
      int key = row.range().first() + n;
      double p = row.probability(key);
      if (p != 0) {
        double dP = row.dropoutFactor(key) * Vectors.dot(dOut, values.read(key, v));
        dProduct[n] = p * (dP - delta) * row.derivative(key);
        dProductMagnitude[n] = p * (Math.abs(dP) + deltaMagnitude) * Math.abs(row.derivative(key));
      }
    }
  }

  /** Returns the gradient of the query. */
  public VectorSum dq() {
    Rows keys = row.query.keys;
    VectorSum dq = new VectorSum(keys.channels());
    double[] k = new double[keys.channels()];
    for (int n = 0; n < dProduct.length; n++) {
      int key = row.range().first() + n;
      if (row.probability(key) != 0) {
        dq.add(dProduct[n], dProductMagnitude[n], keys.read(key, k));
      }
    }
    return dq;
  }

  /** Adds the row's term to the gradient of one of its keys. */
  public void addDk(int key, VectorSum dk) {
    int n = key - row.range().first();
    dk.add(dProduct[n], dProductMagnitude[n], row.query.q);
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
}
