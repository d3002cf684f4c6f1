package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Numbers.counting;

import java.util.Random;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;

/** The C ABI's copies of listed rows. */
@Tag("kernels")
class RowCopiesTest {
  private static final int ROWS = 50;
  private static final int WIDTH = 3;

  @OnEveryDevice
  void actsAsCopiesInOrderWhateverRowsRepeat(Target target) {
    Random random = new Random(1);
    try (DeviceStream stream = target.open()) {
      // The last takes several launches.
      for (int count : new int[] {1, 5, 40, 1000}) {
        for (boolean inPlace : new boolean[] {false, true}) {
          long[] toRows = random.longs(count, 0, ROWS).toArray();
          long[] fromRows = random.longs(count, 0, ROWS).toArray();
          float[] source = counting(ROWS * WIDTH);
          float[] expected = inPlace ? source : new float[source.length];
          Tensor from = stream.tensor(FP32, WIDTH, ROWS).transpose(0, 1).copyFrom(source);
          Tensor to = inPlace ? from : stream.tensor(FP32, ROWS, WIDTH).copyFrom(expected);

          Copies.copyRows(stream, to, toRows, from, fromRows);

          for (int i = 0; i < count; i++) {
            System.arraycopy(
                source, (int) fromRows[i] * WIDTH, expected, (int) toRows[i] * WIDTH, WIDTH);
          }
          assertThat(to.toFloatArray()).isEqualTo(expected);
        }
      }
    }
  }

  @OnEveryDevice
  void takesRowsThatNoIntCanNumber(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor tall =
          stream.tensor(FP32, 1, WIDTH).copyFrom(counting(WIDTH)).broadcast(1L << 33, WIDTH);
      Tensor to = stream.tensor(FP32, 2, WIDTH).copyFrom(new float[2 * WIDTH]);
      Copies.copyRows(stream, to, new long[] {1}, tall, new long[] {1L << 32});
      assertThat(to.toFloatArray()).containsExactly(0, 0, 0, 0, 1, 2);
    }
  }

  @OnEveryDevice
  void refusesWhatWouldLeaveOrOverlapTheTensors(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor x = stream.tensor(FP32, ROWS, WIDTH);
      long[] first = {0};
      badArgument(() -> Copies.copyRows(stream, x, new long[] {ROWS}, x, first), "row 50");
      badArgument(() -> Copies.copyRows(stream, x, first, x, new long[] {-1}), "row -1");
      badArgument(() -> Copies.copyRows(stream, x, first, x.slice(0, 1, 3), first), "overlaps");
      badArgument(() -> Copies.copyRows(stream, x, first, x.slice(1, 0, 2), first), "one shape");
      Tensor halves = stream.tensor(BF16, ROWS, WIDTH);
      badArgument(() -> Copies.copyRows(stream, x, first, halves, first), "type");
    }
  }
}
