package org.flashattn.samples.tools.bench;

import static org.flashattn.DataType.BF16;
import static org.flashattn.samples.layer.LayerShape.dense;
import static org.flashattn.samples.layer.Mask.CAUSAL;
import static org.flashattn.samples.layer.Mask.FULL;

import java.util.ArrayList;
import java.util.List;
import java.util.function.DoubleSupplier;
import java.util.function.Function;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.layer.Layer;
import org.flashattn.samples.layer.LayerShape;
import org.flashattn.samples.layer.SparseLayer;
import org.flashattn.samples.layer.Sparsity;

/** Attention over some of the blocks of keys. A row with selection includes its time. */
final class SparseRows {
  private static final int BLOCK = 128;
  private static final int KEEP_ONE_IN = 8;
  private static final Sparsity MOBA = new Sparsity(/* shared= */ false, BLOCK, 8);
  private static final Sparsity SHARED = new Sparsity(/* shared= */ true, BLOCK, 8);
  private static final Sparsity DECODING = new Sparsity(/* shared= */ true, BLOCK, 16);

  private static final int SHORTEST = 1 << 13;
  private static final int LONGEST_DENSE = 1 << 18;
  private static final int LONGEST = 1 << 20;

  private static final String AS_IF_DENSE = "the rate counts dense attention's work";

  private SparseRows() {}

  static List<Row> gpu() {
    return List.of(
        masked(dense(2, 16384, 16, 16, 128, FULL)),
        moba(dense(1, 131072, 16, 16, 128, CAUSAL)),
        decoding(dense(16, 131072, 32, 8, 128, CAUSAL)));
  }

  /** Time against length, which benchmarks/plot_lengths.py draws. */
  static List<Row> lengths() {
    List<Row> rows = new ArrayList<>();
    for (int length = SHORTEST; length <= LONGEST; length *= 2) {
      LayerShape shape = dense(1, length, 8, 8, 128, CAUSAL);
      rows.add(atLength("moba " + MOBA.sizes(), shape, layer -> SparseLayer.prompt(layer, MOBA)));
      rows.add(
          atLength("shared " + SHARED.sizes(), shape, layer -> SparseLayer.prompt(layer, SHARED)));
      if (length <= LONGEST_DENSE) {
        rows.add(atLength("dense", shape, SparseLayer::dense));
      }
    }
    return rows;
  }

  private static Row masked(LayerShape shape) {
    return Row.gpu(
        "block-mask",
        "fwd blocks" + BLOCK + " keep1in" + KEEP_ONE_IN + " " + shape.sizes(),
        trial -> {
          SparseLayer layer =
              SparseLayer.masked(trial.randomLayer(shape, BF16), BLOCK, KEEP_ONE_IN);
          return start(trial, layer, Work.flops(shape.flops() / KEEP_ONE_IN));
        });
  }

  private static Row moba(LayerShape shape) {
    return Row.gpu(
        "moba",
        "fwd moba " + MOBA.sizes() + " " + shape.sizes(),
        trial -> {
          trial.remark(AS_IF_DENSE);
          SparseLayer layer = SparseLayer.prompt(trial.randomLayer(shape, BF16), MOBA);
          return start(trial, layer, Work.flops(shape.flops()));
        });
  }

  /** The chosen blocks alone are many times what L2 holds, so one cache will do. */
  private static Row decoding(LayerShape shape) {
    return Row.gpu(
        "moba-decode",
        "decode moba " + DECODING.sizes() + " " + shape.sizes(),
        trial -> {
          trial.remark(AS_IF_DENSE);
          SparseLayer layer = SparseLayer.decoding(trial.pagedLayer(shape, 1, BF16), DECODING);
          return start(trial, layer, Work.bytes(shape.cacheBytes(BF16)));
        });
  }

  private static DoubleSupplier start(Trial trial, SparseLayer layer, Work work) {
    trial.check(layer::check, layer.calls());
    return trial.timerOfSteps(List.of(layer), work, Trial.CALLS_PER_GRAPH);
  }

  private static Row atLength(String kind, LayerShape shape, Function<Layer, SparseLayer> prepare) {
    return Row.gpu(
        "length",
        "length " + kind + " " + shape.sizes(),
        trial -> {
          Layer tensors = trial.randomLayer(shape, BF16);
          SparseLayer layer = prepare.apply(tensors);
          trial.check(layer::check, layer.calls());
          long inputs = tensors.q().elements() * BF16.bits() / Byte.SIZE + shape.cacheBytes(BF16);
          trial.note("workspace_bytes", layer.workspaceBytes());
          trial.note("input_bytes", inputs);
          trial.remark(
              "workspace " + Text.bytes(layer.workspaceBytes()) + ", inputs " + Text.bytes(inputs));
          return trial.briefTimer(layer);
        });
  }
}
