package org.flashattn.samples.tools.bench;

import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Precision;
import org.flashattn.Tensor;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.layer.Deviation;
import org.flashattn.samples.layer.Layer;
import org.flashattn.samples.layer.LayerShape;
import org.flashattn.samples.layer.Mask;
import org.flashattn.samples.safetensors.SafetensorsReader;

/**
 * A model's own activations, repeated over batch and heads to the size of the other rows. Real
 * logits have a wider range than random ones, which must not slow a kernel down.
 */
final class RecordedRow {
  private static final String GROUP = "recorded";

  /** The recording of the published figures, which names the row when there is no file. */
  private static final LayerShape PUBLISHED = LayerShape.dense(1, 1024, 3, 1, 64, Mask.CAUSAL);

  private RecordedRow() {}

  /** Takes null for a row that can only be listed. */
  static Row of(Path file) {
    LayerShape shape = repeated(file == null ? PUBLISHED : shapeOf(file));
    return Row.gpu(
        GROUP,
        "fwd recorded " + shape.label(),
        trial -> trial.forward(load(file, shape, DataType.BF16, trial.stream())));
  }

  /** Rows that report each precision's error on the recording, however large it is. */
  static List<Row> precisions(Path file) {
    LayerShape one = file == null ? PUBLISHED : shapeOf(file);
    List<Row> rows = new ArrayList<>();
    for (Precision precision : Precision.values()) {
      DataType type = precision == Precision.FP16 ? DataType.FP16 : DataType.BF16;
      String name = "precision-" + Text.name(precision) + " recorded " + repeated(one).label();
      rows.add(
          Row.gpu(
              GROUP + "-precision",
              type == DataType.FP16 ? name + " fp16" : name,
              trial -> {
                Layer layer = load(file, repeated(one), type, trial.stream());
                return trial.forward(
                    layer,
                    layer.prepare(precision),
                    () -> report(trial, layer.deviation(one.queryHeads())));
              }));
    }
    return rows;
  }

  static boolean needsFile(Row row) {
    return row.group().startsWith(GROUP);
  }

  private static double report(Trial trial, Deviation deviation) {
    trial.note("worst_head_error", deviation.worstHead());
    trial.remark(
        Text.format(
            "error %.3f%%, worst head %.3f%%",
            100 * deviation.overall(), 100 * deviation.worstHead()));
    return deviation.overall();
  }

  private static LayerShape shapeOf(Path path) {
    try (SafetensorsReader file = SafetensorsReader.open(path)) {
      List<Long> q = file.tensor("q").shape();
      List<Long> k = file.tensor("k").shape();
      List<Long> v = file.tensor("v").shape();
      if (q.size() != 4
          || k.size() != 4
          || q.contains(0L)
          || k.contains(0L)
          || !q.equals(List.of(1L, k.get(1), q.get(2), k.get(3)))
          || k.get(0) != 1
          || !v.equals(k)) {
        throw new IllegalArgumentException(
            "q, k and v are %s, %s and %s; expected [1, tokens, heads, head size], alike but for"
                    .formatted(q, k, v)
                + " q's heads");
      }
      int[] sizes = q.stream().mapToInt(Math::toIntExact).toArray();
      return LayerShape.dense(
          1, sizes[1], sizes[2], Math.toIntExact(k.get(2)), sizes[3], Mask.CAUSAL);
    } catch (IOException | IllegalArgumentException | ArithmeticException e) {
      throw new IllegalArgumentException("--recorded " + path + ": " + Text.reason(e), e);
    }
  }

  private static LayerShape repeated(LayerShape one) {
    int length = one.lengths().get(0);
    int copies = (int) Math.ceil((double) ForwardRows.WIDTH / one.queryHeads() / one.headSize());
    return LayerShape.dense(
        Math.max(1, ForwardRows.TOKENS / length),
        length,
        copies * one.queryHeads(),
        copies * one.keyHeads(),
        one.headSize(),
        one.mask());
  }

  static Layer load(Path path, LayerShape shape, DataType type, DeviceStream stream)
      throws IOException {
    Layer layer = Layer.allocate(stream, shape, type);
    try (SafetensorsReader file = SafetensorsReader.open(path)) {
      tile(layer.q(), file.load("q", stream));
      tile(layer.k(), file.load("k", stream));
      tile(layer.v(), file.load("v", stream));
    }
    return layer;
  }

  /** Repeats all heads as one block, so that each query head still meets its own keys. */
  private static void tile(Tensor whole, Tensor one) {
    long length = one.size(1);
    long block = one.size(2) * one.size(3);
    long[] blocks = {whole.size(0), length, whole.size(2) / one.size(2), block};
    whole.reshape(blocks).copyFrom(one.reshape(1, length, 1, block).broadcast(blocks));
  }
}
