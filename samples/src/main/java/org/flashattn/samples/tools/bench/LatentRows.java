package org.flashattn.samples.tools.bench;

import java.util.Arrays;
import java.util.BitSet;
import java.util.SplittableRandom;
import java.util.stream.IntStream;
import org.flashattn.DataType;
import org.flashattn.Tensor;
import org.flashattn.samples.check.Shape;
import org.flashattn.testkit.Window;

/**
 * Latent attention with DeepSeek's head sizes, over all keys or listed ones. Each cache that is
 * read whole is many times what L2 holds, so one will do.
 */
final class LatentRows {
  private static final int HEAD_SIZE = 576;
  private static final int VALUE_SIZE = 512;

  /** From so many heads on, arithmetic rather than memory bounds a row. */
  private static final int MANY_HEADS = 64;

  private LatentRows() {}

  static Row.Setup setup(Words words) {
    int listed = words.has("sparse") ? words.number("top") : 0;
    boolean prefill = listed > 0 && words.take("prefill|decode").group().equals("prefill");
    int queries = words.number("q");
    Window window = listed == 0 && queries > 1 ? Window.CAUSAL : Window.FULL;
    Shape shape =
        Shape.dense(words.number("b"), words.number("s"), words.number("h"), 1, HEAD_SIZE, window);
    DataType type = words.type();
    int pageSize = words.optionalNumber("paged");
    double rows = (double) shape.batch() * queries * shape.queryHeads();
    Work work =
        listed == 0 && shape.queryHeads() < MANY_HEADS
            ? Work.bytes(shape.keyBytes(type))
            : Work.flops(
                2 * rows * (listed > 0 ? listed : shape.length()) * (HEAD_SIZE + VALUE_SIZE));
    return trial -> {
      Layer layer =
          Layer.of(trial, RandomCache.latent(trial, shape, type, pageSize, VALUE_SIZE), queries);
      if (listed > 0) {
        listKeys(layer, listed, pageSize > 0);
      }
      // A prompt takes milliseconds, so a graph of several would outlast a burst.
      int callsPerGraph = prefill ? 1 : Trial.CALLS_PER_GRAPH;
      return trial.checkAndTime(layer.prepare(), layer::largestError, work, callsPerGraph);
    };
  }

  /** Lets each query see so many distinct keys, drawn at random. With pages, lists hold slots. */
  static void listKeys(Layer layer, int count, boolean paged) {
    int queries = (int) layer.q.size(1);
    int[] keys = draw(layer.shape.batch() * queries, count, layer.shape.length());
    int[] entries = new int[keys.length];
    Arrays.setAll(entries, i -> paged ? layer.store.slotOf(i / count / queries, keys[i]) : keys[i]);
    Tensor indices =
        layer.stream.tensor(DataType.INT32, layer.shape.batch(), queries, count).copyFrom(entries);
    layer.addInput(inputs -> inputs.indices(indices));
    layer.check.limitKeys(
        place -> {
          int first = (place.sequence() * queries + place.row()) * count;
          BitSet seen = new BitSet();
          Arrays.stream(keys, first, first + count).forEach(seen::set);
          return seen;
        });
  }

  /** Each list is the start of a partial shuffle, which goes on from the one before. */
  private static int[] draw(int lists, int count, int length) {
    SplittableRandom random = new SplittableRandom(1);
    int[] deck = IntStream.range(0, length).toArray();
    int[] drawn = new int[lists * count];
    for (int list = 0; list < lists; list++) {
      for (int i = 0; i < count; i++) {
        int other = random.nextInt(i, length);
        int key = deck[other];
        deck[other] = deck[i];
        deck[i] = key;
      }
      System.arraycopy(deck, 0, drawn, list * count, count);
    }
    return drawn;
  }
}
