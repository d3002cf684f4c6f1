package org.flashattn.tensors;

import static java.nio.ByteOrder.LITTLE_ENDIAN;
import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Numbers.counting;
import static org.flashattn.fixtures.Placed.littleEndian;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;

import java.nio.ByteBuffer;
import java.util.List;
import java.util.Random;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.Numbers;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryInstructionSet;
import org.flashattn.fixtures.OnEveryTarget;
import org.flashattn.fixtures.Placed;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;

/** Copies between arrays, buffers and tensors. */
@Tag("kernels")
class CopiesTest {
  /** Around the sides of the squares that the CPU transposes; the last is work for two threads. */
  private static final int[][] SIDES = {
    {2, 100}, {100, 3}, {17, 15}, {64, 64}, {65, 130}, {33, 47}, {129, 200}, {700, 401}
  };

  @OnEveryTarget
  void floatsRoundToTheNearestEven(Target target) {
    float[] values = new float[20_000];
    Random random = new Random(3);
    for (int i = 0; i < values.length; i++) {
      // Clearing low bits makes ties, and exponents near 0 reach all of fp16's range.
      float any = Float.intBitsToFloat(random.nextInt() & -(1 << random.nextInt(18)));
      values[i] =
          i % 2 == 0 ? any : Math.scalb(any, random.nextInt(-27, 18) - Math.getExponent(any));
    }
    float[] edges = {0, -0f, 65_504, 65_520, Float.MAX_VALUE, Float.NEGATIVE_INFINITY, Float.NaN};
    System.arraycopy(edges, 0, values, 0, edges.length);
    try (DeviceStream stream = target.open()) {
      Tensor exact = stream.tensor(FP32, values.length).copyFrom(values);
      for (DataType type : List.of(FP16, BF16, FP32)) {
        float[] rounded = new float[values.length];
        for (int i = 0; i < values.length; i++) {
          rounded[i] = Numbers.round(values[i], type);
        }
        Tensor fromHost = stream.tensor(type, values.length).copyFrom(values);
        Tensor onDevice = stream.tensor(type, values.length).copyFrom(exact);
        assertArrayEquals(rounded, fromHost.toFloatArray(), type + " from an array");
        assertArrayEquals(rounded, onDevice.toFloatArray(), type + " from a tensor");
      }
    }
  }

  @OnEveryDevice
  @Tag("racecheck")
  void stridedTargetsKeepTheirNeighbours(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor x = stream.tensor(INT32, 3, 3).copyFrom(new int[9]);
      x.slice(0, 1, 3)
          .slice(1, 0, 2)
          .transpose(0, 1)
          .copyFrom(new int[] {1, 2, 3, Integer.MIN_VALUE});
      x.select(0, 0).select(0, 2).copyFrom(new int[] {7});
      assertThat(x.toIntArray()).containsExactly(0, 0, 7, 1, 3, 0, 2, Integer.MIN_VALUE, 0);
    }
  }

  @OnEveryInstructionSet
  void transposingKeepsEveryBit(Target target) {
    Random random = new Random(4);
    try (DeviceStream stream = target.open()) {
      for (DataType type : List.of(DataType.E4M3, FP16, FP32)) {
        int size = type.bits() / Byte.SIZE;
        for (int[] sides : SIDES) {
          int rows = sides[0];
          int columns = sides[1];
          byte[] source = new byte[rows * 2 * columns * size];
          random.nextBytes(source);
          Tensor from = stream.tensor(type, rows, 2, columns).copyFrom(littleEndian(source));
          int pitch = rows + random.nextInt(2);
          byte[] expected = new byte[columns * 2 * pitch * size];
          Tensor to = stream.tensor(type, columns, 2, pitch).copyFrom(littleEndian(expected));

          to.slice(2, 0, rows).copyFrom(from.transpose(0, 2));

          for (int i = 0; i < source.length / size; i++) {
            int at = (i % columns * 2 + i / columns % 2) * pitch + i / columns / 2;
            System.arraycopy(source, i * size, expected, at * size, size);
          }
          assertArrayEquals(expected, Placed.bytesOf(to), from.toString());
        }
      }
    }
  }

  @OnEveryInstructionSet
  void transposingConvertsToo(Target target) {
    try (DeviceStream stream = target.open()) {
      for (int[] sides : SIDES) {
        int rows = sides[0];
        int columns = sides[1];
        float[] values = counting(rows * columns);
        Tensor from = stream.tensor(FP32, rows, columns).copyFrom(values);
        Tensor to = stream.tensor(BF16, columns, rows);

        to.transpose(0, 1).copyFrom(from);

        float[] expected = new float[values.length];
        for (int i = 0; i < values.length; i++) {
          expected[i % columns * rows + i / columns] = Numbers.round(values[i], BF16);
        }
        assertArrayEquals(expected, to.toFloatArray(), from.toString());
      }
    }
  }

  @OnEveryDevice
  void tensorsCrossBetweenDevicesWithAnyStrides(Target target) {
    try (DeviceStream stream = target.open();
        DeviceStream cpu = Device.cpu().newStream()) {
      Tensor source = cpu.tensor(FP32, 2, 3).copyFrom(counting(6));
      Tensor there = stream.tensor(BF16, 2, 3, 4).slice(2, 1, 3);
      there.copyFrom(source.transpose(0, 1).broadcast(2, 3, 2));
      Tensor back = cpu.tensor(FP16, 2, 3).transpose(0, 1).copyFrom(there.select(0, 1));
      assertThat(back.toFloatArray()).containsExactly(0, 3, 1, 4, 2, 5);
    }
  }

  @OnEveryDevice
  void rawCopiesHonourPositionAndLimit(Target target) {
    try (DeviceStream stream = target.open()) {
      for (ByteBuffer buffer : List.of(ByteBuffer.allocate(10), ByteBuffer.allocateDirect(10))) {
        buffer.order(LITTLE_ENDIAN).putShort(3, (short) 0x3f80).putShort(5, (short) 0xc000);
        buffer.position(3).limit(7);
        Tensor x = stream.tensor(BF16, 2).copyFrom(buffer.asReadOnlyBuffer().order(LITTLE_ENDIAN));
        assertThat(x.toFloatArray()).containsExactly(1, -2);

        x.copyFrom(new float[] {2, 3}).copyTo(buffer);
        assertThat(buffer.position()).isEqualTo(3);
        byte[] all = new byte[10];
        buffer.clear().get(all);
        assertThat(all).containsExactly(0, 0, 0, 0, 0x40, 0x40, 0x40, 0, 0, 0);
      }
    }
  }

  @OnEveryDevice
  void copiesPartsOfArrays(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor packed = stream.tensor(DataType.FP32, 3, 2).slice(0, 1, 3);
      for (Tensor x : List.of(packed, packed.transpose(0, 1), stream.tensor(FP16, 4))) {
        float[] into = {9, 9, 9, 9, 9, 9};
        x.copyFrom(new float[] {0, 1, 2, 3, 4, 5, 6}, 2, 4).copyTo(into, 1, 4);
        assertArrayEquals(new float[] {9, 2, 3, 4, 5, 9}, into);
        badArgument(() -> x.copyFrom(into, 0, 3), "length is 3", "expected 4");
        badArgument(() -> x.copyTo(into, 3, 4), "offset is 3", "6 values");
        badArgument(() -> x.copyFrom(into, -1, 4), "offset is -1");
        badArgument(() -> x.copyTo(into, Integer.MAX_VALUE, 4), "offset is 2147483647");
      }
      int[] ints = {1, 2, 3, 4};
      stream.tensor(DataType.INT32, 2).copyFrom(ints, 2, 2).copyTo(ints, 1, 2);
      assertArrayEquals(new int[] {1, 3, 4, 4}, ints);
    }
  }

  /** Arrays and buffers are staged in pieces of 2^21 elements. */
  @OnEveryDevice
  void largeCopiesArriveInOrder(Target target) {
    int row = (1 << 21) + 5;
    float[] values = counting(2 * row);
    try (DeviceStream stream = target.open()) {
      Tensor x = stream.tensor(FP32, 2, row).copyFrom(values);
      assertArrayEquals(values, x.reshape(row, 2).toFloatArray());

      ByteBuffer raw = ByteBuffer.allocate(8 * row).order(LITTLE_ENDIAN);
      x.transpose(0, 1).copyTo(raw);
      assertThat(raw.getFloat(8 * (row - 1))).isEqualTo(values[row - 1]);
      Tensor y = stream.tensor(FP32, 2, row);
      y.transpose(0, 1).copyFrom(raw);
      assertArrayEquals(values, y.toFloatArray());
    }
  }

  @OnEveryDevice
  void tensorsTooLargeForAnArrayAreCopiedInSlices(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor x = stream.tensor(BF16, (1L << 31) + 8);
      Tensor head = x.slice(0, 0, 8).copyFrom(new float[8]);
      Tensor tail = x.slice(0, 1L << 31, x.elements()).copyFrom(counting(8));

      assertThat(tail.address() - head.address()).isEqualTo(1L << 32);
      assertThat(tail.toFloatArray()).isEqualTo(counting(8));
      assertThat(head.toFloatArray()).containsOnly(0);
      Expect.badState(x::toFloatArray, "2147483656", "slices");
    }
  }

  @OnEveryDevice
  void refusesCopiesThatDoNotFit(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor x = stream.tensor(FP16, 2, 3);
      ByteBuffer twelve = ByteBuffer.allocate(12);
      badArgument(() -> x.copyFrom(new float[5]), "values has 5 elements", "expected 6");
      badArgument(() -> x.copyFrom(new int[6]), "int32", "fp16");
      badArgument(x::toIntArray, "int32", "fp16");
      badArgument(() -> x.copyFrom(stream.tensor(FP16, 3, 2)), "[3, 2]", "[2, 3]");
      badArgument(() -> x.slice(1, 0, 2).copyFrom(x.slice(1, 1, 3)), "overlaps");
      badArgument(() -> x.broadcast(2, 2, 3).copyFrom(new float[12]), "overlap");
      badArgument(() -> x.copyFrom(twelve), "big-endian");
      badArgument(() -> x.copyTo(twelve.asReadOnlyBuffer().order(LITTLE_ENDIAN)), "read-only");
      badArgument(() -> x.copyTo(twelve.order(LITTLE_ENDIAN).limit(10)), "10 bytes", "expected 12");
    }
  }
}
