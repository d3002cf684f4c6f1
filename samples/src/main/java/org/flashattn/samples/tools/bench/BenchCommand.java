package org.flashattn.samples.tools.bench;

import java.io.IOException;
import java.io.PrintWriter;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.Callable;
import java.util.function.Predicate;
import org.flashattn.Backend;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.samples.cli.DeviceOptions;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.examples.RandomTensors;
import picocli.CommandLine.Command;
import picocli.CommandLine.ExitCode;
import picocli.CommandLine.Mixin;
import picocli.CommandLine.Model.CommandSpec;
import picocli.CommandLine.Option;
import picocli.CommandLine.Parameters;
import picocli.CommandLine.Spec;

/** Times the library on the rows of benchmarks/rows.txt. */
@Command(
    name = "bench",
    description = {
      "Time the library on the rows of the published figures.",
      "Runs the rows that suit the device, and checks each result before timing it. Timing a GPU"
          + " needs the CUDA 13 runtime."
    },
    footer = {
      "",
      "In a row's name, b is the batch, s the length, h the query/key heads and d the head size."
          + " In mla rows, q is a sequence's queries and top the keys that each one lists."
          + " Rows are bf16 unless named otherwise. Those that start with sm80 run on that back"
          + " end, whichever the GPU would take.",
      "",
      "Examples:",
      "  bench --json ours.json forward backward sm80-forward",
      "  bench 'd128 causal' 's(512|1024) '",
      "  bench --device cpu --threads 2 fp32"
    })
public final class BenchCommand implements Callable<Integer> {
  @Spec private CommandSpec spec;

  @Mixin private DeviceOptions deviceOptions;

  @Option(names = "--json", paramLabel = "FILE", description = "Also write the rows to this file.")
  private Path json;

  @Option(
      names = "--recorded",
      paramLabel = "FILE",
      description =
          "A safetensors file with a model's q, k and v, for the 'recorded' and 'recorded-precision' rows.")
  private Path recorded;

  @Option(names = "--list", description = "List the rows of every device, and time nothing.")
  private boolean list;

  @Parameters(
      paramLabel = "FILTER",
      description =
          "A group, a part of a row's name, or a regular expression. A row runs if any matches.")
  private List<String> filters = new ArrayList<>();

  @Override
  public Integer call() throws IOException {
    PrintWriter out = spec.commandLine().getOut();
    Recording recording = recorded == null ? null : Recording.of(recorded);
    List<Row> matching = RowFilter.select(RowList.read(recording), filters);
    if (list) {
      for (Row row : matching) {
        out.println(Text.format("%-16s %s", row.group(), row.name()));
      }
      return ExitCode.OK;
    }
    if (json != null
        && recorded != null
        && Files.exists(json)
        && Files.isSameFile(json, recorded)) {
      throw new IllegalArgumentException("--json " + json + " would overwrite the --recorded file");
    }
    Device device = deviceOptions.select();
    if (device.backend() == Backend.ROCM) {
      throw new IllegalArgumentException(
          "bench cannot time " + device + "; expected --device cpu or cuda:N");
    }
    List<Row> rows = runnable(matching, device);
    if (!device.isCpu()) {
      useCuda(device);
    }
    Report report = new Report(out, spec.commandLine().getErr(), json, Text.describe(device), rows);
    report.start();
    try (DeviceStream stream = device.newStream()) {
      new Runner(device, new RandomTensors(stream), report).run(rows);
    }
    return report.hasFailures() ? ExitCode.SOFTWARE : ExitCode.OK;
  }

  private List<Row> runnable(List<Row> matching, Device device) {
    List<Row> rows = new ArrayList<>(matching);
    rows.removeIf(row -> row.onCpu() != device.isCpu());
    if (rows.isEmpty()) {
      throw new IllegalArgumentException(
          device.isCpu()
              ? "those rows need a GPU, and the device is the CPU; 'info' lists the devices"
              : "those rows are for the CPU; add --device cpu");
    }
    Predicate<Row> needsFile = row -> Recording.isNeededBy(row.name());
    if (recorded != null && rows.stream().noneMatch(needsFile)) {
      throw new IllegalArgumentException(
          "--recorded is only for the recorded rows, and "
              + (device.isCpu() ? "each needs a GPU" : "no filter matches them"));
    }
    if (recorded == null) {
      skip(rows, needsFile, "a recorded row needs --recorded FILE");
    }
    for (Backend backend :
        rows.stream().flatMap(row -> row.backend().stream()).distinct().toList()) {
      if (backend.unavailableReason().isPresent()) {
        String why = "back end " + Text.name(backend) + " is " + Text.availability(backend);
        skip(rows, row -> row.backend().equals(Optional.of(backend)), why);
      }
    }
    return rows;
  }

  /** Removes rows that cannot run, which is an error if no other is left. */
  private void skip(List<Row> rows, Predicate<Row> which, String why) {
    if (rows.removeIf(which)) {
      if (rows.isEmpty()) {
        throw new IllegalArgumentException(why);
      }
      spec.commandLine().getErr().println("skipped: " + why);
    }
  }

  private static void useCuda(Device device) {
    try {
      CudaRuntime.use(device);
    } catch (LinkageError e) {
      throw new IllegalStateException(
          "timing a GPU needs the CUDA 13 runtime, libcudart.so.13, in /usr/local/cuda/lib64 or on"
              + " LD_LIBRARY_PATH: "
              + Text.reason(e),
          e);
    }
  }
}
