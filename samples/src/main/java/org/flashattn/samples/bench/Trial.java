package org.flashattn.samples.bench;

import java.util.ArrayDeque;
import java.util.Deque;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.function.DoubleSupplier;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.samples.layer.Layer;
import org.flashattn.samples.layer.LayerShape;
import org.flashattn.samples.layer.RandomPool;

/** One row's run: its stream, what it must release, and what it finds besides the time. */
final class Trial implements AutoCloseable {
  private static final int CALLS_PER_GRAPH = 4;
  private static final long CPU_ROUND_NANOS = 400_000_000;

  private final DeviceStream stream;
  private final RandomPool numbers;
  private final Deque<Runnable> releases = new ArrayDeque<>();
  private final Map<String, Object> figures = new LinkedHashMap<>();
  private double flops;
  private String remark = "";

  Trial(Device device, RandomPool numbers) {
    this.stream = device.newStream();
    this.numbers = numbers;
  }

  DeviceStream stream() {
    return stream;
  }

  Layer randomLayer(LayerShape shape, DataType type) {
    return Layer.random(stream, shape, type, numbers);
  }

  /** Runs a layer's call once, and throws unless the result is right. */
  void check(Layer layer, PreparedCall call) {
    call.run();
    note("kernel", call.plan().kernel());
    note("error", layer.check());
    call.plan().fallbackReason().ifPresent(reason -> remark = "not tuned: " + reason);
  }

  /** Checks a layer, and returns the usual timer for it. */
  DoubleSupplier forward(Layer layer) {
    PreparedCall call = layer.prepare();
    check(layer, call);
    return timer(call, layer.shape().flops(), CALLS_PER_GRAPH);
  }

  /** Returns the device's timer for a call that does {@code work} floating-point operations. */
  DoubleSupplier timer(PreparedCall call, double work, int callsPerGraph) {
    flops = work;
    if (stream.device().isCpu()) {
      return () -> fastestMillis(call);
    }
    GraphTimer timer = new GraphTimer(stream);
    onClose(timer::close);
    timer.capture(call::run, callsPerGraph);
    return timer::round;
  }

  private static double fastestMillis(PreparedCall call) {
    long now = System.nanoTime();
    long end = now + CPU_ROUND_NANOS;
    long fastest = Long.MAX_VALUE;
    while (now - end < 0) {
      long start = now;
      call.run();
      now = System.nanoTime();
      fastest = Math.min(fastest, now - start);
    }
    return fastest / 1e6;
  }

  /** Adds a field to the row's JSON. */
  void note(String field, Object value) {
    figures.put(field, value);
  }

  /** Sets the words at the end of the row's line in the table. */
  void remark(String text) {
    remark = text;
  }

  void onClose(Runnable release) {
    releases.push(release);
  }

  Result result(Row row, double millis) {
    return new Result(row.name(), millis, flops, figures, remark);
  }

  @Override
  public void close() {
    try (stream) {
      releases.forEach(Runnable::run);
    }
  }
}
