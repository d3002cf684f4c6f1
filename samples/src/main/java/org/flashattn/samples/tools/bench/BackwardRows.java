package org.flashattn.samples.tools.bench;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;

import java.util.ArrayList;
import java.util.List;
import org.flashattn.DataType;
import org.flashattn.PreparedCall;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.layer.BackwardLayer;
import org.flashattn.samples.layer.LayerShape;

/** Backward on the shapes of {@link ForwardRows}. A row includes every kernel of the call. */
final class BackwardRows {
  /** By convention, backward counts five matrix products to forward's two. */
  private static final double WORK_OVER_FORWARD = 2.5;

  private BackwardRows() {}

  static List<Row> grid() {
    return ForwardRows.gridShapes().stream()
        .map(
            shape ->
                Row.gpu(
                    "backward",
                    "bwd " + shape.label(),
                    random(shape, BF16, /* deterministic= */ false)))
        .toList();
  }

  static Row deterministic() {
    LayerShape shape = ForwardRows.PROMPT;
    return Row.gpu(
        "deterministic",
        "bwd deterministic " + shape.label(),
        random(shape, BF16, /* deterministic= */ true));
  }

  static List<Row> cpu() {
    List<Row> rows = new ArrayList<>();
    for (DataType type : List.of(FP32, BF16)) {
      for (LayerShape shape : ForwardRows.CPU_SHAPES) {
        String name = "cpu bwd " + shape.label() + " " + Text.name(type);
        rows.add(Row.cpu("cpu-backward", name, random(shape, type, /* deterministic= */ false)));
      }
    }
    return rows;
  }

  private static Row.Setup random(LayerShape shape, DataType type, boolean deterministic) {
    return trial -> {
      BackwardLayer layer = trial.backwardLayer(shape, type);
      PreparedCall call = layer.prepare(deterministic);
      trial.check(layer::check, call);
      return trial.timerWithoutGraph(call, Work.flops(WORK_OVER_FORWARD * shape.flops()));
    };
  }
}
