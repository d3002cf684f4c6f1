package org.flashattn.samples.tools.bench;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;

import java.io.IOException;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.concurrent.atomic.AtomicInteger;
import org.flashattn.Backend;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.samples.Run;
import org.flashattn.samples.layer.Layer;
import org.flashattn.samples.layer.LayerShape;
import org.flashattn.samples.layer.Mask;
import org.flashattn.samples.layer.PagedLayer;
import org.flashattn.samples.layer.RandomPool;
import org.flashattn.samples.layer.SoftmaxLayer;
import org.flashattn.samples.layer.SparseLayer;
import org.flashattn.samples.layer.Sparsity;
import org.flashattn.samples.safetensors.FileBuilder;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

class RowsTest {
  @TempDir Path folder;

  @Test
  void aFailingRowLeavesTheOthers() throws IOException {
    AtomicInteger time = new AtomicInteger(10);
    Row.Setup broken =
        trial -> {
          throw new IllegalStateException("no luck");
        };
    List<Row> rows =
        List.of(Row.cpu("", "bad", broken), Row.cpu("", "good", trial -> time::getAndIncrement));
    Path json = folder.resolve("rows.json");
    PrintWriter ignored = new PrintWriter(new StringWriter());
    Report report = new Report(ignored, ignored, json, "chip", rows);
    try (RandomPool numbers = new RandomPool(Device.cpu())) {
      new Runner(Device.cpu(), numbers, report).run(rows);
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
  void eachPagedPromptHasAGroupOfItsOwn() {
    assertThat(RowFilter.select(CacheRows.gpu(), List.of("paged-prompt")))
        .extracting(Row::name)
        .containsExactly("fwd paged16 b8 s4096 h16/16 d128 causal");
    assertThat(RowFilter.select(CacheRows.gpu(), List.of("quantised-prompt")))
        .extracting(Row::name)
        .containsExactly("fwd paged16 e4m3 b8 s4096 h16/16 d128 causal");
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void aRecordingThatNoRowWouldUseIsRefused(Device device) throws IOException {
    float[] numbers = new float[64];
    Path file =
        new FileBuilder()
            .floats("q", numbers, 1, 1, 1, 64)
            .floats("k", numbers, 1, 1, 1, 64)
            .floats("v", numbers, 1, 1, 1, 64)
            .save(folder.resolve("recording"));
    Run run = Run.of("bench", "--device", device, "--recorded", file, "decode", "cpu-decode");
    if (device.backend() == Backend.ROCM) {
      run.assertFailed(1, "cannot time " + device);
    } else {
      run.assertFailed(1, "--recorded", device.isCpu() ? "needs a GPU" : "no filter matches");
    }
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void softmaxLayersPassTheirChecks(Device device) {
    try (RandomPool numbers = new RandomPool(device);
        DeviceStream stream = device.newStream()) {
      for (SoftmaxLayer layer :
          List.of(
              SoftmaxLayer.rows(stream, 9, 1001, DataType.BF16, numbers),
              SoftmaxLayer.matmul(stream, 2, 40, 3, 16, numbers))) {
        layer.call().run();
        assertThat(layer.check()).isPositive().isLessThan(0x1p-7);
      }
    }
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void sparseLayersPassTheirChecksOnlyWithTheirOwnOutput(Device device) {
    LayerShape causal = LayerShape.dense(2, 600, 4, 2, 64, Mask.CAUSAL);
    Sparsity shared = new Sparsity(/* shared= */ true, 64, 1);
    try (RandomPool numbers = new RandomPool(device);
        DeviceStream stream = device.newStream()) {
      Layer prompt = Layer.random(stream, causal, DataType.BF16, numbers);
      Layer full =
          Layer.random(
              stream, LayerShape.dense(2, 256, 2, 2, 64, Mask.FULL), DataType.BF16, numbers);
      SparseLayer moba = SparseLayer.prompt(prompt, new Sparsity(/* shared= */ false, 64, 3));
      for (SparseLayer layer :
          List.of(
              SparseLayer.masked(full, 64, 2),
              SparseLayer.decoding(
                  new PagedLayer(stream, causal, 1, DataType.BF16, numbers), shared),
              moba,
              SparseLayer.prompt(prompt, shared),
              SparseLayer.dense(prompt))) {
        layer.run();
        assertThat(layer.check()).isPositive().isLessThan(0x1p-7);
      }
      assertThatIllegalStateException()
          .isThrownBy(moba::check)
          .withMessageContaining("wrong result");
    }
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void aRecordingIsRepeatedOverBatchAndHeads(Device device) throws IOException {
    Path file =
        new FileBuilder()
            .floats("q", new float[] {1, 2, 3, 4}, 1, 2, 2, 1)
            .floats("k", new float[] {5, 6}, 1, 2, 1, 1)
            .floats("v", new float[] {7, 8}, 1, 2, 1, 1)
            .save(folder.resolve("recording"));
    try (DeviceStream stream = device.newStream()) {
      Layer layer =
          RecordedRow.load(
              file, LayerShape.dense(2, 2, 4, 2, 1, Mask.CAUSAL), DataType.BF16, stream);
      assertThat(layer.q().select(0, 1).toFloatArray()).containsExactly(1, 2, 1, 2, 3, 4, 3, 4);
      assertThat(layer.v().toFloatArray()).containsExactly(7, 7, 8, 8, 7, 7, 8, 8);
    }
  }
}
