package org.flashattn.tensors;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.UINT8;
import static org.flashattn.Internals.addressOf;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.thrown;
import static org.flashattn.fixtures.Numbers.counting;
import static org.flashattn.fixtures.Problem.dense;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import java.util.function.BiFunction;
import java.util.stream.Stream;
import org.flashattn.Attention;
import org.flashattn.Device;
import org.flashattn.DeviceOutOfMemoryException;
import org.flashattn.DeviceStream;
import org.flashattn.Softmax;
import org.flashattn.SoftmaxResult;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Backlog;
import org.flashattn.fixtures.Graph;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryGpu;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Threads;
import org.junit.jupiter.api.Tag;

/** The reuse of closed tensors' memory, which no stream and no graph may notice. */
@Tag("kernels")
class PoolTest {
  private static final int SIZE = 1024;

  @OnEveryDevice
  void aClosedTensorsMemoryServesTheNextUntilTheStreamCloses(Target target) {
    Device device = trimmed(target);
    try (DeviceStream stream = target.open()) {
      Tensor first = stream.tensor(FP32, SIZE);
      first.close();
      assertThat(device.pooledBytes()).isEqualTo(4 * SIZE);
      Tensor second = stream.tensor(FP32, SIZE - 1);
      assertThat(addressOf(second)).isEqualTo(addressOf(first));
      assertThat(device.pooledBytes()).isZero();
      assertThat(stream.allocatedBytes()).isEqualTo(4 * (SIZE - 1));
      badArgument(() -> second.strided(new long[] {SIZE}, new long[] {1}), "span");
      second.close();
    }
    assertThat(device.pooledBytes()).isZero();
  }

  @OnEveryDevice
  void sizesThatGrowTakeFewBlocks(Target target) {
    try (DeviceStream stream = target.open()) {
      Set<Long> addresses = new HashSet<>();
      for (int size = 10_000; size < 20_000; size += 3) {
        try (Tensor tensor = stream.tensor(FP32, size)) {
          addresses.add(addressOf(tensor));
        }
      }
      assertThat(addresses).hasSizeLessThan(12);
    }
  }

  @OnEveryDevice
  void keepsNoMoreThanItsLimit(Target target) {
    Device device = trimmed(target);
    long limit = device.isCpu() ? 128 << 20 : device.memoryBytes() / 32;
    try (DeviceStream stream = target.open()) {
      Stream.generate(() -> stream.tensor(UINT8, limit / 3))
          .limit(4)
          .toList()
          .forEach(Tensor::close);
      assertThat(device.pooledBytes()).isEqualTo(limit / 3 * 3);
      stream.tensor(UINT8, limit + 1).close();
      assertThat(device.pooledBytes()).isEqualTo(limit / 3 * 3);
      device.trimPool();
      assertThat(device.pooledBytes()).isZero();
    }
  }

  @OnEveryGpu
  @Tag("driver-errors")
  void givesAnotherStreamsMemoryBackWhenTheDeviceIsFull(Target target) {
    Device device = trimmed(target);
    assumeTrue(Target.isEmulated(device), "it would fill a GPU that others may be using");
    try (DeviceStream idle = target.open();
        DeviceStream stream = target.open()) {
      idle.tensor(UINT8, 64 << 20).close();
      Tensor most = stream.tensor(UINT8, device.memoryBytes() - (32 << 20));
      assertThat(device.pooledBytes()).isZero();
      most.close();

      Tensor captured = idle.tensor(FP32, 16 << 20);
      Tensor source = idle.tensor(FP32, 1);
      Graph graph = Graph.capture(idle, () -> captured.slice(0, 0, 1).copyFrom(source));
      captured.close();
      thrown(DeviceOutOfMemoryException.class, () -> stream.tensor(UINT8, most.shape()), "graphs");
      graph.close();
      stream.tensor(UINT8, most.shape());
    }
  }

  @OnEveryGpu
  void allocatingAndClosingDoNotWait(Target target) {
    try (DeviceStream stream = target.open();
        DeviceStream other = target.open()) {
      Rig rig = new Rig(stream, dense(1, 9, 9));
      new Backlog(stream)
          .isNotAwaitedBy(
              () -> {
                for (int i = 0; i < 3; i++) {
                  Attention.full().forward(stream, rig.inputs).close();
                  try (Tensor shared = stream.tensor(FP32, SIZE)) {
                    other.tensor(FP32, SIZE).copyFrom(shared).close();
                  }
                }
              });
    }
  }

  @OnEveryGpu
  void memoryIsNotReusedWhileAnotherStreamReadsIt(Target target) {
    try (DeviceStream stream = target.open();
        DeviceStream reader = target.open()) {
      Backlog backlog = new Backlog(reader);
      Tensor read = reader.tensor(FP32, SIZE);
      Tensor shared = numbers(stream);
      stream.synchronize();

      backlog.add();
      read.copyFrom(shared);
      shared.close();
      Tensor next = stream.tensor(FP32, SIZE).copyFrom(new float[SIZE]);
      stream.synchronize();

      assertThat(read.toFloatArray()).isEqualTo(counting(SIZE));
      assertThat(addressOf(shared)).isIn(addressOf(next), addressOf(stream.tensor(FP32, SIZE)));
    }
  }

  @OnEveryGpu
  void anotherStreamThatWritesANewTensorSparesTheOneBeforeIt(Target target) {
    overwriteReusedMemory(target, (other, tensor) -> tensor, /* captured= */ false);
    overwriteReusedMemory(target, (other, tensor) -> tensor, /* captured= */ true);
  }

  @OnEveryGpu
  void whoeverTakesANewTensorsAddressSparesTheOneBeforeIt(Target target) {
    for (boolean captured : new boolean[] {false, true}) {
      overwriteReusedMemory(
          target, (other, tensor) -> other.wrap(tensor.address(), 4 * SIZE, FP32, SIZE), captured);
    }
  }

  @OnEveryGpu
  void aTensorWhoseAddressWasTakenIsFreedAfterAllWork(Target target) {
    try (DeviceStream stream = target.open();
        DeviceStream reader = target.open()) {
      Backlog backlog = new Backlog(reader);
      Tensor read = reader.tensor(FP32, SIZE);
      Tensor lent = numbers(stream);
      Tensor borrowed = reader.wrap(lent.address(), 4 * SIZE, FP32, SIZE);
      stream.synchronize();

      backlog.add();
      read.copyFrom(borrowed);
      lent.close();
      stream.tensor(FP32, SIZE).copyFrom(new float[SIZE]);
      stream.synchronize();

      assertThat(read.toFloatArray()).isEqualTo(counting(SIZE));
    }
  }

  @OnEveryGpu
  void aGraphKeepsTheMemoryOfClosedTensorsUntilItIsDestroyed(Target target) throws Exception {
    Device device = trimmed(target);
    try (DeviceStream stream = target.open()) {
      Tensor source = numbers(stream);
      Tensor result = stream.tensor(FP32, SIZE);
      stream.tensor(FP32, SIZE).close();
      List<Tensor> temporaries = new ArrayList<>();
      try (Graph graph =
          Graph.capture(
              stream,
              () -> {
                temporaries.add(stream.tensor(FP32, SIZE).copyFrom(source));
                temporaries.add(stream.tensor(FP32, SIZE).copyFrom(temporaries.get(0)));
                result.copyFrom(temporaries.get(1));
              })) {
        temporaries.forEach(Tensor::close);
        source.close();
        List<Tensor> later =
            Stream.generate(() -> stream.tensor(FP32, SIZE).copyFrom(new float[SIZE]))
                .limit(3)
                .toList();
        device.trimPool();
        assertThat(device.pooledBytes()).isEqualTo(3 * 4 * SIZE);

        graph.launch(stream);

        assertThat(result.toFloatArray()).isEqualTo(counting(SIZE));
        later.forEach(tensor -> assertThat(tensor.toFloatArray()).containsOnly(0));
      }
      // The driver tells of the graph's end on a thread of its own.
      for (int i = 0; i < 3000 && trimmed(target).pooledBytes() > 0; i++) {
        Thread.sleep(10);
      }
      assertThat(device.pooledBytes()).isZero();
    }
  }

  @OnEveryGpu
  void aRefusedCallLeavesNothingInACapture(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, dense(1, 9, 9));
      Tensor ints = Rig.ints(stream, 1);
      long bytes = stream.allocatedBytes();
      try (Graph graph =
          Graph.capture(
              stream,
              () -> {
                badArgument(() -> Attention.full().forward(stream, rig.q, ints, rig.v), "k has");
                rig.call.run();
              })) {
        assertThat(stream.allocatedBytes()).isEqualTo(bytes);
        graph.launch(stream);
        rig.verify();
      }
    }
  }

  @OnEveryDevice
  void twoThreadsThatUseEachOthersTensorsNeitherBlockNorMixThem(Target target) throws Exception {
    try (DeviceStream a = target.open();
        DeviceStream b = target.open()) {
      Threads.together(List.of(() -> pass(a, b, 1), () -> pass(b, a, -1)));
    }
  }

  private static void pass(DeviceStream from, DeviceStream to, int sign) {
    for (int i = 0; i < 300; i++) {
      float[] value = {(float) (sign * i)};
      try (Tensor received = to.tensor(FP32, 1)) {
        try (Tensor sent = from.tensor(FP32, 1).copyFrom(value)) {
          to.waitFor(from);
          received.copyFrom(sent);
        }
        assertThat(received.toFloatArray()).isEqualTo(value);
      }
    }
  }

  /** A stream still has to read a closed tensor when another one writes the memory's next. */
  private static void overwriteReusedMemory(
      Target target, BiFunction<DeviceStream, Tensor, Tensor> access, boolean captured) {
    try (DeviceStream stream = target.open();
        DeviceStream other = target.open()) {
      Backlog backlog = new Backlog(stream);
      Tensor scores = numbers(other);
      Tensor read = stream.tensor(FP32, SIZE);
      Tensor spare = stream.tensor(FP32, SIZE);
      Tensor earlier = numbers(stream);
      Softmax.full().apply(other, scores);

      backlog.add();
      read.copyFrom(earlier);
      earlier.close();
      Tensor next = stream.tensor(FP32, SIZE);
      assertThat(addressOf(next)).isEqualTo(addressOf(earlier));
      Runnable overwrite =
          () -> {
            Softmax.full().apply(other, scores, SoftmaxResult.of(access.apply(other, next)));
            other.synchronize();
          };
      if (captured) {
        Graph.capture(
                stream,
                () -> {
                  spare.copyFrom(read);
                  overwrite.run();
                })
            .close();
      } else {
        overwrite.run();
      }

      assertThat(read.toFloatArray()).isEqualTo(counting(SIZE));
    }
  }

  private static Tensor numbers(DeviceStream stream) {
    return stream.tensor(FP32, SIZE).copyFrom(counting(SIZE));
  }

  private static Device trimmed(Target target) {
    target.device().trimPool();
    return target.device();
  }
}
