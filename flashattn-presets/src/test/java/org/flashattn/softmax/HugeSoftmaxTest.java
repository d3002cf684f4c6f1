package org.flashattn.softmax;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.util.Arrays;
import org.flashattn.DeviceStream;
import org.flashattn.Softmax;
import org.flashattn.SoftmaxResult;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Mismatches;
import org.flashattn.fixtures.Numbers;
import org.flashattn.fixtures.OnEveryGpu;
import org.flashattn.fixtures.Scores;
import org.flashattn.fixtures.Target;
import org.flashattn.testkit.RowSoftmax;

/** More than 2^31 scores: a pattern that is repeated on the device, and checked in samples. */
class HugeSoftmaxTest {
  private static final int PERIOD = 7;
  private static final int COLUMNS = 4099;
  private static final long REPEATS = (1L << 31) / (PERIOD * COLUMNS) + 3;
  private static final long ROWS = REPEATS * PERIOD;

  /** The last row is unlike the others, and outweighs them all together. */
  private final Scores last = new Scores(BF16, 1, 1, 1, COLUMNS).plus(i -> 14);

  private final Scores pattern = new Scores(BF16, 1, 1, PERIOD, COLUMNS);

  @OnEveryGpu
  void asManyRowsAndAsOne(Target target) {
    assumeTrue(
        target.device().memoryBytes() > 6L << 30, "the scores take 4 GiB of the GPU's memory");
    try (DeviceStream stream = target.open()) {
      Tensor rows = stream.tensor(BF16, ROWS, COLUMNS);
      Tensor lse = stream.tensor(FP32, ROWS);

      fill(stream, rows);
      Softmax.full().apply(stream, rows, SoftmaxResult.of(rows, lse));
      for (long row : samples()) {
        double expected = RowSoftmax.of(logits(row)).lse();
        check(rows, row, lse.select(0, row), expected);
      }

      fill(stream, rows);
      Tensor one = rows.reshape(ROWS * COLUMNS);
      Softmax.full().apply(stream, one, SoftmaxResult.of(one, lse.select(0, 0)));
      double sum = sumOf(ROWS - 1) - sumOf(PERIOD - 1);
      for (int row = 0; row < PERIOD; row++) {
        sum += sumOf(row) * (double) REPEATS;
      }
      for (long row : samples()) {
        check(rows, row, lse.select(0, 0), Math.log(sum));
      }
    }
  }

  /** The ends, and the rows around byte 2^31 and around score 2^31. */
  private static long[] samples() {
    long edge = (1L << 31) / COLUMNS;
    return new long[] {0, 1, edge / 2, edge / 2 + 1, edge, edge + 1, ROWS - 2, ROWS - 1};
  }

  private void fill(DeviceStream stream, Tensor rows) {
    long[] shape = {REPEATS, PERIOD * COLUMNS};
    Tensor once = stream.tensor(BF16, 1, PERIOD * COLUMNS).copyFrom(pattern.values);
    rows.reshape(shape).copyFrom(once.broadcast(shape));
    rows.select(0, ROWS - 1).copyFrom(last.values);
  }

  private double[] logits(long row) {
    return row == ROWS - 1 ? last.logits(0, 0) : pattern.logits((int) (row % PERIOD), 0);
  }

  private double sumOf(long row) {
    return Arrays.stream(logits(row)).map(Math::exp).sum();
  }

  private void check(Tensor rows, long row, Tensor lse, double expectedLse) {
    assertThat((double) lse.toFloatArray()[0]).as("lse").isCloseTo(expectedLse, within(1e-4));
    float[] actual = rows.select(0, row).toFloatArray();
    double[] probabilities =
        RowSoftmax.partOf(logits(row), Double.NEGATIVE_INFINITY, expectedLse).probabilities();
    Mismatches wrong = new Mismatches("probs", "column");
    for (int c = 0; c < COLUMNS; c++) {
      double expected = probabilities[c];
      double bound = (Numbers.roundoff(BF16) + 1e-4) * expected;
      if (Mismatches.isOff(actual[c], expected, bound)) {
        wrong.add(actual[c], expected, bound, c);
      }
    }
    wrong.requireNone("the scores from " + row * COLUMNS + " on");
  }
}
