package org.flashattn.samples.tools.bench;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;
import java.util.function.DoubleSupplier;
import org.flashattn.Append;
import org.flashattn.AppendInputs;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Quantization;
import org.flashattn.Rotary;
import org.flashattn.Tensor;
import org.flashattn.samples.check.Activations;
import org.flashattn.samples.check.Shape;
import org.flashattn.samples.check.Tolerance;
import org.flashattn.testkit.NumberFormat;
import org.flashattn.testkit.Vectors;

/**
 * Appends a bf16 prompt to an empty cache, with rotary embedding of q and k. Its work is the bytes
 * of q, k and v.
 */
final class AppendRow {
  private final Shape shape;
  private final DataType type;
  private final int pairs;

  private AppendRow(Shape shape, DataType type) {
    this.shape = shape;
    this.type = type;
    pairs = shape.headSize() / 2;
  }

  static Row.Setup setup(Words words) {
    AppendRow row = new AppendRow(words.shape(), words.type());
    if (row.shape.isRagged() || row.shape.headSize() % 2 != 0 || row.type == DataType.MLA656) {
      throw new IllegalArgumentException("expected equal lengths, an even head size and no mla656");
    }
    return row::start;
  }

  private DoubleSupplier start(Trial trial) {
    DeviceStream stream = trial.stream();
    Activations x = trial.activations(shape, BF16);
    Tensor k = cache(stream);
    Tensor empty = stream.tensor(DataType.INT32, shape.batch()).copyFrom(new int[shape.batch()]);
    AppendInputs inputs = AppendInputs.of(x.k(), x.v(), k, cache(stream), empty).queries(x.q());
    Quantization quantization =
        type.bits() < 16 ? Quantization.calibrate(stream, type, x.k()) : null;
    if (quantization != null) {
      inputs = inputs.keyQuantization(quantization).valueQuantization(quantization);
    }
    Tensor cos = trial.stream().tensor(FP32, shape.length(), pairs).copyFrom(table(0));
    Tensor sin = trial.stream().tensor(FP32, shape.length(), pairs).copyFrom(table(Math.PI / 2));
    float[] query = rotated(lastRow(x.q()), cos, sin);
    return trial.checkAndTime(
        Append.rotary(Rotary.halves(cos, sin)).prepare(stream, inputs),
        () -> {
          checkKey(lastRow(k), rotated(lastRow(x.k()), cos, sin), quantization);
          return Tolerance.check("the last query", lastRow(x.q()), Vectors.widen(query));
        },
        Work.bytes(2 * x.q().elements() + 2 * shape.keyBytes(BF16)));
  }

  private Tensor cache(DeviceStream stream) {
    int elements = Shape.rowBytes(type, shape.headSize()) * Byte.SIZE / type.bits();
    return stream.tensor(type, shape.batch(), shape.length(), shape.keyHeads(), elements);
  }

  private float[] table(double phase) {
    float[] numbers = new float[shape.length() * pairs];
    for (int i = 0; i < numbers.length; i++) {
      int position = i / pairs;
      numbers[i] = (float) Math.cos(position * Math.pow(1e4, -1.0 * (i % pairs) / pairs) - phase);
    }
    return numbers;
  }

  /** The first head of the first sequence's last token. */
  private static Tensor lastRow(Tensor tensor) {
    return tensor.select(0, 0).select(0, tensor.size(1) - 1).select(0, 0);
  }

  private float[] rotated(Tensor row, Tensor cosTable, Tensor sinTable) {
    float[] x = row.toFloatArray();
    double[] cos = Vectors.widen(cosTable.select(0, shape.length() - 1L).toFloatArray());
    double[] sin = Vectors.widen(sinTable.select(0, shape.length() - 1L).toFloatArray());
    float[] y = new float[x.length];
    for (int i = 0; i < pairs; i++) {
      y[i] = (float) (x[i] * cos[i] - x[i + pairs] * sin[i]);
      y[i + pairs] = (float) (x[i + pairs] * cos[i] + x[i] * sin[i]);
    }
    return y;
  }

  private void checkKey(Tensor stored, float[] key, Quantization quantization) {
    if (quantization != null) {
      float[] scales = lastRow(quantization.scale()).toFloatArray();
      float[] zeros = quantization.zero().map(z -> lastRow(z).toFloatArray()).orElse(new float[1]);
      for (int c = 0; c < key.length; c++) {
        key[c] = key[c] / scales[c % scales.length] + zeros[c % zeros.length];
      }
    }
    byte[] bytes = new byte[Shape.rowBytes(type, key.length)];
    stored.copyTo(ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN));
    if (!Arrays.equals(bytes, NumberFormat.valueOf(type.name()).encode(key))) {
      throw new IllegalStateException("the last key is not stored as its nearest codes");
    }
  }
}
