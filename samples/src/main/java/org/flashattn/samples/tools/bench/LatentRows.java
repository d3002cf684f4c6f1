package org.flashattn.samples.tools.bench;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.MLA656;

import java.util.List;
import java.util.function.DoubleSupplier;
import org.flashattn.DataType;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.layer.LatentLayer;
import org.flashattn.samples.layer.LatentShape;

/**
 * Latent attention, with the shapes of benchmarks/peer_latent.py. Each cache that is read whole is
 * many times what L2 holds, so one will do.
 */
final class LatentRows {
  /** From so many heads on, arithmetic rather than memory bounds a row. */
  private static final int MANY_HEADS = 64;

  private static final int LISTED = 2048;

  private LatentRows() {}

  static List<Row> dense() {
    return List.of(
        decoding("latent-memory", shape(16, 1), BF16),
        decoding("latent-memory", shape(32, 1), BF16),
        decoding("latent-fp8", shape(16, 1), E4M3),
        decoding("latent-compute", shape(128, 1), BF16),
        decoding("latent-compute", shape(128, 2), BF16),
        decoding("latent-other", shape(64, 1), BF16),
        decoding("latent-other", shape(16, 1), MLA656),
        decoding("latent-other", shape(128, 1), E4M3));
  }

  static List<Row> sparse() {
    return List.of(
        sparsePrompt(new LatentShape(1, 32768, 128, 4096), LISTED),
        sparseDecoding(new LatentShape(128, 8192, 128, 2), LISTED));
  }

  static Row decoding(String group, LatentShape shape, DataType type) {
    Work work =
        shape.heads() < MANY_HEADS
            ? Work.bytes(shape.cacheBytes(type))
            : Work.flops(shape.flops(shape.length()));
    return Row.gpu(
        group,
        "mla " + (type == BF16 ? "" : Text.name(type) + " ") + shape.sizes(),
        trial -> {
          LatentLayer layer = LatentLayer.paged(trial.stream(), shape, type, trial.numbers());
          return start(trial, layer.overAllKeys(), work, Trial.CALLS_PER_GRAPH);
        });
  }

  static Row sparseDecoding(LatentShape shape, int listed) {
    return Row.gpu(
        "latent-sparse",
        "mla sparse decode " + shape.sizes() + " top" + listed,
        trial -> {
          LatentLayer layer = LatentLayer.paged(trial.stream(), shape, MLA656, trial.numbers());
          Work work = Work.flops(shape.flops(listed));
          return start(trial, layer.overListedKeys(listed), work, Trial.CALLS_PER_GRAPH);
        });
  }

  /** One call takes milliseconds, so a graph of several would outlast a burst. */
  static Row sparsePrompt(LatentShape shape, int listed) {
    return Row.gpu(
        "latent-sparse",
        Text.format(
            "mla sparse prefill q%d s%d h%d top%d",
            shape.queries(), shape.length(), shape.heads(), listed),
        trial -> {
          LatentLayer layer = LatentLayer.contiguous(trial.stream(), shape, BF16, trial.numbers());
          Work work = Work.flops(shape.flops(listed));
          return start(trial, layer.overListedKeys(listed), work, /* callsPerGraph= */ 1);
        });
  }

  private static LatentShape shape(int heads, int queries) {
    return new LatentShape(128, 4096, heads, queries);
  }

  private static DoubleSupplier start(
      Trial trial, LatentLayer.Call call, Work work, int callsPerGraph) {
    trial.check(call::check, call.prepared());
    return trial.timer(List.of(call.prepared()), work, callsPerGraph);
  }
}
