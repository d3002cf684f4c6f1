package org.flashattn.runtime;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.function.BiConsumer;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.Cpu;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Internals;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Comparison;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Threads;
import org.flashattn.fixtures.Workload;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.EnabledForJreRange;
import org.junit.jupiter.api.condition.JRE;

/** Several threads, and several calls in flight. */
@Tag("kernels")
class ConcurrencyTest {
  @OnEveryDevice
  void threadsShareAStreamOrHaveTheirOwn(Target target) throws Exception {
    try (DeviceStream shared = target.open()) {
      List<Runnable> callers = new ArrayList<>();
      for (int i = 0; i < 6; i++) {
        boolean shares = i % 2 == 0;
        Workload data = new Workload(dense(1, 60 + 30 * i, 200).size(32 + 20 * i).causal());
        callers.add(
            () -> {
              try (DeviceStream own = target.device().newStream()) {
                DeviceStream stream = shares ? shared : own;
                Rig rig = new Rig(stream, data);
                for (int round = 0; round < 4; round++) {
                  try (AttentionResult result = Attention.causal().forward(stream, rig.inputs)) {
                    rig.runAndVerify();
                    Comparison.verify(data, result);
                  }
                }
              }
            });
      }
      Threads.together(callers);
    }
  }

  @OnEveryDevice
  void aFreshThreadOfAPoolMayCall(Target target) throws Exception {
    callFrom(Executors.newCachedThreadPool(), target);
  }

  @OnEveryDevice
  @EnabledForJreRange(min = JRE.JAVA_21, disabledReason = "virtual threads came with Java 21")
  void aVirtualThreadMayCall(Target target) throws Exception {
    Object executor = Executors.class.getMethod("newVirtualThreadPerTaskExecutor").invoke(null);
    callFrom((ExecutorService) executor, target);
  }

  /** Allocates, launches, copies and frees on threads other than the one that made the stream. */
  private static void callFrom(ExecutorService executor, Target target) throws Exception {
    try (DeviceStream stream = target.open()) {
      Rig rig = executor.submit(() -> new Rig(stream, dense(1, 70, 90))).get();
      executor.submit(rig.call::run).get();
      executor.submit(rig::verify).get();
      executor.submit(stream::close).get();
    } finally {
      executor.shutdown();
    }
  }

  @OnEveryDevice
  void lengthsWrittenBehindALongKernelReachTheirOwnCalls(Target target) throws Exception {
    try (DeviceStream stream = target.open()) {
      Rig slow = new Rig(stream, dense(1, 2000, 2000).type(DataType.FP32).size(32));
      for (Problem problem :
          List.of(
              new Problem(Side.dense(2, 20), padded(0, 300, 300)),
              Problem.decoding(1, Side.paged(16, 300, 300)))) {
        Rig rig = new Rig(stream, problem);
        Threads.together(
            List.of(
                () -> queueTwo(stream, slow, rig, new int[][] {{300, 1}, {17, 250}}),
                () -> queueTwo(stream, slow, rig, new int[][] {{64, 0}, {129, 300}})));
      }
    }
  }

  @OnEveryDevice
  void closingATensorThatAnotherStreamIsUsing(Target target) throws Exception {
    race(target, (stream, keys) -> keys.close());
  }

  @OnEveryDevice
  void closingTheStreamOfATensorThatAnotherStreamIsUsing(Target target) throws Exception {
    race(target, (stream, keys) -> Internals.streamOf(keys).close());
  }

  @OnEveryDevice
  void closingAStreamThatIsInUse(Target target) throws Exception {
    race(target, (stream, keys) -> stream.close());
  }

  @Test
  void theCpuGivesTheRightResultWithAnyNumberOfThreads() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      Workload data = new Workload(dense(2, 200, 200).heads(3, 1).causal());
      Cpu.setThreads(1);
      Rig preparedForOne = new Rig(stream, data);
      for (int threads : new int[] {1, 2, 3, 17}) {
        Cpu.setThreads(threads);
        assertThat(Cpu.threads()).isEqualTo(threads);
        new Rig(stream, data).runAndVerify();
        preparedForOne.poison();
        preparedForOne.runAndVerify();
      }
    } finally {
      Cpu.setThreads(0);
    }
  }

  /**
   * Queues calls that differ in the contents of one tensor, then compares each with itself alone.
   */
  private static void queueTwo(DeviceStream stream, Rig slow, Rig rig, int[][] choices) {
    Tensor lengths = stream.tensor(DataType.INT32, 2);
    AttentionInputs inputs = rig.inputs.keyLengths(lengths);
    List<Tensor> outputs = new ArrayList<>();
    List<PreparedCall> calls = new ArrayList<>();
    for (int i = 0; i < choices.length; i++) {
      outputs.add(stream.tensor(BF16, rig.q.shape()));
      calls.add(Attention.full().prepare(stream, inputs, AttentionResult.of(outputs.get(i))));
    }
    slow.call.run();
    for (int i = 0; i < choices.length; i++) {
      lengths.copyFrom(choices[i]);
      calls.get(i).run();
    }
    for (int i = 0; i < choices.length; i++) {
      float[] queued = outputs.get(i).toFloatArray();
      AttentionResult alone =
          Attention.full().forward(stream, inputs.keyLengths(Rig.ints(stream, choices[i])));
      assertArrayEquals(alone.output().toFloatArray(), queued, "call " + i);
    }
  }

  /**
   * Closes something while another thread runs a call over and over, which has to end in an
   * exception. The keys are large enough that freeing unmaps them, so a late read would crash.
   */
  private static void race(Target target, BiConsumer<DeviceStream, Tensor> close) throws Exception {
    Workload data = new Workload(dense(1, 64, 500));
    for (int round = 0; round < 8; round++) {
      try (DeviceStream stream = target.open();
          DeviceStream other = target.open()) {
        Tensor keys = other.tensor(BF16, 1, 1 << 18, 2, 64);
        Tensor k = keys.slice(1, 0, 500).copyFrom(data.k.data);
        other.synchronize();
        Rig rig = new Rig(stream, data);
        PreparedCall call =
            Attention.full().prepare(stream, AttentionInputs.of(rig.q, k, rig.v), rig.result);
        Threads.closeWhileRunning(call, () -> close.accept(stream, keys), "closed");
        if (stream.allocatedBytes() > 0) {
          rig.verify();
        }
      }
    }
  }
}
