package org.flashattn.tensors;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.Internals.addressOf;
import static org.flashattn.fixtures.Expect.badState;
import static org.flashattn.fixtures.Expect.closed;
import static org.flashattn.fixtures.Expect.thrown;
import static org.flashattn.fixtures.Numbers.counting;

import org.flashattn.BadDataException;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Softmax;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Backlog;
import org.flashattn.fixtures.Graph;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryGpu;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;

/** Streams that wait for each other, and pinned tensors. */
@Tag("kernels")
class QueuedCopiesTest {
  private static final int SIZE = 6;

  @OnEveryDevice
  void aStreamWaitsForAnother(Target target) {
    try (DeviceStream reader = target.open();
        DeviceStream host = Device.cpu().newStream()) {
      DeviceStream writer = target.open();
      Backlog backlog = new Backlog(writer);
      Tensor source = writer.tensor(FP32, SIZE).copyFrom(counting(SIZE));
      Tensor shared = writer.tensor(FP32, SIZE).copyFrom(new float[SIZE]);
      Tensor read = reader.tensor(FP32, SIZE);

      backlog.add();
      shared.copyFrom(source);
      reader.waitFor(writer);
      reader.waitFor(reader);
      reader.waitFor(host);
      assertThat(read.copyFrom(shared).toFloatArray()).isEqualTo(counting(SIZE));

      writer.close();
      closed(() -> reader.waitFor(writer), "the stream is closed");
      closed(() -> writer.waitFor(reader), "the stream is closed");
    }
  }

  @OnEveryGpu
  void theCpusStreamWaitsOnTheHost(Target target) {
    try (DeviceStream stream = target.open();
        DeviceStream host = Device.cpu().newStream()) {
      Backlog backlog = new Backlog(stream);
      backlog.add();
      backlog.addFault();
      host.waitFor(stream);
      thrown(BadDataException.class, stream::check, "k_len");
    }
  }

  @OnEveryGpu
  void theHostWaitsForNoneOfIt(Target target) {
    try (DeviceStream stream = target.open();
        DeviceStream other = target.open()) {
      Tensor onDevice = stream.tensor(FP32, SIZE).copyFrom(counting(SIZE));
      Tensor early = stream.pinnedTensor(FP32, SIZE).copyFrom(onDevice);
      new Backlog(stream)
          .isNotAwaitedBy(
              () -> {
                other.waitFor(stream);
                try (Tensor pinned = stream.pinnedTensor(FP32, SIZE).copyFrom(counting(SIZE))) {
                  onDevice.copyFrom(pinned);
                  pinned.copyFrom(onDevice);
                  other.tensor(FP32, SIZE).copyFrom(pinned);
                }
                assertThat(early.toFloatArray()).isEqualTo(counting(SIZE));
              });
    }
  }

  @OnEveryDevice
  void pinnedTensorsConvertAndTakeStrides(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor up = stream.pinnedTensor(FP32, 2, 3).copyFrom(counting(SIZE));
      Tensor down = stream.pinnedTensor(BF16, 3, 4).slice(1, 1, 3);
      assertThat(up.device().isCpu()).isTrue();
      down.copyFrom(stream.tensor(BF16, 3, 2).copyFrom(up.transpose(0, 1)));
      assertThat(down.toFloatArray()).containsExactly(0, 3, 1, 4, 2, 5);
      assertThat(stream.pinnedTensor(FP32, 0).toFloatArray()).isEmpty();
    }
  }

  @OnEveryGpu
  void whoeverUsesAPinnedTensorNextWaitsForItsCopy(Target target) {
    try (DeviceStream stream = target.open();
        DeviceStream other = target.open();
        DeviceStream host = Device.cpu().newStream()) {
      Backlog backlog = new Backlog(stream);
      Tensor numbers = stream.tensor(FP32, SIZE).copyFrom(counting(SIZE));
      Tensor uploaded = stream.tensor(FP32, SIZE);
      Tensor elsewhere = other.tensor(FP32, SIZE);
      Tensor pinned = stream.pinnedTensor(FP32, SIZE).copyFrom(counting(SIZE));
      float[] probabilities = Softmax.full().apply(host, pinned).probabilities().toFloatArray();

      backlog.add();
      uploaded.copyFrom(pinned);
      pinned.copyFrom(new float[SIZE]);
      assertThat(uploaded.toFloatArray()).isEqualTo(counting(SIZE));

      backlog.add();
      assertThat(elsewhere.copyFrom(pinned.copyFrom(numbers)).toFloatArray())
          .isEqualTo(counting(SIZE));

      pinned.copyFrom(new float[SIZE]);
      backlog.add();
      assertThat(
              Softmax.full().apply(host, pinned.copyFrom(numbers)).probabilities().toFloatArray())
          .isEqualTo(probabilities);
    }
  }

  @OnEveryGpu
  void aClosedPinnedTensorIsReusedOnlyAfterItsCopy(Target target) {
    target.device().trimPool();
    try (DeviceStream stream = target.open()) {
      Backlog backlog = new Backlog(stream);
      Tensor uploaded = stream.tensor(FP32, SIZE);
      Tensor pinned = stream.pinnedTensor(FP32, SIZE).copyFrom(counting(SIZE));
      backlog.add();
      uploaded.copyFrom(pinned);
      pinned.close();
      Tensor next = stream.pinnedTensor(FP32, SIZE).copyFrom(new float[SIZE]);

      assertThat(uploaded.toFloatArray()).isEqualTo(counting(SIZE));
      assertThat(addressOf(pinned))
          .isIn(addressOf(next), addressOf(stream.pinnedTensor(FP32, SIZE)));
    }
  }

  @OnEveryGpu
  void readingAPinnedTensorReportsBadDataOnce(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor numbers = stream.tensor(FP32, SIZE).copyFrom(counting(SIZE));
      new Backlog(stream).addFault();
      Tensor pinned = stream.pinnedTensor(FP32, SIZE).copyFrom(numbers);
      thrown(BadDataException.class, pinned::toFloatArray, "k_len");
      assertThat(pinned.toFloatArray()).isEqualTo(counting(SIZE));
    }
  }

  @OnEveryGpu
  void aCaptureRefusesThemAndGoesOn(Target target) {
    try (DeviceStream stream = target.open();
        DeviceStream other = target.open()) {
      Tensor numbers = stream.tensor(FP32, SIZE).copyFrom(counting(SIZE));
      Tensor copy = stream.tensor(FP32, SIZE);
      Tensor pinned = stream.pinnedTensor(FP32, SIZE);
      Runnable work =
          () -> {
            badState(() -> stream.waitFor(other), "captur");
            badState(() -> other.waitFor(stream), "captur");
            badState(() -> pinned.copyFrom(numbers), "captur");
            badState(() -> numbers.copyFrom(pinned), "captur");
            badState(numbers::close, "captur");
            badState(stream::close, "captur");
            copy.copyFrom(numbers);
          };
      try (Graph graph = Graph.capture(stream, work)) {
        graph.launch(stream);
        assertThat(copy.toFloatArray()).isEqualTo(counting(SIZE));
      }
    }
  }
}
