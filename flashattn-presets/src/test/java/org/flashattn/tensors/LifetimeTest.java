package org.flashattn.tensors;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Expect.closed;
import static org.flashattn.fixtures.Numbers.counting;
import static org.flashattn.fixtures.Problem.dense;

import com.sun.management.ThreadMXBean;
import java.lang.management.ManagementFactory;
import java.lang.ref.WeakReference;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.List;
import org.bytedeco.javacpp.Pointer;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Internals;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.Comparison;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Workload;
import org.junit.jupiter.api.Tag;

/** Who frees memory and when, and what a closed object does. */
@Tag("kernels")
class LifetimeTest {
  @OnEveryDevice
  void closingATensorEndsItsViewsAndCalls(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor q = stream.tensor(BF16, 1, 4, 1, 8);
      Tensor owner = stream.tensor(BF16, 1, 8, 1, 8);
      Tensor k = owner.slice(1, 2, 6);
      AttentionResult into = AttentionResult.of(stream.tensor(BF16, q.shape()));
      PreparedCall call = Attention.full().prepare(stream, AttentionInputs.of(q, k, q), into);
      long before = stream.allocatedBytes();

      owner.close();
      owner.close();

      assertThat(stream.allocatedBytes()).isEqualTo(before - 128);
      closed(call::run, "k is closed");
      closed(() -> Attention.full().forward(stream, q, q, k), "v is closed");
      closed(() -> q.copyFrom(k), "source is closed");
      for (Tensor closed : List.of(owner, k)) {
        closed(closed::toFloatArray, "closed");
        closed(closed::address, "closed");
        closed(() -> closed.transpose(0, 1), "closed");
      }
    }
  }

  @OnEveryDevice
  void closingAViewOrACallLeavesTheTensors(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, dense(1, 9, 9));
      long before = stream.allocatedBytes();
      rig.q.close();
      rig.result.close();
      assertThat(stream.allocatedBytes()).isEqualTo(before);

      rig.call.run();
      rig.call.close();
      rig.call.close();

      closed(rig.call::run, "the prepared call is closed");
      rig.verify();
    }
  }

  @OnEveryDevice
  void closingAStreamEndsAllThatItMade(Target target) {
    DeviceStream stream = target.open();
    Rig rig = new Rig(stream, dense(1, 9, 9));
    Tensor borrowed = stream.wrap(rig.q.address(), 16, BF16, 8);
    Tensor empty = stream.tensor(FP32, 0);
    Attention.full().forward(stream, rig.inputs);

    stream.close();
    stream.close();
    rig.call.close();
    borrowed.close();

    assertThat(stream.allocatedBytes()).isZero();
    closed(rig.call::run, "the stream is closed");
    closed(stream::synchronize, "the stream is closed");
    closed(stream::handle, "the stream is closed");
    closed(() -> stream.tensor(FP32, 1), "the stream is closed");
    closed(borrowed::address, "closed");
    closed(empty::address, "closed");
    try (DeviceStream other = target.open()) {
      closed(() -> Attention.full().forward(other, rig.inputs), "q is closed");
    }
  }

  @OnEveryDevice
  void closingOrDroppingInputsRightAfterALaunchChangesNothing(Target target) {
    Workload data = new Workload(dense(1, 600, 600).heads(4, 4));
    try (DeviceStream stream = target.open();
        DeviceStream other = target.open()) {
      Tensor packed = other.tensor(BF16, 2, 1, 600, 4, 64);
      Tensor q = packed.select(0, 0).copyFrom(data.q.data);
      Tensor k = packed.select(0, 1).copyFrom(data.k.data);
      Tensor v = other.tensor(BF16, 1, 700, 4, 64).slice(1, 50, 650).copyFrom(data.v.data);
      other.synchronize();
      System.gc();

      AttentionResult result = Attention.full().forward(stream, q, k, v);
      packed.close();
      other.tensor(BF16, packed.shape()).copyFrom(new float[(int) packed.elements()]);

      Comparison.verify(data, result);
    }
  }

  @OnEveryDevice
  void closingACacheAndItsScalesRightAfterALaunchChangesNothing(Target target) {
    Problem problem = Problem.decoding(1, Side.paged(16, 3000, 17)).heads(8, 2);
    Workload data = new Workload(problem.cache(DataType.UINT8, CacheFormat.Per.CHANNEL));
    try (DeviceStream stream = target.open()) {
      AttentionResult result;
      try (DeviceStream owner = target.open()) {
        Rig rig = new Rig(owner, data);
        owner.synchronize();
        result = problem.attention().forward(stream, rig.inputs);
      }
      System.gc();
      stream.tensor(FP32, data.k.data.length / 4).copyFrom(new float[data.k.data.length / 4]);

      Comparison.verify(data, result);
    }
  }

  @OnEveryDevice
  void aLongLivedStreamKeepsNothingOfWhatWasClosed(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, dense(1, 9, 9));
      Attention.full().forward(stream, rig.inputs).close();
      long bytes = stream.allocatedBytes();
      for (int i = 0; i < 20; i++) {
        Attention.full().forward(stream, rig.inputs).close();
        Attention.full().prepare(stream, rig.inputs, rig.result).close();
      }
      WeakReference<?> owned = closedStorage(stream.tensor(FP32, 4));
      WeakReference<?> borrowed =
          closedStorage(
              stream.wrap(ByteBuffer.allocateDirect(4).order(ByteOrder.LITTLE_ENDIAN), FP32, 1));
      System.gc();

      assertThat(stream.allocatedBytes()).isEqualTo(bytes);
      assertThat(owned.get()).isNull();
      assertThat(borrowed.get()).isNull();
    }
  }

  @OnEveryDevice
  void nothingCountsAgainstJavaCpp(Target target) {
    long before = Pointer.totalCount();
    try (DeviceStream stream = target.open()) {
      Tensor x = stream.tensor(BF16, 1, 4, 1, 8).copyFrom(counting(32));
      AttentionResult result = Attention.full().forward(stream, x, x, x);
      Attention.full().prepare(stream, AttentionInputs.of(x, x, x), result).run();
      result.output().toFloatArray();
      assertThat(Pointer.totalCount()).isLessThanOrEqualTo(before);
    }
  }

  @OnEveryDevice
  void aPreparedCallOutlivesCollectionsAndAllocatesNothing(Target target) {
    ThreadMXBean threads = (ThreadMXBean) ManagementFactory.getThreadMXBean();
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, dense(1, 1, 3));
      rig.call.run();
      System.gc();
      rig.poison();

      int runs = 500;
      long before = threads.getCurrentThreadAllocatedBytes();
      for (int i = 0; i < runs; i++) {
        rig.call.run();
      }
      long allocated = threads.getCurrentThreadAllocatedBytes() - before;

      // An object takes at least 16 bytes, and the JIT's first steps may take a few of their own.
      assertThat(allocated).isLessThan(8L * runs);
      rig.verify();
    }
  }

  private static WeakReference<?> closedStorage(Tensor tensor) {
    tensor.close();
    return new WeakReference<>(Internals.storageOf(tensor));
  }
}
