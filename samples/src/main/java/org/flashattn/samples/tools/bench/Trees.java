package org.flashattn.samples.tools.bench;

import java.util.List;
import java.util.Optional;
import java.util.function.BiConsumer;
import java.util.stream.IntStream;
import org.flashattn.DataType;
import org.flashattn.Tensor;
import org.flashattn.samples.check.Shape;
import org.flashattn.testkit.DraftTree;
import org.flashattn.testkit.Window;

/** Makes each sequence's queries a tree of drafts: some chains, whose tokens take turns. */
final class Trees {
  private static final int CHAINS = 4;

  private Trees() {}

  /** Returns what adds the trees to a layer, if the row has any. */
  static Optional<BiConsumer<Layer, Trial>> take(Words words, Shape shape) {
    Optional<String> form = words.find("tree|tree-mask").map(word -> word.group());
    if (form.isPresent() && !shape.window().equals(Window.CAUSAL)) {
      throw new IllegalArgumentException("it has a tree; expected causal, and no window");
    }
    return form.map(word -> (layer, trial) -> add(layer, word.equals("tree-mask")));
  }

  private static void add(Layer layer, boolean asMask) {
    List<Integer> counts = layer.queries.lengths();
    List<DraftTree> trees =
        IntStream.range(0, counts.size())
            .mapToObj(
                b -> new DraftTree(parents(counts.get(b)).toArray(), layer.shape.lengths().get(b)))
            .toList();
    if (asMask) {
      Tensor mask = mask(layer, trees);
      layer.addInput(inputs -> inputs.mask(mask));
    } else {
      Tensor parents =
          layer
              .stream
              .tensor(DataType.INT32, layer.q.select(-1, 0).select(-1, 0).shape())
              .copyFrom(counts.stream().flatMapToInt(Trees::parents).toArray());
      layer.addInput(inputs -> inputs.parents(parents));
    }
    layer.check.addOption(
        (query, place) ->
            query.mask(key -> trees.get(place.sequence()).sees(Window.CAUSAL, place.row(), key)));
  }

  private static IntStream parents(int drafts) {
    return IntStream.range(0, drafts).map(draft -> Math.max(draft - CHAINS, -1));
  }

  /** One for each sequence, which its heads share. */
  private static Tensor mask(Layer layer, List<DraftTree> trees) {
    int queries = layer.queries.length();
    int keys = layer.shape.length();
    Tensor mask = layer.stream.tensor(DataType.BOOL, trees.size(), 1, queries, keys);
    boolean[] seen = new boolean[Math.toIntExact(mask.elements())];
    for (int b = 0; b < trees.size(); b++) {
      for (int query = 0; query < layer.queries.lengths().get(b); query++) {
        for (int key = 0; key < layer.shape.lengths().get(b); key++) {
          seen[(b * queries + query) * keys + key] = trees.get(b).sees(Window.CAUSAL, query, key);
        }
      }
    }
    return mask.copyFrom(seen);
  }
}
