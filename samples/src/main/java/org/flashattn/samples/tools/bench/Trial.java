package org.flashattn.samples.tools.bench;

import static java.util.stream.Collectors.joining;

import java.util.ArrayDeque;
import java.util.Deque;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.DoubleSupplier;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.samples.examples.Graph;
import org.flashattn.samples.layer.BackwardLayer;
import org.flashattn.samples.layer.Layer;
import org.flashattn.samples.layer.LayerShape;
import org.flashattn.samples.layer.PagedLayer;
import org.flashattn.samples.layer.RandomPool;

/** One row's run: its stream, what it must release, and what it finds besides the time. */
final class Trial implements AutoCloseable {
  static final int CALLS_PER_GRAPH = 4;
  private static final long CPU_ROUND_NANOS = 400_000_000;

  private final DeviceStream stream;
  private final RandomPool numbers;
  private final Deque<Runnable> releases = new ArrayDeque<>();
  private final Map<String, Object> figures = new LinkedHashMap<>();
  private Work work = Work.NONE;
  private String remark = "";

  Trial(Device device, RandomPool numbers) {
    this.stream = device.newStream();
    this.numbers = numbers;
  }

  DeviceStream stream() {
    return stream;
  }

  RandomPool numbers() {
    return numbers;
  }

  Layer randomLayer(LayerShape shape, DataType type) {
    return Layer.random(stream, shape, type, numbers);
  }

  Layer biasedLayer(LayerShape shape, DataType type) {
    return randomLayer(shape, type).withBias(numbers);
  }

  BackwardLayer backwardLayer(LayerShape shape, DataType type) {
    return new BackwardLayer(stream, shape, type, numbers);
  }

  PagedLayer pagedLayer(LayerShape shape, int queries, DataType cacheType) {
    return new PagedLayer(stream, shape, queries, cacheType, numbers);
  }

  /** Runs a layer's call once, and then its check, which throws unless the result is right. */
  void check(DoubleSupplier layerCheck, PreparedCall call) {
    check(layerCheck, List.of(call));
  }

  /** As the other, for a layer that takes several calls. */
  void check(DoubleSupplier layerCheck, List<PreparedCall> calls) {
    calls.forEach(PreparedCall::run);
    note("kernel", calls.stream().map(call -> call.plan().kernel()).collect(joining(" + ")));
    note("error", layerCheck.getAsDouble());
    for (PreparedCall call : calls) {
      call.plan().fallbackReason().ifPresent(reason -> remark("not tuned: " + reason));
    }
  }

  /** Checks a layer, and returns the usual timer for it. */
  DoubleSupplier forward(Layer layer) {
    return forward(layer, layer.prepare(), layer::check);
  }

  /** As {@link #forward(Layer)}, with another call on the layer and another check. */
  DoubleSupplier forward(Layer layer, PreparedCall call, DoubleSupplier layerCheck) {
    check(layerCheck, call);
    return timer(List.of(call), Work.flops(layer.shape().flops()), CALLS_PER_GRAPH);
  }

  /** Returns the device's timer for calls that take turns, each doing the same work. */
  DoubleSupplier timer(List<PreparedCall> calls, Work workOfOne, int callsPerGraph) {
    return timerOfSteps(
        calls.stream().<Runnable>map(call -> call::run).toList(), workOfOne, callsPerGraph);
  }

  /** As {@link #timer}, for steps that may each be several calls. */
  DoubleSupplier timerOfSteps(List<Runnable> calls, Work workOfOne, int callsPerGraph) {
    work = workOfOne;
    if (stream.device().isCpu()) {
      return () -> fastestMillis(calls);
    }
    Graph graph =
        new Graph(
            stream,
            () -> {
              for (int i = 0; i < callsPerGraph; i++) {
                calls.get(i % calls.size()).run();
              }
            });
    onClose(graph::close);
    DoubleSupplier timer = burstTimer(graph);
    return () -> timer.getAsDouble() / callsPerGraph;
  }

  /** As {@link #timer}, for a call whose peers are not captured in a graph either. */
  DoubleSupplier timerWithoutGraph(PreparedCall call, Work workOfOne) {
    work = workOfOne;
    return stream.device().isCpu()
        ? () -> fastestMillis(List.of(call::run))
        : burstTimer(call::run);
  }

  /** Returns a GPU's timer for a step that has run once, and may take as long as a second. */
  DoubleSupplier briefTimer(Runnable step) {
    try (Graph graph = new Graph(stream, step);
        BurstTimer timer = new BurstTimer(stream, graph)) {
      double millis = timer.briefly();
      return () -> millis;
    }
  }

  private DoubleSupplier burstTimer(Runnable launch) {
    BurstTimer timer = new BurstTimer(stream, launch);
    onClose(timer::close);
    return timer::round;
  }

  private static double fastestMillis(List<Runnable> calls) {
    long now = System.nanoTime();
    long end = now + CPU_ROUND_NANOS;
    long fastest = Long.MAX_VALUE;
    for (int i = 0; now - end < 0; i++) {
      long start = now;
      calls.get(i % calls.size()).run();
      now = System.nanoTime();
      fastest = Math.min(fastest, now - start);
    }
    return fastest / 1e6;
  }

  /** Adds a field to the row's JSON. */
  void note(String field, Object value) {
    figures.put(field, value);
  }

  /** Adds words to the end of the row's line in the table. */
  void remark(String text) {
    remark = remark.isEmpty() ? text : remark + "; " + text;
  }

  void onClose(Runnable release) {
    releases.push(release);
  }

  Result result(Row row, double millis) {
    return new Result(row.name(), millis, work, figures, remark);
  }

  @Override
  public void close() {
    try (stream) {
      releases.forEach(Runnable::run);
    }
  }
}
