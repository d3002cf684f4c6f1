package org.flashattn.samples.tools.bench;

import java.util.SplittableRandom;
import java.util.function.BiFunction;
import java.util.function.DoubleSupplier;
import java.util.function.LongFunction;
import java.util.stream.LongStream;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.Softmax;
import org.flashattn.SoftmaxResult;
import org.flashattn.Tensor;
import org.flashattn.samples.check.Shape;
import org.flashattn.samples.check.Tolerance;
import org.flashattn.testkit.RowSoftmax;
import org.flashattn.testkit.Rows;
import org.flashattn.testkit.Vectors;

/** Online softmax on its own. Its work is the bytes of scores read and of probabilities written. */
final class SoftmaxRows {
  private SoftmaxRows() {}

  static Row.Setup setup(Words words) {
    DataType type = words.type();
    if (words.has("matmul")) {
      Shape shape = words.shape();
      if (shape.isCausal() || shape.isRagged() || shape.keyHeads() != shape.queryHeads()) {
        throw new IllegalArgumentException("expected a full mask, and equal lengths and heads");
      }
      return trial -> matmul(trial, shape, type);
    }
    Matrix matrix = Matrix.take(words);
    return trial -> {
      Tensor scores = matrix.random(trial, type);
      Tensor probs = trial.stream().tensor(type, scores.shape());
      return trial.checkAndTime(
          Softmax.full().prepare(trial.stream(), scores, SoftmaxResult.of(probs)),
          () ->
              largestError(
                  scores, row -> probs.select(0, row), (row, exact) -> exact.probabilities()),
          Work.bytes(2 * bytes(scores)));
    };
  }

  private static DoubleSupplier matmul(Trial trial, Shape shape, DataType type) {
    int length = shape.length();
    int heads = shape.queryHeads();
    Tensor scores = trial.random(type, shape.batch(), heads, length, length);
    Tensor v = trial.random(type, shape.batch(), length, heads, shape.headSize());
    Tensor out = trial.stream().tensor(type, v.shape());
    BiFunction<Tensor, Long, Tensor> headOfRow =
        (tensor, row) -> tensor.select(0, row / length / heads).select(1, row / length % heads);
    return trial.checkAndTime(
        Softmax.full().prepareMatmul(trial.stream(), scores, v, AttentionResult.of(out)),
        () ->
            largestError(
                scores,
                row -> headOfRow.apply(out, row).select(0, row % length),
                (row, exact) ->
                    exact
                        .times(
                            Rows.packed(headOfRow.apply(v, row).toFloatArray(), shape.headSize()))
                        .value()),
        Work.bytes(bytes(scores)));
  }

  /** Checks the first row, the last, and six at random. */
  private static double largestError(
      Tensor scores, LongFunction<Tensor> actual, BiFunction<Long, RowSoftmax, double[]> expected) {
    long rows = scores.elements() / scores.size(-1);
    Tensor matrix = scores.reshape(rows, scores.size(-1));
    return LongStream.concat(LongStream.of(0, rows - 1), new SplittableRandom(1).longs(6, 0, rows))
        .mapToDouble(
            row -> {
              RowSoftmax exact = RowSoftmax.of(Vectors.widen(matrix.select(0, row).toFloatArray()));
              return Tolerance.check("row " + row, actual.apply(row), expected.apply(row, exact));
            })
        .reduce(0, Math::max);
  }

  private static long bytes(Tensor tensor) {
    return tensor.elements() * tensor.type().bits() / Byte.SIZE;
  }
}
