package org.flashattn.samples.tools.bench;

import java.util.List;
import java.util.function.BiConsumer;
import java.util.function.DoubleSupplier;
import java.util.stream.IntStream;
import org.flashattn.DataType;
import org.flashattn.PreparedCall;
import org.flashattn.samples.check.Shape;
import org.flashattn.testkit.KeyRange;

/** A server's step: any number of queries for each sequence of a paged cache. */
final class StepRow {
  /** From so many query rows for each key on, the products take longer than the reading. */
  private static final int COMPUTE_BOUND_ROWS = 128;

  private StepRow() {}

  static Row.Setup setup(Words words) {
    Shape shape = words.shape();
    String counts = words.take("q(" + Words.LIST + ")").group(1);
    List<Integer> queries = Words.list(counts, shape.batch());
    if (IntStream.range(0, shape.batch()).anyMatch(b -> queries.get(b) > shape.lengths().get(b))) {
      throw new IllegalArgumentException("a sequence has more queries than keys; expected no more");
    }
    boolean ragged = !counts.matches("\\d+");
    DataType type = words.type();
    DataType queryType = words.queryType(type);
    int pageSize = words.number("paged");
    int prefix = words.optionalNumber("prefix") / pageSize * pageSize;
    if (shape.lengths().stream().anyMatch(length -> length < prefix)) {
      throw new IllegalArgumentException("a sequence is shorter than the prefix; expected none");
    }
    boolean hints = prefix > 0 && !words.has("unhinted");
    boolean isBrief = words.has("brief");
    BiConsumer<Layer, Trial> options =
        Trees.take(words, shape).orElseGet(() -> Options.take(words));

    long keys = shape.start(shape.batch()) - (shape.batch() - 1L) * prefix;
    long bytes = 2 * keys * shape.keyHeads() * Shape.rowBytes(type, shape.headSize());
    double scores = countScores(shape, queries);
    boolean isComputeBound = scores >= (double) COMPUTE_BOUND_ROWS * keys * shape.keyHeads();
    Work work = isComputeBound ? Work.flops(4 * scores * shape.headSize()) : Work.bytes(bytes);
    return trial -> {
      RandomCache cache = RandomCache.sharing(trial, shape, type, pageSize, prefix / pageSize);
      Layer layer = Layer.of(trial, cache, queryType, queries, ragged);
      layer.attention = hints ? layer.attention.sharedPrefix() : layer.attention;
      options.accept(layer, trial);
      if (!isBrief) {
        return ForwardRows.overCaches(trial, layer, bytes, work);
      }
      List<PreparedCall> calls = ForwardRows.checkedTurns(trial, layer, bytes);
      DoubleSupplier all = trial.briefTimer(calls);
      return () -> all.getAsDouble() / calls.size();
    };
  }

  /** Over all heads. A tree counts as a chain. */
  private static double countScores(Shape shape, List<Integer> queries) {
    double scores = 0;
    for (int b = 0; b < shape.batch(); b++) {
      int length = shape.lengths().get(b);
      for (int position = length - queries.get(b); position < length; position++) {
        KeyRange seen = shape.window().keysSeenFrom(position, length);
        scores += seen.size();
      }
    }
    return scores * shape.queryHeads();
  }
}
