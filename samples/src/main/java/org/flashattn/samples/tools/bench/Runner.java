package org.flashattn.samples.tools.bench;

import java.io.IOException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.DoubleSupplier;
import java.util.function.ToDoubleFunction;
import org.flashattn.Device;
import org.flashattn.samples.examples.RandomTensors;

/** Takes rows through their rounds. A row that fails is reported, and the others go on. */
final class Runner {
  private static final int CPU_ROUNDS = 5;
  private static final int GPU_ROUNDS = 3;

  private final Device device;
  private final RandomTensors numbers;
  private final Report report;

  Runner(Device device, RandomTensors numbers, Report report) {
    this.device = device;
    this.numbers = numbers;
    this.report = report;
  }

  void run(List<Row> rows) throws IOException {
    if (device.isCpu()) {
      // Other work on the machine only ever adds time, and comes in bursts.
      interleave(rows, CPU_ROUNDS, times -> Arrays.stream(times).min().orElseThrow());
    } else {
      for (Row row : rows) {
        interleave(List.of(row), GPU_ROUNDS, Runner::median);
      }
    }
  }

  private void interleave(List<Row> rows, int rounds, ToDoubleFunction<double[]> summary)
      throws IOException {
    List<Entrant> entrants = new ArrayList<>();
    for (Row row : rows) {
      entrants.add(new Entrant(row, rounds));
    }
    for (int round = 0; round < rounds; round++) {
      if (rows.size() > 1) {
        report.progress(round + 1, rounds);
      }
      for (Entrant entrant : entrants) {
        entrant.time(round);
      }
    }
    for (Entrant entrant : entrants) {
      entrant.finish(summary);
    }
  }

  static double median(double[] values) {
    double[] sorted = values.clone();
    Arrays.sort(sorted);
    return (sorted[(sorted.length - 1) / 2] + sorted[sorted.length / 2]) / 2;
  }

  /** A row in progress, which keeps its first failure. */
  private final class Entrant {
    private final Row row;
    private final double[] times;
    private Trial trial;
    private DoubleSupplier timer;
    private Exception failure;

    Entrant(Row row, int rounds) {
      this.row = row;
      this.times = new double[rounds];
    }

    void time(int round) {
      if (failure != null) {
        return;
      }
      try {
        if (round == 0) {
          trial = new Trial(row.backend().map(device::withBackend).orElse(device), numbers);
          timer = row.setup().start(trial);
        }
        times[round] = timer.getAsDouble();
        trial.stream().synchronize();
      } catch (RuntimeException e) {
        failure = e;
      }
    }

    void finish(ToDoubleFunction<double[]> summary) throws IOException {
      try {
        if (trial != null) {
          trial.close();
        }
      } catch (RuntimeException e) {
        failure = failure == null ? e : failure;
      }
      if (failure == null) {
        report.add(row, summary.applyAsDouble(times), trial);
      } else {
        report.fail(row, failure);
      }
    }
  }
}
