package org.flashattn;

import java.util.Arrays;
import java.util.SplittableRandom;

/**
 * One input of 8-bit attention, with scales that differ up to sixteenfold. What no sequence owns
 * has fp8's NaN for its code, and a block that no sequence reaches has NaN for its scale.
 */
final class EightBitCodes {
  final DataType type;
  final byte[] bytes;
  private final long[] scaleShape;

  /** Null if there are none. */
  private final float[] scales;

  /**
   * Also replaces each of the input's numbers with the one that its code stands for.
   *
   * @param which 0 for q, 1 for k and 2 for v
   */
  EightBitCodes(EightBit format, int which, Workload.Input input, SplittableRandom random) {
    type = format.types().get(which);
    boolean scaled = !format.scales().isEmpty();
    Sharing sharing = scaled ? format.scales().get(which) : Sharing.TENSOR;
    float[] data = input.data;
    float step = largest(data) / Numbers.format(type).highest();
    float[] drawn =
        scaled ? draw(sharing.count(input), step, format.signed(), random) : new float[] {1};
    float[] used = drawn.clone();
    if (sharing.block() > 0) {
      Arrays.fill(used, Float.NaN);
    }
    bytes = new byte[data.length];
    Arrays.fill(bytes, (byte) -1);
    sharing.forEach(
        input,
        (at, n) -> {
          float code = Numbers.round(data[at] / (drawn[n] == 0 ? step : drawn[n]), type);
          bytes[at] = (byte) Numbers.format(type).encode(code);
          data[at] = code * drawn[n];
          used[n] = drawn[n];
        });
    scales = scaled ? used : null;
    scaleShape = sharing.shape(input);
  }

  /** Uploads the scales; null if there are none. */
  Quantization upload(DeviceStream stream) {
    return scales == null
        ? null
        : Quantization.of(stream.tensor(DataType.FP32, scaleShape).copyFrom(scales));
  }

  private static float[] draw(int count, float least, boolean signed, SplittableRandom random) {
    float[] numbers = new float[count];
    for (int n = 0; n < count; n++) {
      int sign = !signed ? 1 : n % 5 == 3 ? 0 : random.nextBoolean() ? 1 : -1;
      numbers[n] = (float) (sign * least * Math.pow(16, random.nextDouble()));
    }
    return numbers;
  }

  private static float largest(float[] data) {
    float largest = 0;
    for (float x : data) {
      largest = Float.isNaN(x) ? largest : Math.max(largest, Math.abs(x));
    }
    return largest == 0 ? 1 : largest;
  }
}
