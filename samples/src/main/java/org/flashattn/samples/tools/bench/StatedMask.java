package org.flashattn.samples.tools.bench;

import java.util.Arrays;
import java.util.List;
import java.util.Locale;
import java.util.Optional;
import org.flashattn.Attention;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.samples.check.Shape;
import org.flashattn.testkit.KeyRange;

/**
 * States the keys that a prompt's queries see as a tensor.
 *
 * @param form which tensor
 * @param pattern those keys; if empty, the shape's own, so that the result and its check stay
 */
record StatedMask(Form form, Optional<KeyPattern> pattern) {
  /** A table goes to the device in strips of about so many elements. */
  private static final int STRIP = 1 << 18;

  enum Form {
    MASK,
    /** The type's lowest number hides a key, as in Hugging Face's models. */
    BIAS,
    RANGES
  }

  static Optional<StatedMask> take(Words words, Shape shape) {
    return words
        .find("as-(mask|bias|ranges)")
        .map(word -> Form.valueOf(word.group(1).toUpperCase(Locale.ROOT)))
        .map(form -> new StatedMask(form, KeyPattern.take(words, shape, form == Form.RANGES)));
  }

  /** Returns the share of the shape's work that is left. */
  double shareOfWork() {
    return pattern.map(KeyPattern::visibleShare).orElse(1.0);
  }

  void applyTo(Layer layer) {
    DeviceStream stream = layer.stream;
    KeyPattern seen = pattern.orElseGet(() -> KeyPattern.of(layer.shape));
    layer.attention = Attention.full();
    if (layer.shape.isRagged()) {
      Tensor offsets = stream.tensor(DataType.INT32, 2).copyFrom(new int[] {0, seen.keys()});
      layer.addInput(inputs -> inputs.queryOffsets(offsets).keyOffsets(offsets));
    }
    if (form == Form.RANGES) {
      Tensor ranges = ranges(stream, seen);
      layer.addInput(inputs -> inputs.ranges(ranges));
    } else if (form == Form.MASK) {
      Tensor mask = table(stream, DataType.BOOL, seen);
      layer.addInput(inputs -> inputs.mask(mask));
    } else {
      layer.addBias(table(stream, layer.q.type(), seen));
    }
    if (pattern.isPresent()) {
      layer.check.addOption(
          (query, place) -> {
            List<KeyRange> keys = seen.rule().keysOf(place.sequence(), place.row());
            query.mask(key -> keys.stream().anyMatch(range -> range.contains(key)));
          });
    }
  }

  private static Tensor ranges(DeviceStream stream, KeyPattern seen) {
    int[] bounds = new int[2 * seen.rows()];
    for (int row = 0; row < seen.rows(); row++) {
      KeyRange keys = seen.row(row).get(0);
      bounds[2 * row] = keys.first();
      bounds[2 * row + 1] = keys.end();
    }
    return stream
        .tensor(DataType.INT32, seen.sequences(), 1, seen.queries(), 1, 2)
        .copyFrom(bounds);
  }

  private static Tensor table(DeviceStream stream, DataType type, KeyPattern seen) {
    int keys = seen.keys();
    Tensor table = stream.tensor(type, seen.rows(), keys);
    int step = Math.max(1, STRIP / keys);
    for (int first = 0; first < seen.rows(); first += step) {
      int rows = Math.min(step, seen.rows() - first);
      boolean[] shown = new boolean[rows * keys];
      for (int row = 0; row < rows; row++) {
        for (KeyRange range : seen.row(first + row)) {
          Arrays.fill(shown, row * keys + range.first(), row * keys + range.end(), true);
        }
      }
      fill(table.slice(0, first, first + rows), shown);
    }
    return table.reshape(seen.sequences(), 1, seen.queries(), keys);
  }

  private static void fill(Tensor strip, boolean[] shown) {
    if (strip.type() == DataType.BOOL) {
      strip.copyFrom(shown);
      return;
    }
    float lowest = strip.type() == DataType.FP16 ? -65504 : -0x1.FEp127f;
    float[] terms = new float[shown.length];
    for (int i = 0; i < terms.length; i++) {
      terms[i] = shown[i] ? 0 : lowest;
    }
    strip.copyFrom(terms);
  }
}
