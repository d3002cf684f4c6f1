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
import org.flashattn.Tensor;
import org.flashattn.samples.check.Activations;
import org.flashattn.samples.check.Shape;
import org.flashattn.samples.examples.Graph;
import org.flashattn.samples.examples.RandomTensors;

/** One row's run: its stream, what it must release, and what it finds besides the time. */
final class Trial implements AutoCloseable {
  static final int CALLS_PER_GRAPH = 4;

  /** For a call whose peers are not captured in a graph either. */
  static final int NO_GRAPH = 0;

  private static final long CPU_ROUND_NANOS = 400_000_000;

  private final DeviceStream stream;
  private final RandomTensors numbers;
  private final Deque<Runnable> releases = new ArrayDeque<>();
  private final Map<String, Object> figures = new LinkedHashMap<>();
  private Work work = Work.NONE;
  private String remark = "";

  Trial(Device device, RandomTensors numbers) {
    this.stream = device.newStream();
    this.numbers = numbers;
  }

  DeviceStream stream() {
    return stream;
  }

  Tensor random(DataType type, long... shape) {
    return numbers.fill(stream.tensor(type, shape));
  }

  Activations activations(Shape shape, DataType type) {
    return Activations.allocate(stream, shape, type).fill(numbers);
  }

  /** Runs calls once, and then their check, which returns an error or throws if it is too large. */
  void check(List<PreparedCall> calls, DoubleSupplier error) {
    calls.forEach(PreparedCall::run);
    stream.synchronize();
    note("kernel", calls.stream().map(call -> call.plan().kernel()).collect(joining(" + ")));
    note("error", error.getAsDouble());
    for (PreparedCall call : calls) {
      call.plan().fallbackReason().ifPresent(reason -> remark("not tuned: " + reason));
    }
  }

  /** Checks a call, and returns the usual timer for it. */
  DoubleSupplier checkAndTime(PreparedCall call, DoubleSupplier error, Work workOfOne) {
    return checkAndTime(call, error, workOfOne, CALLS_PER_GRAPH);
  }

  DoubleSupplier checkAndTime(
      PreparedCall call, DoubleSupplier error, Work workOfOne, int callsPerGraph) {
    check(List.of(call), error);
    return timer(List.of(List.of(call)), workOfOne, callsPerGraph);
  }

  /**
   * Returns the device's timer for steps that take turns. Each is some calls, and the same work.
   */
  DoubleSupplier timer(List<List<PreparedCall>> steps, Work workOfOne, int stepsPerGraph) {
    if (stream.device().isCpu()) {
      return cpuTimer(() -> run(steps, 1), workOfOne);
    }
    work = workOfOne;
    if (stepsPerGraph == NO_GRAPH) {
      return burstTimer(() -> run(steps, 1));
    }
    Graph graph = new Graph(stream, () -> run(steps, stepsPerGraph));
    onClose(graph::close);
    DoubleSupplier timer = burstTimer(graph);
    return () -> timer.getAsDouble() / stepsPerGraph;
  }

  /** Returns the CPU's timer for a step. */
  DoubleSupplier cpuTimer(Runnable step, Work workOfOne) {
    if (!stream.device().isCpu()) {
      throw new IllegalArgumentException("this kind of row is for the CPU; expected 'cpu' in it");
    }
    work = workOfOne;
    return () -> fastestMillis(step);
  }

  /** Returns a GPU's timer for a step that has run once, and may take as long as a second. */
  DoubleSupplier briefTimer(List<PreparedCall> step) {
    try (Graph graph = new Graph(stream, () -> step.forEach(PreparedCall::run));
        BurstTimer timer = new BurstTimer(stream, graph)) {
      double millis = timer.briefly();
      return () -> millis;
    }
  }

  private static void run(List<List<PreparedCall>> steps, int count) {
    for (int i = 0; i < count; i++) {
      steps.get(i % steps.size()).forEach(PreparedCall::run);
    }
  }

  private DoubleSupplier burstTimer(Runnable launch) {
    BurstTimer timer = new BurstTimer(stream, launch);
    onClose(timer::close);
    return timer::round;
  }

  private static double fastestMillis(Runnable step) {
    long now = System.nanoTime();
    long end = now + CPU_ROUND_NANOS;
    long fastest = Long.MAX_VALUE;
    while (now - end < 0) {
      long start = now;
      step.run();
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

  Work work() {
    return work;
  }

  Map<String, Object> figures() {
    return figures;
  }

  String remarks() {
    return remark;
  }

  @Override
  public void close() {
    try (stream) {
      releases.forEach(Runnable::run);
    }
  }
}
