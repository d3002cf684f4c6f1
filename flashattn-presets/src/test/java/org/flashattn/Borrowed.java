package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.FP32;
import static org.flashattn.Expect.closed;

import com.sun.management.ThreadMXBean;
import java.lang.management.ManagementFactory;

/** The uses of a tensor over memory that its lender may free. */
final class Borrowed {
  /** So many floats that freeing unmaps them, and a late read would crash. */
  static final int FLOATS = 1 << 24;

  private final Workload data = new Workload(Problem.dense(1, 64, 500).type(FP32));
  private final DeviceStream stream;
  private final Tensor whole;
  private final Tensor k;
  private final Rig rig;
  private final PreparedCall call;

  /** Keeps a call's keys in a flat tensor. */
  Borrowed(DeviceStream stream, Tensor whole) {
    this.stream = stream;
    this.whole = whole;
    k = whole.slice(0, 0, data.k.data.length).reshape(data.k.shape).copyFrom(data.k.data);
    rig = new Rig(stream, data);
    call = Attention.full().prepare(stream, AttentionInputs.of(rig.q, k, rig.v), rig.result);
  }

  void runAndVerify() {
    rig.poison();
    call.run();
    rig.verify();
  }

  void verifyThatACallAllocatesNothing() {
    Tensor x = whole.slice(0, 0, 8).reshape(1, 1, 1, 8);
    AttentionResult into = AttentionResult.of(stream.tensor(FP32, x.shape()));
    PreparedCall tiny = Attention.full().prepare(stream, AttentionInputs.of(x, x, x), into);
    ThreadMXBean threads = (ThreadMXBean) ManagementFactory.getThreadMXBean();
    int runs = 10_000;
    long before = 0;
    // The first half lets the JVM link and compile method handles.
    for (int i = -runs; i < runs; i++) {
      before = i == 0 ? threads.getCurrentThreadAllocatedBytes() : before;
      tiny.run();
    }
    assertThat(threads.getCurrentThreadAllocatedBytes() - before).isLessThan(runs);
  }

  /** The last call that began has the right result, and every use after it throws. */
  void freeWhileRunning(Runnable free, String cause) throws Exception {
    Threads.closeWhileRunning(call, free, cause);
    rig.verify();
    verifyThatEveryUseThrows(cause);
  }

  void verifyThatEveryUseThrows(String cause) {
    closed(call::run, "k borrows", cause);
    closed(() -> Attention.full().forward(stream, rig.q, rig.k, k), "v borrows", cause);
    closed(k::toFloatArray, cause);
    closed(() -> k.copyFrom(data.k.data), cause);
    closed(() -> rig.k.copyFrom(k), cause);
    closed(() -> k.copyFrom(rig.k), cause);
    closed(() -> whole.slice(0, 0, 1), cause);
    closed(whole::address, cause);
    whole.close();
    rig.runAndVerify();
  }
}
