package org.flashattn.samples;

import static org.assertj.core.api.Assertions.assertThat;

import com.google.gson.JsonArray;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import org.flashattn.Backend;
import org.flashattn.Cpu;
import org.flashattn.Device;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.MethodSource;
import org.junit.jupiter.params.provider.ValueSource;

class MainTest {
  @ParameterizedTest
  @ValueSource(strings = {"demo", "info", "replay", "bench", "batching", "generate", "latent"})
  void describesEachCommand(String command) {
    assertThat(Run.of("--help").out()).contains(command);
    Run run = Run.of(command, "--help");
    run.assertSucceeded();
    assertThat(run.out()).contains("Usage:", "flashattn " + command);
  }

  @ParameterizedTest
  @CsvSource({
    "dmeo, 2, dmeo",
    "replay file, 2, --out",
    "demo --tokens 0, 2, --tokens is 0",
    "demo --backend sm1, 2, sm1",
    "demo --device cpu --backend sm80, 1, SM80",
    "demo --device tpu, 1, tpu",
    "demo --device cuda:99, 1, cuda:99",
    "demo --threads -1, 1, threads",
    "bench no(row, 1, no row matches",
    "bench --device cpu ragged, 1, need a GPU",
    "bench --recorded no-such-file, 1, no such file"
  })
  void reportsAMistakeInOneLine(String commandLine, int status, String cause) {
    Run.of((Object[]) commandLine.split(" ", -1)).assertFailed(status, cause);
  }

  @Test
  void infoExplainsEveryBackEnd() {
    String out = Run.of("info").out();
    assertThat(out).contains(Cpu.instructionSet(), Device.best().name());
    for (Backend backend : Backend.values()) {
      assertThat(out).contains(backend.unavailableReason().orElse(" available"));
    }
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void demoRuns(Device device) {
    Run run = Run.of("demo", "--device", device, "--backend", device.backend(), "--tokens", 64);
    run.assertSucceeded();
    assertThat(run.out())
        .contains(device.name(), "Kernel", "fp64", "FLOP/s", "256.0 KiB of scores");
  }

  @ParameterizedTest
  @CsvSource({
    "forward, 21",
    "cpu-forward, 6",
    "decode, 5",
    "decode-8bit, 8",
    "backward, 21",
    "cpu-backward, 6",
    "bias-dropout, 2",
    "deterministic, 1",
    "sm80-backward, 21",
    "sm80 mla, 8",
    "latent-memory, 2",
    "latent-sparse, 2",
    "^mla, 10",
    "b64 s512 h12/12, 8",
    "'^fwd b(32|64) .*d(32|256)', 3"
  })
  void benchFiltersRows(String filter, int rows) {
    assertThat(Run.of("bench", "--list", filter).out()).hasLineCount(rows);
  }

  @ParameterizedTest
  @CsvSource({"fwd, 4", "bwd, 10"})
  void benchWritesJson(String direction, long flopsPerTerm, @TempDir Path folder)
      throws IOException {
    Path json = folder.resolve("ours.json");
    String name = "cpu " + direction + " b8 s256 h12/12 d32 full fp32";
    Run.of("bench", "--device", "cpu", "--json", json, name).assertSucceeded();
    JsonArray rows =
        JsonParser.parseString(Files.readString(json)).getAsJsonObject().getAsJsonArray("rows");
    assertThat(rows).hasSize(1);
    JsonObject row = rows.get(0).getAsJsonObject();
    assertThat(row.get("name").getAsString()).isEqualTo(name);
    assertThat(row.get("ms").getAsDouble()).isPositive();
    assertThat(row.get("flops").getAsLong()).isEqualTo(flopsPerTerm * 8 * 12 * 256 * 256 * 32);
  }
}
