package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.DataType.INT8;
import static org.flashattn.DataType.UINT4X2;
import static org.flashattn.DataType.UINT8;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.closed;
import static org.flashattn.fixtures.Expect.nullArgument;

import com.sun.management.ThreadMXBean;
import java.lang.management.ManagementFactory;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import org.flashattn.Append;
import org.flashattn.AppendInputs;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Plan;
import org.flashattn.PreparedCall;
import org.flashattn.Quantization;
import org.flashattn.Rotary;
import org.flashattn.Tensor;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Placed;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** What the Java side of append and of the 8-bit types checks and promises. */
@Tag("kernels")
class ServingApiTest {
  private final DeviceStream cpu = Device.cpu().newStream();
  private final Tensor fresh = cpu.tensor(FP32, 1, 1, 1, 2).copyFrom(new float[] {127, -3});
  private final Tensor k = cpu.tensor(INT8, 1, 1, 1, 2);
  private final Tensor v = cpu.tensor(INT8, 1, 1, 1, 2);
  private final Tensor length = cpu.tensor(INT32, 1).copyFrom(new int[1]);
  private final Tensor one = cpu.tensor(FP32, 1, 1, 1, 1).copyFrom(new float[] {1});
  private final AppendInputs inputs =
      AppendInputs.of(fresh, fresh, k, v, length)
          .keyQuantization(Quantization.of(one))
          .valueQuantization(Quantization.of(one));

  @AfterEach
  void close() {
    cpu.close();
  }

  @Test
  void whatAnAppendWritesMustBeWritable() {
    Tensor frozen = readOnly(INT8, 1, 1, 1, 2);
    Tensor table = readOnly(FP32, 1, 1);
    Append append = Append.rotary(Rotary.halves(table, table));
    Quantization scale = Quantization.of(readOnly(FP32, 1, 1, 1, 1));
    Quantization own = Quantization.of(cpu.tensor(FP32, 1, 1, 1, 1));
    refusesReadOnly(append, AppendInputs.of(fresh, fresh, frozen, v, length), "k");
    refusesReadOnly(append, AppendInputs.of(fresh, fresh, k, frozen, length), "v");
    refusesReadOnly(append, inputs.queries(readOnly(FP32, 1, 1, 1, 2)), "q");
    refusesReadOnly(append, inputs.newKeyLengths(readOnly(INT32, 1)), "new_k_len");
    refusesReadOnly(
        append.dynamicScales(), inputs.keyQuantization(scale).valueQuantization(own), "k_scale");
    refusesReadOnly(
        append.dynamicScales(), inputs.keyQuantization(own).valueQuantization(scale), "v_scale");

    Tensor zeros = readOnly(FP32, 1, 1, 1, 2);
    append.run(
        cpu,
        AppendInputs.of(zeros, fresh, k, v, readOnly(INT32, 1))
            .keyQuantization(scale)
            .valueQuantization(Quantization.of(one)));
    assertThat(bytes(v)).containsExactly(127, -3);
  }

  @Test
  void aLaterQuantizationReplacesTheZeroPointToo() {
    Append.plain()
        .run(
            cpu,
            inputs
                .keyQuantization(Quantization.of(one, one))
                .keyQuantization(Quantization.of(one)));
    assertThat(bytes(k)).containsExactly(127, -3);
  }

  @Test
  void aPreparedAppendAllocatesNothingAndNoticesClosedTensors() {
    Tensor table = cpu.tensor(FP32, 1, 1).copyFrom(new float[1]);
    PreparedCall call = Append.rotary(Rotary.interleaved(table, table)).prepare(cpu, inputs);
    ThreadMXBean threads = (ThreadMXBean) ManagementFactory.getThreadMXBean();
    int runs = 10_000;
    call.run();
    long before = threads.getCurrentThreadAllocatedBytes();
    for (int i = 0; i < runs; i++) {
      call.run();
    }
    assertThat(threads.getCurrentThreadAllocatedBytes() - before).isLessThan(runs);

    table.close();
    closed(call::run, "cos is closed");
  }

  @OnEveryDevice
  void preparedCallsShareTheStreamsWorkspace(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor x = stream.tensor(DataType.BF16, 1, 4096, 1, 64);
      AttentionInputs decoding = AttentionInputs.of(x.slice(1, 0, 1), x, x);
      AttentionResult into = AttentionResult.of(stream.tensor(DataType.BF16, 1, 1, 1, 64));
      long before = stream.allocatedBytes();
      Plan plan = Attention.causal().prepare(stream, decoding, into).plan();
      Attention.causal().prepare(stream, decoding, into).close();
      assertThat(stream.allocatedBytes()).isEqualTo(before + plan.workspaceBytes());
    }
  }

  @OnEveryDevice
  void eightBitTensorsCopyOnlyToTheirOwnType(Target target) {
    try (DeviceStream stream = target.open()) {
      ByteBuffer raw = ByteBuffer.wrap(new byte[] {1, -2, 3, 4}).order(ByteOrder.LITTLE_ENDIAN);
      for (DataType type : DataType.values()) {
        if (type.bits() == Byte.SIZE) {
          Tensor source = stream.tensor(type, 2, 2).copyFrom(raw);
          Tensor transposed = stream.tensor(type, 2, 2).copyFrom(source.transpose(0, 1));
          assertThat(bytes(transposed)).as("%s", type).containsExactly(1, 3, -2, 4);
          badArgument(source::toFloatArray, "type");
          badArgument(() -> source.copyFrom(new float[4]), "type");
        }
      }
      badArgument(() -> stream.tensor(UINT8, 4).copyFrom(stream.tensor(UINT4X2, 4)), "type");
    }
  }

  @Test
  void optionsAreValues() {
    Attention plain = Attention.causal();
    Attention capped = plain.softcap(30).batchInvariant();
    assertThat(capped)
        .isEqualTo(plain.batchInvariant().softcap(30))
        .isNotEqualTo(plain.softcap(30))
        .hasToString("causal, softcap=30.0, batch_invariant=true");
    assertThat(plain).hasToString("causal");
  }

  @Test
  void nullsAreNamed() {
    nullArgument(() -> AppendInputs.of(fresh, null, k, v, length), "v_new");
    nullArgument(() -> inputs.keyQuantization(null), "quantization");
    nullArgument(() -> Quantization.of(fresh, null), "zero");
    nullArgument(() -> Rotary.halves(fresh, null), "sin");
    nullArgument(() -> Append.rotary(null), "rotary");
    nullArgument(() -> Append.plain().run(null, inputs), "stream");
    nullArgument(() -> Append.plain().prepare(cpu, null), "inputs");
  }

  @OnEveryDevice
  void booleansAreBytesThatAreTrueUnlessZero(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor flags = stream.tensor(DataType.BOOL, 2, 2);
      flags.copyFrom(new boolean[] {true, true, false, true});
      assertThat(bytes(flags.transpose(0, 1))).containsExactly(1, 0, 1, 1);
      flags.copyFrom(Placed.littleEndian(new byte[] {0, -128, 2, 0}));
      assertThat(flags.toBooleanArray()).containsExactly(false, true, true, false);
      badArgument(() -> stream.tensor(UINT8, 1).copyFrom(new boolean[1]), "type");
    }
  }

  private void refusesReadOnly(Append append, AppendInputs with, String name) {
    badArgument(() -> append.run(cpu, with), name + " borrows a read-only buffer");
  }

  private Tensor readOnly(DataType type, long... shape) {
    ByteBuffer zeros = ByteBuffer.allocateDirect(8).asReadOnlyBuffer();
    return cpu.wrap(zeros.order(ByteOrder.LITTLE_ENDIAN), type, shape);
  }

  private static byte[] bytes(Tensor tensor) {
    byte[] bytes = new byte[(int) tensor.elements()];
    tensor.copyTo(ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN));
    return bytes;
  }
}
