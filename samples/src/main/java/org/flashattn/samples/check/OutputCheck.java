package org.flashattn.samples.check;

import java.util.ArrayList;
import java.util.BitSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.function.BiConsumer;
import java.util.function.Function;
import java.util.stream.IntStream;
import org.flashattn.Precision;
import org.flashattn.Tensor;
import org.flashattn.testkit.KeyRange;
import org.flashattn.testkit.Query;
import org.flashattn.testkit.Rows;
import org.flashattn.testkit.Vectors;

/** Holds sampled rows of attention's output against the reference. */
public final class OutputCheck {
  /** Multiply-adds beyond which {@link #measure} samples the queries. */
  private static final double MEASURING_BUDGET = 2e9;

  private final Shape shape;
  private final Shape ofQueries;
  private final Tensor q;
  private final Tensor out;
  private final KeyStore store;
  private final List<BiConsumer<Query, Place>> options = new ArrayList<>();
  private final List<Function<Place, BitSet>> limits = new ArrayList<>();

  /**
   * The relative error of a whole output.
   *
   * @param overall over all heads together
   * @param worstHead the largest for one head
   */
  public record Errors(double overall, double worstHead) {}

  /** Expects plain attention, until options are added. */
  public OutputCheck(Shape shape, Tensor q, Tensor out, KeyStore store) {
    this(shape, shape.lengths(), q, out, store);
  }

  /** Likewise, where a ragged q has so many queries in each sequence. */
  public OutputCheck(Shape shape, List<Integer> queries, Tensor q, Tensor out, KeyStore store) {
    this.shape = shape;
    this.ofQueries = shape.withLengths(queries);
    this.q = inShape(q);
    this.out = inShape(out);
    this.store = store;
  }

  /** A shape takes sequences of one length for a dense batch. */
  private Tensor inShape(Tensor tensor) {
    return tensor.rank() == 3 && !ofQueries.isRagged()
        ? tensor.reshape(ofQueries.batch(), ofQueries.length(), tensor.size(1), tensor.size(2))
        : tensor;
  }

  /** Gives the reference an option that the call has. */
  public void addOption(BiConsumer<Query, Place> option) {
    options.add(option);
  }

  /** Gives a query all the options that were added. */
  public void applyOptions(Query query, Place place) {
    options.forEach(option -> option.accept(query, place));
  }

  /** Lets each query see only some keys. The others are then not brought to the host. */
  public void limitKeys(Function<Place, BitSet> keysOf) {
    limits.add(keysOf);
  }

  /**
   * Checks four queries each of the batch's first head, its last, and one at random.
   *
   * @return the largest relative error of a row
   * @throws IllegalStateException if that is more than the precision loses on random inputs
   */
  public double largestError(Precision precision) {
    SplittableRandom random = new SplittableRandom(1);
    double limit = Tolerance.of(out.type(), precision);
    double first = checkHead(0, 0, random, limit);
    double last = checkHead(shape.batch() - 1, shape.queryHeads() - 1, random, limit);
    double any =
        checkHead(random.nextInt(shape.batch()), random.nextInt(shape.queryHeads()), random, limit);
    return Math.max(Math.max(first, last), any);
  }

  /** Checks a head's first query, its last, and two at random. */
  private double checkHead(int sequence, int head, SplittableRandom random, double limit) {
    int rows = queries(sequence);
    IntStream sample = IntStream.of(0, random.nextInt(rows), random.nextInt(rows), rows - 1);
    double largest = 0;
    for (Map.Entry<Place, double[]> row : expected(sequence, head, sample.distinct()).entrySet()) {
      double error =
          Tolerance.deviation(row.getKey().in(out, ofQueries), row.getValue()).relative();
      largest = Math.max(largest, Tolerance.require(row.getKey().toString(), error, limit));
    }
    return largest;
  }

  /** Measures the first sequence's first heads, on evenly spaced queries if it is long. */
  public Errors measure(int heads) {
    int rows = queries(0);
    double work = (double) rows * rows * heads * shape.headSize();
    int step = (int) Math.min(Math.ceil(work / MEASURING_BUDGET), rows);
    Deviation overall = new Deviation();
    double worst = 0;
    for (int head = 0; head < heads; head++) {
      Deviation ofHead = new Deviation();
      expected(0, head, IntStream.iterate(step / 2, row -> row < rows, row -> row + step))
          .forEach(
              (place, expected) -> {
                double[] actual = Vectors.widen(place.in(out, ofQueries).toFloatArray());
                ofHead.add(actual, expected);
                overall.add(actual, expected);
              });
      worst = Math.max(worst, ofHead.relative());
    }
    if (!Double.isFinite(worst)) {
      throw new IllegalStateException("the output, or an input in " + q.type() + ", is not finite");
    }
    return new Errors(overall.relative(), worst);
  }

  /** Returns the exact output for some of a head's queries, whose keys are read just once. */
  private Map<Place, double[]> expected(int sequence, int head, IntStream rows) {
    int length = shape.lengths().get(sequence);
    Map<Place, BitSet> seen = new LinkedHashMap<>();
    rows.mapToObj(row -> new Place(sequence, head, row, length - queries(sequence) + row))
        .forEach(place -> seen.put(place, keysSeenFrom(place, length)));
    BitSet wanted = new BitSet();
    seen.values().forEach(wanted::or);
    Rows keys = store.keys(sequence, shape.keyHeadOf(head), wanted);
    Rows values = store.values(sequence, shape.keyHeadOf(head), wanted);

    Map<Place, double[]> outputs = new LinkedHashMap<>();
    seen.forEach(
        (place, visible) -> {
          double[] row = Vectors.widen(place.in(q, ofQueries).toFloatArray());
          Query query = new Query(row, keys, KeyRange.all(visible.length())).mask(visible::get);
          applyOptions(query, place);
          outputs.put(place, query.attend().output(values).value());
        });
    return outputs;
  }

  private BitSet keysSeenFrom(Place place, int length) {
    KeyRange range = shape.window().keysSeenFrom(place.position(), length);
    BitSet seen = new BitSet();
    seen.set(range.first(), range.end());
    limits.forEach(limit -> seen.and(limit.apply(place)));
    return seen;
  }

  private int queries(int sequence) {
    return (int) ofQueries.headOf(q, sequence, 0).size(0);
  }
}
