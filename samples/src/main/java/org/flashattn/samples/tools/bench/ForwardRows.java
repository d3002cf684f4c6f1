package org.flashattn.samples.tools.bench;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.samples.layer.LayerShape.dense;
import static org.flashattn.samples.layer.Mask.CAUSAL;
import static org.flashattn.samples.layer.Mask.FULL;

import java.util.ArrayList;
import java.util.List;
import java.util.stream.IntStream;
import org.flashattn.DataType;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.layer.LayerShape;
import org.flashattn.samples.layer.Mask;
import org.flashattn.samples.layer.Scoring;

/** Forward attention on random inputs. benchmarks/peer_rows.py has the same shapes. */
final class ForwardRows {
  /** The tokens in a batch of the grid. */
  static final int TOKENS = 32768;

  /** The channels of all heads together in the grid. */
  static final int WIDTH = 2048;

  /** The shape on which an option's cost is measured. */
  static final LayerShape PROMPT = dense(8, 4096, 16, 16, 128, CAUSAL);

  static final List<LayerShape> CPU_SHAPES =
      List.of(
          dense(1, 2048, 8, 8, 64, CAUSAL),
          dense(1, 2048, 8, 2, 128, CAUSAL),
          dense(8, 256, 12, 12, 32, FULL));

  private ForwardRows() {}

  static List<Row> grid() {
    return gridShapes().stream()
        .map(shape -> Row.gpu("forward", "fwd " + shape.label(), random(shape, BF16)))
        .toList();
  }

  static List<Row> options() {
    List<Row> rows = new ArrayList<>();
    List<Integer> lengths =
        IntStream.range(0, 16).mapToObj(i -> 64 * (1 + 37 * i % 64) - i).toList();
    LayerShape ragged = new LayerShape(lengths, 32, 8, 128, CAUSAL);
    rows.add(Row.gpu("ragged", ragged.label(), random(ragged, BF16)));
    LayerShape window = dense(2, 16384, 16, 16, 128, Mask.sliding(1024));
    rows.add(Row.gpu("window", "fwd window1024 " + window.sizes(), random(window, BF16)));
    rows.add(scored("softcap-alibi", Scoring.SOFTCAP));
    rows.add(scored("softcap-alibi", Scoring.ALIBI));
    LayerShape biased = dense(8, 4096, 16, 16, 128, FULL);
    rows.add(
        Row.gpu(
            "bias-dropout",
            "fwd bias " + biased.label(),
            trial -> trial.forward(trial.biasedLayer(biased, BF16))));
    rows.add(scored("bias-dropout", Scoring.DROPOUT));
    return rows;
  }

  static List<Row> cpu() {
    List<Row> rows = new ArrayList<>();
    for (DataType type : List.of(FP32, BF16)) {
      for (LayerShape shape : CPU_SHAPES) {
        String name = "cpu fwd " + shape.label() + " " + Text.name(type);
        rows.add(Row.cpu("cpu-forward", name, random(shape, type)));
      }
    }
    return rows;
  }

  /** A grid of head sizes and lengths, then a language model's layer and two encoders'. */
  static List<LayerShape> gridShapes() {
    List<LayerShape> shapes = new ArrayList<>();
    for (int headSize : new int[] {64, 128, 256}) {
      int heads = WIDTH / headSize;
      for (Mask mask : List.of(FULL, CAUSAL)) {
        for (int length : new int[] {1024, 4096, 16384}) {
          shapes.add(dense(TOKENS / length, length, heads, heads, headSize, mask));
        }
      }
    }
    shapes.add(dense(1, 8192, 32, 8, 128, CAUSAL));
    shapes.add(dense(64, 512, 12, 12, 64, FULL));
    shapes.add(dense(64, 512, 12, 12, 32, FULL));
    return shapes;
  }

  private static Row scored(String group, Scoring scoring) {
    return Row.gpu(
        group,
        "fwd " + Text.name(scoring) + " " + PROMPT.label(),
        trial -> trial.forward(trial.randomLayer(PROMPT, BF16).with(scoring)));
  }

  private static Row.Setup random(LayerShape shape, DataType type) {
    return trial -> trial.forward(trial.randomLayer(shape, type));
  }
}
