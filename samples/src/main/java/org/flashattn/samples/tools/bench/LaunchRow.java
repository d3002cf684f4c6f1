package org.flashattn.samples.tools.bench;

import com.sun.management.ThreadMXBean;
import java.lang.management.ManagementFactory;
import java.util.ArrayList;
import java.util.List;
import org.flashattn.DataType;
import org.flashattn.PreparedCall;
import org.flashattn.samples.check.Shape;
import org.flashattn.samples.cli.Text;

/** What a prepared call costs the calling thread, beside the launch of an empty kernel. */
final class LaunchRow {
  /** Far fewer than the driver's queue holds, so that no launch waits for the GPU. */
  private static final int CALLS_PER_BATCH = 100;

  /** Enough calls for the JIT compiler to finish with both paths. */
  private static final int WARM_UP_BATCHES = 200;

  private static final int BATCHES_PER_ROUND = 51;

  private final ThreadMXBean threads = (ThreadMXBean) ManagementFactory.getThreadMXBean();
  private final Trial trial;
  private final Series prepared;
  private final Series bare;

  LaunchRow(Trial trial, Runnable preparedCall, Runnable bareLaunch) {
    this.trial = trial;
    prepared = new Series(preparedCall);
    bare = new Series(bareLaunch);
    runBatches(WARM_UP_BATCHES);
    prepared.clear();
    bare.clear();
  }

  static Row.Setup setup(Words words) {
    Shape shape = words.shape();
    return trial -> {
      Layer layer = Layer.of(trial.activations(shape, DataType.BF16));
      PreparedCall call = layer.prepare();
      trial.check(List.of(call), layer::largestError);
      EmptyKernel kernel = new EmptyKernel(trial.stream());
      trial.onClose(kernel::close);
      return new LaunchRow(trial, call::run, kernel::launch)::round;
    };
  }

  /** Runs more batches. The figures are those of all rounds so far. */
  double round() {
    runBatches(BATCHES_PER_ROUND);
    double extra = prepared.micros() - bare.micros();
    trial.note("call_us", prepared.micros());
    trial.note("bare_launch_us", bare.micros());
    trial.note("extra_us", extra);
    trial.note("heap_bytes_per_call", prepared.heapBytesPerCall());
    trial.remark(
        Text.format(
            "host time: %+.2f us over a bare launch of %.2f us, %.2f heap bytes a call",
            extra, bare.micros(), prepared.heapBytesPerCall()));
    return prepared.micros() / 1000;
  }

  private void runBatches(int count) {
    for (int i = 0; i < count; i++) {
      prepared.runBatch();
      bare.runBatch();
    }
  }

  /** The batches of one kind of call. */
  private final class Series {
    private final Runnable call;
    private final List<Long> batchNanos = new ArrayList<>();
    private long heapBytes;

    Series(Runnable call) {
      this.call = call;
    }

    void runBatch() {
      long heapBefore = threads.getCurrentThreadAllocatedBytes();
      long start = System.nanoTime();
      for (int i = 0; i < CALLS_PER_BATCH; i++) {
        call.run();
      }
      long nanos = System.nanoTime() - start;
      heapBytes += threads.getCurrentThreadAllocatedBytes() - heapBefore;
      batchNanos.add(nanos);
      trial.stream().synchronize();
    }

    void clear() {
      batchNanos.clear();
      heapBytes = 0;
    }

    double micros() {
      double[] nanos = batchNanos.stream().mapToDouble(Long::doubleValue).toArray();
      return Runner.median(nanos) / CALLS_PER_BATCH / 1000;
    }

    double heapBytesPerCall() {
      return (double) heapBytes / batchNanos.size() / CALLS_PER_BATCH;
    }
  }
}
