package org.flashattn.samples.layer;

import java.util.Arrays;
import java.util.SplittableRandom;
import java.util.function.LongToDoubleFunction;
import java.util.stream.LongStream;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.Softmax;
import org.flashattn.SoftmaxResult;
import org.flashattn.Tensor;

/** A softmax of random scores, alone or times values, which can check its result against fp64. */
public final class SoftmaxLayer {
  private final Tensor scores;
  private final PreparedCall call;
  private final LongToDoubleFunction errorOfRow;

  private SoftmaxLayer(Tensor scores, PreparedCall call, LongToDoubleFunction errorOfRow) {
    this.scores = scores;
    this.call = call;
    this.errorOfRow = errorOfRow;
  }

  /** Returns a softmax of [rows, columns] into another tensor. */
  public static SoftmaxLayer rows(
      DeviceStream stream, long rows, long columns, DataType type, RandomPool numbers) {
    Tensor scores = stream.tensor(type, rows, columns);
    Tensor probs = stream.tensor(type, rows, columns);
    numbers.fill(scores);
    return new SoftmaxLayer(
        scores,
        Softmax.full().prepare(stream, scores, SoftmaxResult.of(probs)),
        row ->
            Tolerance.check("row " + row, probs.select(0, row), exact(scores.select(0, row)), 0));
  }

  /** Returns the product of a softmax of [batch, heads, length, length] with values. */
  public static SoftmaxLayer matmul(
      DeviceStream stream, int batch, int length, int heads, int size, RandomPool numbers) {
    Tensor scores = stream.tensor(DataType.BF16, batch, heads, length, length);
    Tensor v = stream.tensor(DataType.BF16, batch, length, heads, size);
    Tensor out = stream.tensor(DataType.BF16, batch, length, heads, size);
    numbers.fill(scores);
    numbers.fill(v);
    return new SoftmaxLayer(
        scores,
        Softmax.full().prepareMatmul(stream, scores, v, AttentionResult.of(out)),
        row -> {
          long b = row / length / heads;
          long head = row / length % heads;
          long query = row % length;
          double[] weights = exact(scores.select(0, b).select(0, head).select(0, query));
          float[] values = v.select(0, b).select(1, head).toFloatArray();
          double[] expected = new double[size];
          for (int i = 0; i < values.length; i++) {
            expected[i % size] += weights[i / size] * values[i];
          }
          Tensor actual = out.select(0, b).select(0, query).select(0, head);
          return Tolerance.check("row " + row, actual, expected, 0);
        });
  }

  /** Returns the call that computes the layer. */
  public PreparedCall call() {
    return call;
  }

  /** Returns the size of the scores. */
  public long scoreBytes() {
    return scores.elements() * scores.type().bits() / Byte.SIZE;
  }

  /**
   * Returns the largest relative error of the first row, the last, and six at random.
   *
   * @throws IllegalStateException if that is more than rounding explains
   */
  public double check() {
    long rows = scores.elements() / scores.size(-1);
    return LongStream.concat(LongStream.of(0, rows - 1), new SplittableRandom(1).longs(6, 0, rows))
        .mapToDouble(errorOfRow)
        .max()
        .orElseThrow();
  }

  /** Normal numbers are small enough to need no shift by their maximum. */
  private static double[] exact(Tensor row) {
    float[] x = row.toFloatArray();
    double[] weights = new double[x.length];
    Arrays.setAll(weights, i -> Math.exp(x[i]));
    double sum = Arrays.stream(weights).sum();
    return Arrays.stream(weights).map(weight -> weight / sum).toArray();
  }
}
