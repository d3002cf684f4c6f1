package org.flashattn.tensors;

import static java.nio.ByteOrder.LITTLE_ENDIAN;
import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Numbers.counting;

import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.FloatBuffer;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.Pointer;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Comparison;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Workload;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** Tensors over the caller's buffers, pointers and addresses. */
class BorrowingTest {
  private final DeviceStream cpu = Device.cpu().newStream();

  @AfterEach
  void close() {
    cpu.close();
  }

  @Test
  void buffersAreSharedBetweenPositionAndLimit() {
    FloatBuffer floats = floats(counting(10)).position(3).limit(8);
    Tensor x = cpu.wrap(floats, FP32, 2, 2);
    assertThat(x.toFloatArray()).containsExactly(3, 4, 5, 6);

    x.select(0, 0).copyFrom(new float[] {-1, -2});
    assertThat(floats.get(4)).isEqualTo(-2);
    assertThat(floats.position()).isEqualTo(3);
    assertThat(cpu.allocatedBytes()).isZero();
    badArgument(() -> cpu.wrap(floats, FP32, 6), "buffer has 20 bytes", "24");
    badArgument(() -> x.strided(new long[] {6}, new long[] {1}), "24 bytes", "20");
  }

  @Test
  void eachKindOfBufferCountsItsOwnElements() {
    ByteBuffer bytes = bytes(16).putInt(8, 0x3c00);
    assertThat(cpu.wrap(bytes.asIntBuffer().position(2), INT32, 1).toIntArray())
        .containsExactly(0x3c00);
    assertThat(cpu.wrap(bytes.asShortBuffer().position(4), FP16, 1).toFloatArray())
        .containsExactly(1);
    assertThat(cpu.wrap(bytes.position(8), FP16, 2).toFloatArray()).containsExactly(1, 0);
    assertThat(cpu.wrap(bytes(0), FP16, 0).toFloatArray()).isEmpty();
  }

  @Test
  void unsuitableBuffersAreRefusedWithTheCause() {
    badArgument(() -> cpu.wrap(FloatBuffer.allocate(4), FP32, 4), "heap", "direct");
    badArgument(() -> cpu.wrap(ByteBuffer.allocateDirect(16), FP32, 4), "big-endian");
    badArgument(
        () -> cpu.wrap(ByteBuffer.allocateDirect(16).asFloatBuffer(), FP32, 4), "big-endian");
    badArgument(() -> cpu.wrap(floats(counting(4)), BF16, 4), "FloatBuffer", "BF16");
    badArgument(() -> cpu.wrap(bytes(16).asDoubleBuffer(), FP32, 4), "DoubleBuffer");
    badArgument(() -> cpu.wrap(bytes(16).position(3), FP32, 2).toFloatArray(), "aligned");
    Expect.nullArgument(() -> cpu.wrap((Buffer) null, FP32, 4), "buffer");
  }

  @Test
  @Tag("kernels")
  void aReadOnlyBufferIsAnInputButNoOutput() {
    Workload data = new Workload(Problem.dense(1, 5, 5).type(FP32));
    Tensor q = cpu.wrap(floats(data.q.data).asReadOnlyBuffer(), FP32, data.q.shape);
    Tensor k = cpu.wrap(floats(data.k.data).asReadOnlyBuffer(), FP32, data.k.shape);
    Tensor v = cpu.wrap(floats(data.v.data).asReadOnlyBuffer(), FP32, data.v.shape);

    Comparison.verify(data, Attention.full().forward(cpu, q, k, v));

    AttentionInputs inputs = AttentionInputs.of(k, k, v);
    badArgument(
        () -> Attention.full().prepare(cpu, inputs, AttentionResult.of(q)), "out", "read-only");
    badArgument(() -> q.copyFrom(data.k.data), "read-only");
    badArgument(() -> q.transpose(0, 0).copyFrom(k), "read-only");
  }

  @OnEveryDevice
  void aBufferStaysOnTheCpuAndFeedsAnyDevice(Target target) {
    try (DeviceStream stream = target.open()) {
      FloatBuffer back = floats(new float[6]);
      Tensor host = stream.wrap(floats(counting(6)), FP32, 6);
      stream.wrap(back, FP32, 6).copyFrom(stream.tensor(BF16, 6).copyFrom(host));

      assertThat(host.device()).isEqualTo(Device.cpu());
      assertThat(host.toFloatArray()).isEqualTo(counting(6));
      assertThat(back).isEqualTo(FloatBuffer.wrap(counting(6)));
    }
  }

  @Test
  void pointersAreSharedBetweenPositionAndLimit() {
    try (FloatPointer pointer = new FloatPointer(counting(10))) {
      Tensor x = cpu.wrap(pointer.position(3).limit(7), FP32, 4);
      assertThat(x.toFloatArray()).containsExactly(3, 4, 5, 6);
      badArgument(() -> cpu.wrap(pointer, FP32, 5), "pointer has 16 bytes", "20");
      badArgument(() -> cpu.wrap(pointer.limit(11), FP32, 1), "limit 11", "10");
      badArgument(() -> cpu.wrap(pointer.limit(2), FP32, 0), "position 3", "limit 2");
      badArgument(() -> cpu.wrap(pointer.position(0).limit(0), FP32, 1), "no limit");

      x.close();
      assertThat(pointer.get(9)).isEqualTo(9);
    }
    badArgument(() -> cpu.wrap(new Pointer(), FP32, 1), "address 0");
    Expect.nullArgument(() -> cpu.wrap((Pointer) null, FP32, 4), "pointer");
  }

  @Test
  void aDeallocatedPointerIsNoticed() {
    Tensor x;
    try (FloatPointer pointer = new FloatPointer(counting(4))) {
      x = cpu.wrap(pointer, FP32, 4);
    }
    Expect.closed(x::toFloatArray, "deallocated");
  }

  @OnEveryDevice
  void addressesAreShared(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor owner = stream.tensor(FP32, 10).copyFrom(counting(10));
      try (Tensor borrowed = stream.wrap(owner.address() + 8, 12, FP32, 3)) {
        assertThat(borrowed.toFloatArray()).containsExactly(2, 3, 4);
      }
      assertThat(owner.toFloatArray()).isEqualTo(counting(10));
      badArgument(() -> stream.wrap(owner.address(), 8, FP32, 3), "8 bytes", "12");
      badArgument(() -> stream.wrap(owner.address(), -1, FP32, 0), "bytes is -1");
    }
  }

  @OnEveryDevice
  @Tag("driver-errors")
  void impossibleAddressesAreRefused(Target target) {
    try (DeviceStream stream = target.open()) {
      badArgument(() -> stream.wrap(0, 16, FP32, 4), " bytes");
      badArgument(() -> stream.wrap(-8, 16, FP32, 4), " bytes");
      stream.synchronize();
    }
  }

  private static ByteBuffer bytes(int count) {
    return ByteBuffer.allocateDirect(count).order(LITTLE_ENDIAN);
  }

  private static FloatBuffer floats(float[] values) {
    return bytes(Float.BYTES * values.length).asFloatBuffer().put(0, values);
  }
}
