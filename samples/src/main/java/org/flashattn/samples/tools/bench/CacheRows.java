package org.flashattn.samples.tools.bench;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.UINT4X2;
import static org.flashattn.DataType.UINT8;

import java.util.ArrayList;
import java.util.List;
import java.util.function.DoubleSupplier;
import org.flashattn.DataType;
import org.flashattn.PreparedCall;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.layer.LayerShape;
import org.flashattn.samples.layer.Mask;
import org.flashattn.samples.layer.PagedLayer;

/** Attention over paged caches. benchmarks/peer_rows.py has the same shapes. */
final class CacheRows {
  private static final int CALLS_PER_GRAPH = 16;

  /** A GPU's calls take turns on caches of up to this size together, far more than L2 holds. */
  private static final long ROTATED_BYTES = 1L << 29;

  private static final List<LayerShape> LARGE =
      List.of(shape(1, 131072), shape(16, 4096), shape(64, 8192), shape(256, 1024));

  private CacheRows() {}

  static List<Row> gpu() {
    List<Row> rows = new ArrayList<>();
    String paged = "fwd paged" + PagedLayer.PAGE_SIZE + " ";
    rows.add(prompt("paged-prompt", paged, BF16));
    rows.add(prompt("quantised-prompt", paged + "e4m3 ", E4M3));
    rows.add(decoding("decode", "decode ", shape(1, 4096), BF16));
    LARGE.forEach(shape -> rows.add(decoding("decode", "decode ", shape, BF16)));
    LARGE.forEach(shape -> rows.add(decoding("decode-8bit", "decode e4m3 ", shape, E4M3)));
    LARGE.forEach(shape -> rows.add(decoding("decode-8bit", "decode uint8 ", shape, UINT8)));
    LARGE.forEach(shape -> rows.add(decoding("decode-4bit", "decode uint4 ", shape, UINT4X2)));
    return rows;
  }

  static List<Row> cpu() {
    LayerShape shape = shape(1, 16384);
    List<Row> rows = new ArrayList<>();
    for (DataType type : List.of(FP32, BF16)) {
      String name = "cpu decode " + shape.sizes() + " " + Text.name(type);
      rows.add(Row.cpu("cpu-decode", name, trial -> startDecoding(trial, shape, type)));
    }
    return rows;
  }

  private static LayerShape shape(int batch, int length) {
    return LayerShape.dense(batch, length, 32, 8, 128, Mask.CAUSAL);
  }

  private static Row prompt(String group, String prefix, DataType type) {
    return Row.gpu(group, prefix + ForwardRows.PROMPT.label(), trial -> startPrompt(trial, type));
  }

  private static Row decoding(String group, String prefix, LayerShape shape, DataType type) {
    return Row.gpu(group, prefix + shape.sizes(), trial -> startDecoding(trial, shape, type));
  }

  private static DoubleSupplier startPrompt(Trial trial, DataType type) {
    LayerShape shape = ForwardRows.PROMPT;
    PagedLayer layer = trial.pagedLayer(shape, shape.lengths().get(0), type);
    PreparedCall call = layer.prepare();
    trial.check(layer::check, call);
    return trial.timer(List.of(call), Work.flops(shape.flops()), Trial.CALLS_PER_GRAPH);
  }

  private static DoubleSupplier startDecoding(Trial trial, LayerShape shape, DataType type) {
    long bytes = shape.cacheBytes(type);
    long caches =
        trial.stream().device().isCpu() ? 1 : Math.min(CALLS_PER_GRAPH, ROTATED_BYTES / bytes);
    PagedLayer layer = trial.pagedLayer(shape, 1, type);
    List<PreparedCall> calls = new ArrayList<>();
    do {
      calls.add(layer.prepare());
    } while (calls.size() < caches);
    trial.check(layer::check, calls.get(0));
    return trial.timer(calls, Work.bytes(bytes), CALLS_PER_GRAPH);
  }
}
