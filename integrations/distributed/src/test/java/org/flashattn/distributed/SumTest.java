package org.flashattn.distributed;

import static java.lang.Float.NEGATIVE_INFINITY;
import static java.lang.Float.NaN;
import static java.lang.Float.POSITIVE_INFINITY;
import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.FP32;

import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

class SumTest {
  /**
   * Loss scaling counts on an overflow that stays visible, and on its neighbours staying finite.
   */
  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void addsAsFp32DoesWhateverTheNumbers(Device device) {
    float[][] terms = {
      {1, POSITIVE_INFINITY, POSITIVE_INFINITY, NaN, 3e38f, 3e38f, 0x1p24f},
      {2, 1, NEGATIVE_INFINITY, 1, 3e38f, -3e38f, 1},
      {4, 1, 1, 1, 1, 5, 1}
    };
    try (DeviceStream stream = device.newStream()) {
      Tensor row = stream.tensor(FP32, 1, 1, 1, terms[0].length);
      float[] total =
          Scratch.with(
              stream,
              scratch -> {
                Sum sum = new Sum(scratch, row.shape());
                for (float[] term : terms) {
                  sum.add(0, row.copyFrom(term));
                }
                sum.copyTo(row);
                return row.toFloatArray();
              });
      assertThat(total)
          .isEqualTo(new float[] {7, POSITIVE_INFINITY, NaN, NaN, POSITIVE_INFINITY, 5, 0x1p24f});
    }
  }
}
