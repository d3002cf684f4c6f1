package org.flashattn.samples.tools.bench;

import static org.flashattn.samples.layer.LayerShape.dense;

import java.util.ArrayList;
import java.util.List;
import java.util.function.DoubleSupplier;
import org.flashattn.DataType;
import org.flashattn.Precision;
import org.flashattn.PreparedCall;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.layer.Layer;
import org.flashattn.samples.layer.LayerShape;
import org.flashattn.samples.layer.Mask;

/** Forward attention that trades accuracy for speed, on shapes of the forward grid. */
final class PrecisionRows {
  private PrecisionRows() {}

  /** Each shape with inputs that are quantised beforehand, and with the quantisation timed too. */
  static List<Row> eightBit() {
    List<Row> rows = new ArrayList<>();
    rows.addAll(eightBit("fp8-d128", Precision.FP8, 128));
    rows.addAll(eightBit("fp8-d256", Precision.FP8, 256));
    rows.addAll(eightBit("int8", Precision.INT8, 128));
    return rows;
  }

  private static List<Row> eightBit(String group, Precision precision, int headSize) {
    List<Row> rows = new ArrayList<>();
    for (LayerShape shape : shapes(headSize, 4096, 16384)) {
      String name = Text.name(precision) + " " + shape.label();
      rows.add(
          Row.gpu(
              group,
              name,
              trial -> {
                Layer layer = trial.randomLayer(shape, DataType.BF16);
                return time(trial, layer, precision, layer.prepareQuantised(precision));
              }));
      rows.add(
          Row.gpu("precision-8bit", "precision-" + name, random(shape, DataType.BF16, precision)));
    }
    return rows;
  }

  /** Each shape in fp16, with sums in fp32 and in fp16. */
  static List<Row> fp16() {
    List<Row> rows = new ArrayList<>();
    for (int headSize : new int[] {64, 128}) {
      for (LayerShape shape : shapes(headSize, 4096)) {
        for (Precision precision : List.of(Precision.EXACT, Precision.FP16)) {
          String name = prefix(precision) + shape.label() + " fp16";
          rows.add(Row.gpu("precision-fp16", name, random(shape, DataType.FP16, precision)));
        }
      }
    }
    return rows;
  }

  /** How the name of a row with 16-bit inputs starts. */
  static String prefix(Precision precision) {
    return precision == Precision.EXACT ? "fwd " : "precision-" + Text.name(precision) + " ";
  }

  private static List<LayerShape> shapes(int headSize, int... lengths) {
    int heads = ForwardRows.WIDTH / headSize;
    List<LayerShape> shapes = new ArrayList<>();
    for (Mask mask : List.of(Mask.FULL, Mask.CAUSAL)) {
      for (int length : lengths) {
        shapes.add(dense(ForwardRows.TOKENS / length, length, heads, heads, headSize, mask));
      }
    }
    return shapes;
  }

  private static Row.Setup random(LayerShape shape, DataType type, Precision precision) {
    return trial -> {
      Layer layer = trial.randomLayer(shape, type);
      return time(trial, layer, precision, layer.prepare(precision));
    };
  }

  private static DoubleSupplier time(
      Trial trial, Layer layer, Precision precision, PreparedCall call) {
    return trial.forward(layer, call, () -> layer.check(precision));
  }
}
