package org.flashattn.samples.tools.bench;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;

import java.util.ArrayList;
import java.util.List;
import java.util.function.DoubleSupplier;
import org.flashattn.DataType;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.layer.SoftmaxLayer;

/** Online softmax on its own. Its work is the bytes of scores read and of probabilities written. */
final class SoftmaxRows {
  private SoftmaxRows() {}

  static List<Row> gpu() {
    List<Row> rows = new ArrayList<>();
    for (DataType type : List.of(BF16, FP32)) {
      for (int columns : new int[] {1024, 8192, 131072}) {
        int count = (1 << 28) / columns;
        rows.add(Row.gpu("softmax", name(count, columns, type), softmax(count, columns, type)));
      }
      rows.add(Row.gpu("softmax-few-rows", name(8, 131072, type), softmax(8, 131072, type)));
    }
    rows.add(
        Row.gpu("softmax-matmul", "softmax matmul b2 s4096 h16/16 d128 full", matmul(2, 4096, 16)));
    return rows;
  }

  static List<Row> cpu() {
    List<Row> rows = new ArrayList<>();
    for (DataType type : List.of(FP32, BF16)) {
      for (int columns : new int[] {1024, 1 << 22}) {
        int count = (1 << 23) / columns;
        String name = "cpu " + name(count, columns, type);
        rows.add(Row.cpu("cpu-softmax", name, softmax(count, columns, type)));
      }
    }
    rows.add(
        Row.cpu("cpu-softmax", "cpu softmax matmul b1 s1024 h8/8 d128 full", matmul(1, 1024, 8)));
    return rows;
  }

  private static String name(int rows, int columns, DataType type) {
    return "softmax " + rows + "x" + columns + " " + Text.name(type);
  }

  private static Row.Setup softmax(int rows, int columns, DataType type) {
    return trial ->
        timer(trial, SoftmaxLayer.rows(trial.stream(), rows, columns, type, trial.numbers()), 2);
  }

  private static Row.Setup matmul(int batch, int length, int heads) {
    return trial ->
        timer(
            trial,
            SoftmaxLayer.matmul(trial.stream(), batch, length, heads, 128, trial.numbers()),
            1);
  }

  private static DoubleSupplier timer(Trial trial, SoftmaxLayer layer, int passes) {
    trial.check(layer::check, layer.call());
    return trial.timer(
        List.of(layer.call()), Work.bytes(passes * layer.scoreBytes()), Trial.CALLS_PER_GRAPH);
  }
}
