package org.flashattn.samples.tools.bench;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Path;
import java.util.List;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.internal.safetensors.SafetensorsReader;
import org.flashattn.samples.check.Activations;
import org.flashattn.samples.check.Shape;
import org.flashattn.samples.cli.Text;

/**
 * A model's own activations, repeated over batch and heads to the size of the other rows. Real
 * logits have a wider range than random ones, which must not slow a kernel down.
 */
record Recording(Path path, int length, int queryHeads, int keyHeads, int headSize) {
  /** The tokens in a batch of the group {@code forward}. */
  private static final int TOKENS = 32768;

  /** The channels of all heads together in that group. */
  private static final int WIDTH = 2048;

  /** Reads the sizes of the file's tensors. */
  static Recording of(Path path) {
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
      return new Recording(path, sizes[1], sizes[2], Math.toIntExact(k.get(2)), sizes[3]);
    } catch (IOException | IllegalArgumentException | ArithmeticException e) {
      throw new IllegalArgumentException("--recorded " + path + ": " + Text.reason(e), e);
    }
  }

  static boolean isNeededBy(String rowName) {
    return rowName.contains(" recorded ");
  }

  /** Puts this recording's sizes into a recorded row's name, in place of the published one's. */
  String rename(String rowName) {
    int copies = (int) Math.ceil((double) WIDTH / queryHeads / headSize);
    String sizes =
        Text.format(
            "b%d s%d h%d/%d d%d",
            Math.max(1, TOKENS / length), length, copies * queryHeads, copies * keyHeads, headSize);
    return isNeededBy(rowName) ? rowName.replaceFirst("b\\d+ s\\d+ h\\S+ d\\d+", sizes) : rowName;
  }

  Activations load(DeviceStream stream, Shape shape, DataType type) {
    Activations x = Activations.allocate(stream, shape, type);
    try (SafetensorsReader file = SafetensorsReader.open(path)) {
      repeat(x.q(), file.load("q", stream));
      repeat(x.k(), file.load("k", stream));
      repeat(x.v(), file.load("v", stream));
    } catch (IOException e) {
      throw new UncheckedIOException(Text.reason(e), e);
    }
    return x;
  }

  /** Repeats all heads as one block, so that each query head still meets its own keys. */
  private void repeat(Tensor whole, Tensor one) {
    long block = one.size(2) * headSize;
    long[] blocks = {whole.size(0), length, whole.size(2) / one.size(2), block};
    whole.reshape(blocks).copyFrom(one.reshape(1, length, 1, block).broadcast(blocks));
  }
}
