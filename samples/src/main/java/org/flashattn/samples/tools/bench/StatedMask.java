package org.flashattn.samples.tools.bench;

import java.util.Arrays;
import java.util.Locale;
import java.util.Optional;
import org.flashattn.Attention;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.samples.check.Shape;
import org.flashattn.testkit.KeyRange;

/**
 * States a prompt's causal mask or window as a tensor, in place of the option. The sequences of a
 * ragged batch become the documents of one. The result stays the same, and so does its check.
 */
enum StatedMask {
  MASK,
  /** The type's lowest number hides a key, as in Hugging Face's models. */
  BIAS,
  RANGES;

  static Optional<StatedMask> take(Words words) {
    return words
        .find("as-(mask|bias|ranges)")
        .map(word -> valueOf(word.group(1).toUpperCase(Locale.ROOT)));
  }

  void applyTo(Layer layer) {
    DeviceStream stream = layer.stream;
    int[] bounds = boundsOf(layer.shape);
    int tokens = bounds.length / 2;
    layer.attention = Attention.full();
    if (layer.shape.isRagged()) {
      Tensor offsets = stream.tensor(DataType.INT32, 2).copyFrom(new int[] {0, tokens});
      layer.addInput(inputs -> inputs.queryOffsets(offsets).keyOffsets(offsets));
    }
    if (this == RANGES) {
      Tensor ranges = stream.tensor(DataType.INT32, 1, 1, tokens, 1, 2).copyFrom(bounds);
      layer.addInput(inputs -> inputs.ranges(ranges));
      return;
    }
    Tensor table =
        stream.tensor(this == MASK ? DataType.BOOL : layer.q.type(), 1, 1, tokens, tokens);
    for (int query = 0; query < tokens; query++) {
      fill(table.select(2, query), bounds[2 * query], bounds[2 * query + 1]);
    }
    layer.addInput(inputs -> this == MASK ? inputs.mask(table) : inputs.bias(table));
  }

  /** Each query's first key, and the one after its last. */
  private static int[] boundsOf(Shape shape) {
    int sequences = shape.isRagged() ? shape.batch() : 1;
    int[] bounds = new int[2 * shape.start(sequences)];
    for (int b = 0, at = 0; b < sequences; b++) {
      int start = at / 2;
      int length = shape.lengths().get(b);
      for (int query = 0; query < length; query++) {
        KeyRange keys = shape.window().keysSeenFrom(query, length);
        bounds[at++] = start + keys.first();
        bounds[at++] = start + keys.end();
      }
    }
    return bounds;
  }

  private static void fill(Tensor row, int begin, int end) {
    int keys = Math.toIntExact(row.elements());
    if (row.type() == DataType.BOOL) {
      boolean[] shown = new boolean[keys];
      Arrays.fill(shown, begin, end, true);
      row.copyFrom(shown);
      return;
    }
    float[] terms = new float[keys];
    Arrays.fill(terms, row.type() == DataType.FP16 ? -65504 : -0x1.FEp127f);
    Arrays.fill(terms, begin, end, 0);
    row.copyFrom(terms);
  }
}
