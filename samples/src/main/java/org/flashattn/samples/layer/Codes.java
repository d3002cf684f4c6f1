package org.flashattn.samples.layer;

import static org.flashattn.samples.layer.LatentShape.HEAD_SIZE;
import static org.flashattn.samples.layer.LatentShape.VALUE_SIZE;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.function.IntToDoubleFunction;
import org.flashattn.DataType;
import org.flashattn.Tensor;

/** Reads a cache's bytes without the library's help. */
final class Codes {
  private static final int MLA656_BYTES = 656;
  private static final int MLA656_GROUP = 128;
  private static final int MLA656_ROTARY_AT = VALUE_SIZE + VALUE_SIZE / MLA656_GROUP * Float.BYTES;

  private Codes() {}

  /** Returns the last axis of a cache with this head size. */
  static long elements(DataType type, long channels) {
    return switch (type) {
      case UINT4X2 -> channels / 2;
      case MLA656 -> MLA656_BYTES;
      default -> channels;
    };
  }

  /** Returns each channel of each row, before any scale that lies outside the rows. */
  static float[] read(Tensor rows) {
    if (rows.type().bits() > Byte.SIZE) {
      return rows.toFloatArray();
    }
    int count = Math.toIntExact(rows.elements());
    ByteBuffer bytes = ByteBuffer.allocate(count).order(ByteOrder.LITTLE_ENDIAN);
    rows.copyTo(bytes);
    return switch (rows.type()) {
      case UINT4X2 -> floats(2 * count, i -> (bytes.get(i / 2) >> (4 * (i % 2))) & 15);
      case UINT8 -> floats(count, i -> Byte.toUnsignedInt(bytes.get(i)));
      case E4M3 -> floats(count, i -> fromE4m3(bytes.get(i)));
      case MLA656 ->
          floats(
              count / MLA656_BYTES * HEAD_SIZE,
              i -> fromMla656(bytes, i / HEAD_SIZE * MLA656_BYTES, i % HEAD_SIZE));
      default ->
          throw new IllegalArgumentException(
              "rows is " + rows + "; expected a float, UINT8, UINT4X2, E4M3 or MLA656");
    };
  }

  private static float[] floats(int count, IntToDoubleFunction number) {
    float[] numbers = new float[count];
    for (int i = 0; i < count; i++) {
      numbers[i] = (float) number.applyAsDouble(i);
    }
    return numbers;
  }

  private static float fromE4m3(byte code) {
    int exponent = (code >> 3) & 15;
    int significand = (code & 7) + (exponent == 0 ? 0 : 8);
    return Math.copySign(Math.scalb((float) significand, Math.max(exponent, 1) - 10), code);
  }

  private static float fromMla656(ByteBuffer bytes, int row, int channel) {
    if (channel < VALUE_SIZE) {
      float scale = bytes.getFloat(row + VALUE_SIZE + channel / MLA656_GROUP * Float.BYTES);
      return fromE4m3(bytes.get(row + channel)) * scale;
    }
    int bf16 = bytes.getShort(row + MLA656_ROTARY_AT + (channel - VALUE_SIZE) * Short.BYTES);
    return Float.intBitsToFloat(bf16 << Short.SIZE);
  }
}
