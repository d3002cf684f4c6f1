package org.flashattn;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;
import java.util.function.IntPredicate;

/** A [batch, tokens, heads, channels] view inside a larger buffer, whose rest is a guard zone. */
final class Placed {
  /** What outputs and their guard zones hold before a call. Exact in every type. */
  static final float POISON = -12288;

  private static final int GUARD = 2048;

  private final Tensor buffer;
  private final long[] shape;
  private final long[] strides;
  private final int start;

  Placed(DeviceStream stream, DataType type, long[] shape, Arrangement arrangement) {
    this.shape = shape;
    strides = arrangement.strides(shape, type);
    start = GUARD + arrangement.shift(type);
    long span = 1;
    for (int axis = 0; axis < shape.length; axis++) {
      span += Math.max(shape[axis] - 1, 0) * strides[axis];
    }
    buffer = stream.tensor(type, start + span + GUARD);
  }

  /** The view, without its batch axis if it is ragged. */
  Tensor view(boolean ragged) {
    Tensor view = buffer.slice(0, start, buffer.elements()).strided(shape, strides);
    return ragged ? view.select(0, 0) : view;
  }

  /**
   * Writes packed values into the view, and NaN around it. In a broadcast, numbers win over NaN.
   */
  Placed fill(float[] values) {
    float[] image = image(Float.NaN);
    forEachRow(
        (packed, placed) -> {
          for (int c = 0; c < shape[3]; c++) {
            if (!Float.isNaN(values[packed + c])) {
              image[placed + c * (int) strides[3]] = values[packed + c];
            }
          }
        });
    store(image);
    return this;
  }

  /** Writes a quantised type's packed bytes into the view, and fp8's NaN around it. */
  Placed fill(byte[] codes) {
    byte[] image = new byte[(int) buffer.elements()];
    Arrays.fill(image, (byte) -1);
    forEachRow(
        (packed, placed) -> {
          for (int c = 0; c < shape[3]; c++) {
            image[placed + c * (int) strides[3]] = codes[packed + c];
          }
        });
    buffer.copyFrom(littleEndian(image));
    return this;
  }

  static ByteBuffer littleEndian(byte[] bytes) {
    return ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN);
  }

  static byte[] bytesOf(Tensor tensor) {
    byte[] bytes = new byte[(int) tensor.elements() * tensor.type().bits() / Byte.SIZE];
    tensor.copyTo(littleEndian(bytes));
    return bytes;
  }

  /** The bytes of the whole buffer, with zeros in place of some rows, numbered as if packed. */
  byte[] bytesWithout(IntPredicate rows) {
    byte[] image = bytesOf(buffer);
    int size = buffer.type().bits() / Byte.SIZE;
    forEachRow(
        (packed, placed) -> {
          for (int c = 0; c < shape[3] && rows.test(packed / (int) shape[3]); c++) {
            int at = (placed + c * (int) strides[3]) * size;
            Arrays.fill(image, at, at + size, (byte) 0);
          }
        });
    return image;
  }

  void poison() {
    store(image(POISON));
  }

  /** Returns the view's values, packed, after checking that the rest is still poison. */
  float[] read(String name) {
    float[] image = load();
    float[] values = new float[(int) (shape[0] * shape[1] * shape[2] * shape[3])];
    forEachRow(
        (packed, placed) -> {
          for (int c = 0; c < shape[3]; c++) {
            int at = placed + c * (int) strides[3];
            values[packed + c] = image[at];
            image[at] = POISON;
          }
        });
    for (int at = 0; at < image.length; at++) {
      if (image[at] != POISON) {
        throw new AssertionError(
            "%s: %s was written outside the tensor, at element %s from its start; strides are %s"
                .formatted(name, image[at], at - start, Arrays.toString(strides)));
      }
    }
    return values;
  }

  private void store(float[] image) {
    if (buffer.type() == DataType.INT32) {
      buffer.copyFrom(Numbers.toInts(image));
    } else {
      buffer.copyFrom(image);
    }
  }

  private float[] load() {
    if (buffer.type() != DataType.INT32) {
      return buffer.toFloatArray();
    }
    int[] numbers = buffer.toIntArray();
    float[] image = new float[numbers.length];
    for (int i = 0; i < image.length; i++) {
      image[i] = (float) numbers[i];
    }
    return image;
  }

  private float[] image(float background) {
    float[] image = new float[(int) buffer.elements()];
    Arrays.fill(image, background);
    return image;
  }

  private interface RowVisitor {
    void visit(int packed, int placed);
  }

  private void forEachRow(RowVisitor visitor) {
    int packed = 0;
    for (int b = 0; b < shape[0]; b++) {
      for (int token = 0; token < shape[1]; token++) {
        for (int head = 0; head < shape[2]; head++) {
          visitor.visit(
              packed, (int) (start + b * strides[0] + token * strides[1] + head * strides[2]));
          packed += (int) shape[3];
        }
      }
    }
  }
}
