package org.flashattn.samples.tools.bench;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.flashattn.DataType.BF16;

import java.io.IOException;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.Stream;
import org.flashattn.Backend;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.internal.safetensors.FileBuilder;
import org.flashattn.samples.Run;
import org.flashattn.samples.check.Activations;
import org.flashattn.samples.check.Shape;
import org.flashattn.samples.examples.RandomTensors;
import org.flashattn.testkit.Window;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.Arguments;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.MethodSource;

class RowsTest {
  @TempDir Path folder;

  @Test
  void theListedRowsHaveDistinctNames() throws IOException {
    assertThat(RowList.read(null)).extracting(Row::name).isNotEmpty().doesNotHaveDuplicates();
  }

  @ParameterizedTest
  @CsvSource(
      delimiter = ';',
      textBlock =
          """
          fwd b1 s8 h1/1 d8 full                           ; expected GROUP | NAME
          g | forward b1 s8 h1/1 d8 full |                 ; no kind of row is called 'forward'
          g | fwd b1 s8 h1/1 full |                        ; lacks a word of the form 'd
          g | fwd b1 s0 h1/1 d8 full |                     ; lacks a word of the form 's
          g | fwd b1 s8 h1/1 d8 full (softcup) |           ; does not take 'softcup'
          g | bwd rising9 b1 s8 h1/1 d8 full |             ; does not take 'rising9'
          g | fwd prefix4 b1 s8 h1/1 d8 full |             ; does not take 'prefix4'
          g | fwd as-mask kept4 b1 s8 h1/1 d8 causal |     ; does not take 'kept4'
          g | fwd as-ranges grid4 b1 s8 h1/1 d8 full |     ; does not take 'grid4'
          g | fwd as-mask grid3 b1 s8 h1/1 d8 full |       ; a partial line
          g | fwd q4 b1 s8 h1/1 d8 causal |                ; does not take 'q4'
          g | fwd window4 b1 s8 h1/1 d8 full |             ; does not take 'window4'
          g | ragged 3 h1/1 d8 full (s1,2) |               ; lacks a word of the form '2'
          g | step b3 q1,2 s8 h1/1 d8 full paged1 |        ; '1,2' has 2 numbers
          g | step b2 q1 s8,to9 h1/1 d8 full paged1 |      ; 'to9' in a list
          g | step b1 q9 s8 h1/1 d8 full paged1 |          ; more queries than keys
          g | step tree b1 q4 s8 h1/1 d8 full paged1 |     ; expected causal
          g | softmax matmul b1 s8 h1/1 d8 causal |        ; expected a full mask
          """)
  void refusesALineThatItCannotFollow(String line, String cause) {
    assertThatIllegalArgumentException()
        .isThrownBy(() -> RowList.parse(line, null))
        .withMessageContainingAll(line, cause);
  }

  @Test
  void aLineWithChoicesIsARowForEachCombination() {
    assertThat(RowList.expand("b{1,2} s8 h{1/1,4/2}"))
        .containsExactly("b1 s8 h1/1", "b1 s8 h4/2", "b2 s8 h1/1", "b2 s8 h4/2");
  }

  static Stream<Arguments> smallRows() {
    Map<String, Work> rows = new LinkedHashMap<>();
    Work causal = Work.flops(2 * 2 * 4 * 600 * 600 * 64);
    for (String kind :
        List.of(
            "fwd",
            "fwd fp16",
            "fwd softcap alibi",
            "fwd bias mask",
            "fwd bias-fp32",
            "fwd as-mask prepared",
            "fwd rising200 fp16",
            "fwd offset2000",
            "fwd paged1",
            "fwd paged16 e4m3",
            "fwd paged16 e4m3 fp16",
            "fwd paged16 uint8",
            "fwd paged16 uint4 fp16",
            "fwd moba block64 top3",
            "fwd shared block64 top1")) {
      rows.put(kind + " b2 s600 h4/2 d64 causal", causal);
    }
    for (String option :
        List.of("deterministic", "dropout", "bias bias-gradient", "as-bias bias-gradient")) {
      rows.put("bwd " + option + " b2 s600 h4/2 d64 causal", Work.flops(2.5 * causal.amount()));
    }
    Map.of(
            "as-mask kept64,20 b2 s64 full", 64 * 84,
            "as-bias kept64,20 b2 s64 full", 64 * 84,
            "as-ranges kept64,20 b2 s64 full", 64 * 84,
            "as-ranges prefix16 b2 s64 full", 2 * (64 * 65 / 2 + 15 * 16 / 2),
            "as-mask grid32 reach1 b1 s1024 full", 94 * 94,
            "as-mask prepared b3 s6,90,32 causal", (36 + 8100 + 1024) / 2,
            "as-ranges b3 s6,90,32 causal", (36 + 8100 + 1024) / 2)
        .forEach(
            (words, scores) -> {
              rows.put("fwd h2/1 d64 " + words, Work.flops(4 * 2 * 64 * scores));
              rows.put("bwd h2/1 d64 " + words, Work.flops(10 * 2 * 64 * scores));
            });
    rows.put("fwd b2 q100 s7 h2/2 d64 full", Work.flops(4 * 2 * 2 * 100 * 7 * 64));
    rows.put("ragged 3 h4/1 d64 full (s5,90,33)", Work.flops(4 * 4 * (25 + 8100 + 1089) * 64));
    rows.put("fwd window9 b2 s70 h2/2 d64 causal", Work.flops(4 * 2 * 2 * (70 * 9 - 36) * 64));
    rows.put("fwd blocks64 keep1in2 b2 s256 h2/2 d64 full", Work.flops(2 * 2 * 2 * 256 * 256 * 64));
    Map.of("", 256, "e4m3", 128, "uint8", 128, "uint4", 64, "shared block64 top1", 256)
        .forEach(
            (kind, bytes) ->
                rows.put(
                    "decode " + kind + " b3 s700 h4/2 d64 causal paged16",
                    Work.bytes(4200L * bytes)));
    Map.of(
            "b3 q9 s700 tree",
            2100,
            "b3 q9 s700 tree-mask",
            2100,
            "b3 q20,1x2 s700 tree",
            2100,
            "b3 q5x3 s700,100to200x2 softcap",
            700 + 100 + 141,
            "b6 q1 s700 prefix640",
            640 + 6 * 60,
            "b6 q2 s700 prefix650 unhinted",
            640 + 6 * 60)
        .forEach(
            (kind, keys) ->
                rows.put("step " + kind + " h4/2 d64 causal paged16", Work.bytes(512L * keys)));
    rows.put("step b1 q100 s700 h4/2 d64 causal paged1", Work.flops(4 * 4 * 50 * 1301 * 64));
    rows.put("mla b3 s700 h4 q2 paged64", Work.bytes(2100 * 1152));
    rows.put("mla mla656 b3 s700 h4 q2 paged64", Work.bytes(2100 * 656));
    rows.put("mla e4m3 b2 s70 h64 q1 paged64", Work.flops(2 * 140 * 64 * 1088));
    rows.put(
        "mla sparse decode b3 s700 h4 q2 top50 paged64 mla656", Work.flops(2 * 6 * 4 * 50 * 1088));
    rows.put("mla sparse prefill q9 s1500 h4 top50 b1", Work.flops(2 * 9 * 4 * 50 * 1088));
    rows.put("softmax 9x1001", Work.bytes(4 * 9 * 1001));
    rows.put("softmax matmul b2 s40 h3/3 d16 full", Work.bytes(2 * 2 * 3 * 40 * 40));
    return Device.all().stream()
        .filter(device -> device.backend() != Backend.ROCM) // bench has no timer for it.
        .flatMap(
            device -> rows.keySet().stream().map(row -> Arguments.of(device, row, rows.get(row))));
  }

  @ParameterizedTest
  @MethodSource
  void smallRows(Device device, String name, Work work) {
    try (DeviceStream stream = device.newStream();
        Trial trial = new Trial(device, new RandomTensors(stream))) {
      RowList.parse("small | " + name + " |", null).setup().start(trial);
      assertThat(trial.work()).isEqualTo(work);
      assertThat((double) trial.figures().get("error")).isPositive().isLessThan(0x1p-7);
    }
  }

  @ParameterizedTest
  @CsvSource({
    "append b2 s9 h4/2 d24 causal, 6912",
    "append b2 s9 h4/2 d24 causal e4m3, 6912",
    "append b2 s9 h4/2 d24 causal uint4, 6912",
    "softmax transposed 30x200, 24000",
    "copy 30x200 fp32, 48000",
    "copy transposed 30x200, 24000"
  })
  void smallRowsOfTheSweep(String name, long bytes) {
    try (DeviceStream stream = Device.cpu().newStream();
        Trial trial = new Trial(Device.cpu(), new RandomTensors(stream))) {
      RowList.parse("small | cpu " + name + " |", null).setup().start(trial);
      assertThat(trial.work()).isEqualTo(Work.bytes(bytes));
    }
  }

  @Test
  void aFailingRowLeavesTheOthers() throws IOException {
    AtomicInteger time = new AtomicInteger(10);
    Row.Setup broken =
        trial -> {
          throw new IllegalStateException("no luck");
        };
    List<Row> rows =
        List.of(
            new Row("", "bad", true, Optional.empty(), broken),
            new Row("", "good", true, Optional.empty(), trial -> time::getAndIncrement));
    Path json = folder.resolve("rows.json");
    PrintWriter ignored = new PrintWriter(new StringWriter());
    Report report = new Report(ignored, ignored, json, "chip", rows);
    try (DeviceStream stream = Device.cpu().newStream()) {
      new Runner(Device.cpu(), new RandomTensors(stream), report).run(rows);
    }
    assertThat(report.hasFailures()).isTrue();
    assertThat(Files.readString(json))
        .isEqualToIgnoringWhitespace(
            """
            {"device": "chip", "rows": [{"name": "good", "ms": 10.0}],
             "failed": [{"name": "bad", "reason": "no luck"}]}
            """);
  }

  @Test
  void eachPagedPromptHasAGroupOfItsOwn() throws IOException {
    assertThat(RowFilter.select(RowList.read(null), List.of("paged-prompt")))
        .extracting(Row::name)
        .containsExactly("fwd paged16 b8 s4096 h16/16 d128 causal");
    assertThat(RowFilter.select(RowList.read(null), List.of("quantised-prompt")))
        .extracting(Row::name)
        .containsExactly("fwd paged16 e4m3 b8 s4096 h16/16 d128 causal");
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void aRecordingThatNoRowWouldUseIsRefused(Device device) throws IOException {
    Run run =
        Run.of("bench", "--device", device, "--recorded", recording(), "decode", "cpu-decode");
    if (device.backend() == Backend.ROCM) {
      run.assertFailed(1, "cannot time " + device);
    } else {
      run.assertFailed(1, "--recorded", device.isCpu() ? "needs a GPU" : "no filter matches");
    }
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void aRecordingIsRepeatedOverBatchAndHeads(Device device) throws IOException {
    Recording recording = Recording.of(recording());
    assertThat(RowFilter.select(RowList.read(recording), List.of("recorded")))
        .extracting(Row::name)
        .containsExactly("fwd recorded b16384 s2 h2048/1024 d1 causal");
    try (DeviceStream stream = device.newStream()) {
      Activations x = recording.load(stream, Shape.dense(2, 2, 4, 2, 1, Window.CAUSAL), BF16);
      assertThat(x.q().select(0, 1).toFloatArray()).containsExactly(1, 2, 1, 2, 3, 4, 3, 4);
      assertThat(x.v().toFloatArray()).containsExactly(7, 7, 8, 8, 7, 7, 8, 8);
    }
  }

  private Path recording() throws IOException {
    return new FileBuilder()
        .floats("q", new float[] {1, 2, 3, 4}, 1, 2, 2, 1)
        .floats("k", new float[] {5, 6}, 1, 2, 1, 1)
        .floats("v", new float[] {7, 8}, 1, 2, 1, 1)
        .save(folder.resolve("recording"));
  }
}
