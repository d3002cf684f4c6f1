package org.flashattn;

import java.util.Arrays;
import java.util.SplittableRandom;
import java.util.function.DoubleSupplier;
import org.flashattn.CacheFormat.Per;
import org.flashattn.testkit.Mla656;
import org.flashattn.testkit.NumberFormat;

/**
 * Keys or values in a quantised format, with uneven scales and zero points that are off-centre and
 * not whole. What no sequence owns has NaN for its code, scale and zero point, where these can.
 */
final class Quantised {
  final CacheFormat format;
  final byte[] bytes;
  final float[] scales;
  final float[] zeros;
  private final long[] shape;

  /** Also replaces each number of {@code data} with the one that its code stands for. */
  Quantised(CacheFormat format, long[] shape, float[] data, SplittableRandom random) {
    this.format = format;
    this.shape = shape;
    DataType type = format.type();
    if (type == DataType.MLA656) {
      scales = new float[] {1};
      zeros = new float[] {0};
      bytes = encodeMla656(data, random);
      return;
    }
    double middle = Numbers.format(type).lowest() == 0 ? Numbers.format(type).highest() / 2.0 : 0;
    double reach = Numbers.format(type).highest() - middle;
    double step = 3 * rootMeanSquare(data) / reach;
    scales = draw(format.scales(), 1, () -> step * random.nextDouble(0.7, 2));
    double drift = Math.min(reach, 100) * 0.4;
    zeros = draw(format.zeros(), 0, () -> middle + random.nextDouble(-drift, drift));

    float[] stored = new float[data.length];
    for (int i = 0; i < data.length; i++) {
      int scale = format.scales().index(shape, i);
      int zero = format.zeros().index(shape, i);
      stored[i] = Numbers.round(data[i] / scales[scale] + zeros[zero], type);
      data[i] = (float) (((double) stored[i] - zeros[zero]) * scales[scale]);
      if (Float.isNaN(stored[i])) {
        scales[scale] = format.scales() == Per.TOKEN ? Float.NaN : scales[scale];
        zeros[zero] = format.zeros() == Per.TOKEN ? Float.NaN : zeros[zero];
      }
    }
    bytes = Numbers.format(type).encode(stored);
  }

  /**
   * Uploads the scales and zero points; null if there are none. Integers get at least a scale of 1.
   */
  Quantization upload(DeviceStream stream, boolean ragged) {
    if (format.scales() == Per.NONE && !CacheFormat.holdsIntegers(format.type())) {
      return null;
    }
    Tensor scale = upload(stream, format.scales(), scales, ragged);
    return format.zeros() == Per.NONE
        ? Quantization.of(scale)
        : Quantization.of(scale, upload(stream, format.zeros(), zeros, ragged));
  }

  private Tensor upload(DeviceStream stream, Per per, float[] numbers, boolean ragged) {
    Tensor tensor = stream.tensor(DataType.FP32, per.shape(shape)).copyFrom(numbers);
    return ragged ? tensor.select(0, 0) : tensor;
  }

  private float[] draw(Per per, float absent, DoubleSupplier next) {
    float[] numbers = new float[(int) Arrays.stream(per.shape(shape)).reduce(1, (a, b) -> a * b)];
    for (int i = 0; i < numbers.length; i++) {
      numbers[i] = per == Per.NONE ? absent : (float) next.getAsDouble();
    }
    return numbers;
  }

  /** Gives each group an uneven scale, which is NaN for a token of NaN. */
  private static byte[] encodeMla656(float[] data, SplittableRandom random) {
    float[] unscaled = data.clone();
    float[] scales = new float[data.length / Mla656.CHANNELS * Mla656.GROUPS];
    for (int group = 0; group < scales.length; group++) {
      int first = group / Mla656.GROUPS * Mla656.CHANNELS + group % Mla656.GROUPS * Mla656.GROUP;
      float largest = Float.MIN_NORMAL;
      for (int i = first; i < first + Mla656.GROUP; i++) {
        largest = Math.max(largest, Math.abs(data[i]));
      }
      scales[group] = largest / NumberFormat.E4M3.highest() * (float) random.nextDouble(1, 4);
      for (int i = first; i < first + Mla656.GROUP; i++) {
        unscaled[i] /= scales[group];
      }
    }
    byte[] bytes = Mla656.encode(unscaled, scales);
    System.arraycopy(Mla656.decode(bytes), 0, data, 0, data.length);
    return bytes;
  }

  private static double rootMeanSquare(float[] data) {
    double squares = 0;
    int count = 0;
    for (float x : data) {
      if (!Float.isNaN(x)) {
        squares += (double) x * x;
        count++;
      }
    }
    return squares == 0 ? 1 : Math.sqrt(squares / count);
  }
}
