package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.FP32;
import static org.flashattn.Expect.badData;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;

import java.util.ArrayList;
import java.util.BitSet;
import java.util.List;
import java.util.SplittableRandom;
import java.util.function.IntToDoubleFunction;
import java.util.stream.IntStream;
import org.flashattn.CacheFormat.Per;
import org.flashattn.Workload.Input;
import org.flashattn.testkit.Mla656;

/**
 * An append on a stream, and its check. The problem's queries say how many tokens are new, and its
 * keys how long the sequences are afterwards.
 */
final class AppendRig {
  /** Which channels a rotation pairs. */
  enum Pairing {
    INTERLEAVED,
    HALVES
  }

  /** The rows of the rotary tables. */
  static final int POSITIONS = 4096;

  /** Room for fp32 arithmetic, relative to the terms' size. */
  private static final double SLACK = 1e-6;

  final Rig rig;
  final Input newKeys;
  final Input newValues;

  /** The lengths before the append. */
  final Tensor lengths;

  /** Null unless {@link #randomPositions} was called. */
  Tensor positions;

  private final DeviceStream stream;
  private final Problem problem;
  private final Workload data;
  private final Tensor newLengths;
  private final SplittableRandom random = new SplittableRandom(1);
  private Append append = Append.plain();
  private DataType newType;
  private Pairing pairing;
  private int start;
  private int pairs;
  private boolean dynamic;
  private boolean hasWholeQueries = true;
  private int[] givenPositions;
  private int refused = -1;

  AppendRig(DeviceStream stream, Problem problem) {
    this.stream = stream;
    this.problem = problem;
    data = new Workload(problem);
    rig = new Rig(stream, data);
    newType = problem.type;
    newKeys = new Input(problem.queries, null, problem.keyHeads, problem.headSize, random);
    newValues = new Input(problem.queries, null, problem.keyHeads, problem.valueSize, random);
    lengths = Rig.ints(stream, IntStream.range(0, problem.batch()).map(this::before).toArray());
    newLengths = Rig.ints(stream, IntStream.range(0, problem.batch()).map(b -> -7).toArray());
  }

  /** Rotates some channels of the new keys and of q. */
  AppendRig rotate(Pairing pairing, int start, int channels) {
    this.pairing = pairing;
    this.start = start;
    pairs = channels / 2;
    float[] numbers = new float[POSITIONS * 2 * pairs];
    for (int i = 0; i < numbers.length; i++) {
      numbers[i] = table(i / (2 * pairs), i % pairs, i / pairs % 2);
    }
    Tensor tables = stream.tensor(FP32, POSITIONS, 2, pairs).copyFrom(numbers);
    Tensor cos = tables.select(1, 0);
    Tensor sin = tables.select(1, 1);
    Rotary rotary =
        pairing == Pairing.HALVES ? Rotary.halves(cos, sin) : Rotary.interleaved(cos, sin);
    append = Append.rotary(rotary.start(start));
    return this;
  }

  /** Passes only q's channels from the rotation's start on. */
  AppendRig rotaryQueries() {
    hasWholeQueries = false;
    return this;
  }

  AppendRig randomPositions() {
    givenPositions = random.ints(newKeys.shape[0] * newKeys.shape[1], 0, POSITIONS).toArray();
    positions =
        inForm(Rig.ints(stream, givenPositions).reshape(newKeys.shape[0], newKeys.shape[1]));
    return this;
  }

  AppendRig dynamicScales() {
    dynamic = true;
    return this;
  }

  /** Gives the new tokens another type than the cache's. */
  AppendRig from(DataType type) {
    newType = type;
    return this;
  }

  /** The new keys and values lie side by side in one tensor. */
  AppendInputs inputs() {
    newKeys.round(newType);
    newValues.round(newType);
    long[] shape = newKeys.shape.clone();
    shape[3] += problem.valueSize;
    Tensor both = inForm(stream.tensor(newType, shape));
    Tensor keys = both.slice(-1, 0, problem.headSize).copyFrom(newKeys.data);
    Tensor values = both.slice(-1, problem.headSize, shape[3]).copyFrom(newValues.data);
    AppendInputs all =
        problem.isLatent
            ? AppendInputs.latent(keys, rig.k, lengths)
            : AppendInputs.of(keys, values, rig.k, rig.v, lengths);
    all = all.newKeyLengths(newLengths);
    if (pairing != null) {
      all =
          hasWholeQueries
              ? all.queries(rig.q)
              : all.rotaryQueries(rig.q.slice(-1, start, problem.headSize));
    }
    all = rig.queryOffsets == null ? all : all.queryOffsets(rig.queryOffsets);
    all = rig.pageTable == null ? all : all.pageTable(rig.pageTable);
    all = positions == null ? all : all.positions(positions);
    all = rig.keyQuantization == null ? all : all.keyQuantization(rig.keyQuantization);
    return rig.valueQuantization == null ? all : all.valueQuantization(rig.valueQuantization);
  }

  PreparedCall prepare() {
    return (dynamic ? append.dynamicScales() : append).prepare(stream, inputs());
  }

  void runAndVerify() {
    verify(prepare()::run);
  }

  /** Expects a fault that names a sequence, which is left out while the others are written. */
  void runAndVerifyRefusal(int sequence, String cause) {
    refused = sequence;
    PreparedCall call = prepare();
    verify(
        () -> {
          badData(stream, call::run, cause, "sequence " + sequence);
        });
  }

  /** Checks what a launch writes, and that it changes no other byte of q, k, v and their guards. */
  void verify(Runnable launch) {
    List<Destination> destinations = new ArrayList<>();
    destinations.add(new Destination(0, data.q, data.q, null));
    destinations.add(new Destination(1, newKeys, data.k, rig.keyQuantization));
    if (!problem.isLatent) {
      destinations.add(new Destination(2, newValues, data.v, rig.valueQuantization));
    }
    int[] old = lengths.toIntArray();
    launch.run();
    destinations.forEach(Destination::verify);
    int[] expected = problem.keys.lengths().clone();
    if (refused >= 0) {
      expected[refused] = old[refused];
    }
    assertArrayEquals(expected, newLengths.toIntArray(), "the new lengths of " + this);
    assertArrayEquals(old, lengths.toIntArray(), "the old lengths of " + this);
  }

  @Override
  public String toString() {
    return "the append to %s on %s, rotating %s pairs %s from %s"
        .formatted(problem, stream.device(), pairs, pairing, start);
  }

  private int before(int b) {
    return problem.keys.lengths()[b] - problem.queries.lengths()[b];
  }

  private Tensor inForm(Tensor tensor) {
    return problem.queries.isRagged() ? tensor.select(0, 0) : tensor;
  }

  /** Stands in for cos (0) and sin (1): any numbers will do, if they differ from place to place. */
  private static float table(int position, int pair, int which) {
    return (position * 37 + pair * 101 + which * 503) % 1021 / 510f - 1;
  }

  /** Takes a new row, by where it starts in the source and in the destination. */
  private interface NewRow {
    void visit(int from, int to, int position);
  }

  /**
   * Channels of a row that are stored alike.
   *
   * @param scale by channel
   * @param isFitted whether the append chose their one scale
   */
  private record Span(
      DataType type, int first, int end, IntToDoubleFunction scale, boolean isFitted) {}

  /** One of q, k and v, with what it held before the launch. */
  private final class Destination {
    private final String name;
    private final Placed buffer;
    private final Input source;
    private final Input target;
    private final Quantization quantization;
    private final boolean inPlace;
    private final int rotatedPairs;
    private final int channels;
    private final BitSet written = new BitSet();
    private final byte[] rest;

    Destination(int number, Input source, Input target, Quantization quantization) {
      this.source = source;
      this.target = target;
      this.quantization = quantization;
      name = "qkv".charAt(number) + " after " + AppendRig.this;
      buffer = rig.buffers.get(number);
      inPlace = number == 0;
      rotatedPairs = number == 2 ? 0 : pairs;
      channels = (int) target.shape[3];
      forEachNewRow((from, to, position) -> written.set(to / channels));
      rest = buffer.bytesWithout(written::get);
    }

    void verify() {
      assertArrayEquals(rest, buffer.bytesWithout(written::get), "the other bytes of " + name);
      Tensor view = buffer.view(false);
      DataType type = view.type();
      if (type == DataType.MLA656) {
        verifyMla656(Placed.bytesOf(view));
        return;
      }
      float[] stored =
          target.quantised == null
              ? view.toFloatArray()
              : Numbers.format(type).decode(Placed.bytesOf(view));
      float[] scales = quantization == null ? new float[] {1} : quantization.scale().toFloatArray();
      for (int i = 0; quantization != null && i < scales.length; i++) {
        if (!(dynamic && written.get(i))
            && Float.compare(scales[i], target.quantised.scales[i]) != 0) {
          throw new AssertionError("scale " + i + " of " + name + " has changed");
        }
      }
      Per per = target.quantised == null ? Per.NONE : target.quantised.format.scales();
      forEachNewRow(
          (from, to, position) -> {
            IntToDoubleFunction scale = c -> scales[per.index(target.shape, to + c)];
            Span row = new Span(type, 0, channels, scale, dynamic && target.quantised != null);
            verifySpan(row, stored, from, to, position);
          });
    }

    private void verifyMla656(byte[] bytes) {
      float[] stored = Mla656.unscaled(bytes);
      forEachNewRow(
          (from, to, position) -> {
            for (int first = 0; first < Mla656.LATENT; first += Mla656.GROUP) {
              float scale = Mla656.scales(bytes, to / channels)[first / Mla656.GROUP];
              Span group = new Span(DataType.E4M3, first, first + Mla656.GROUP, c -> scale, true);
              verifySpan(group, stored, from, to, position);
            }
            Span rotary = new Span(DataType.BF16, Mla656.LATENT, channels, c -> 1, false);
            verifySpan(rotary, stored, from, to, position);
          });
    }

    private void verifySpan(Span span, float[] stored, int from, int to, int position) {
      DataType type = span.type;
      CacheFormat format = target.quantised == null ? null : target.quantised.format;
      double leastScale = 0;
      for (int c = span.first; c < span.end; c++) {
        double[] terms = terms(from, c, position);
        double x = terms[0] + terms[1];
        double scale = span.scale.applyAsDouble(c);
        double zero =
            format == null ? 0 : target.quantised.zeros[format.zeros().index(target.shape, to + c)];
        double steps = x == 0 ? 0 : x / scale;
        boolean exact = terms[1] == 0 && scale == 1 && zero == 0;
        double size = x == 0 ? 0 : (Math.abs(terms[0]) + Math.abs(terms[1])) / scale;
        double slack = exact ? 0 : SLACK * (size + Math.abs(zero));
        float low = Numbers.round((float) (steps + zero - slack), type);
        float high = Numbers.round((float) (steps + zero + slack), type);
        if (!(low <= stored[to + c] && stored[to + c] <= high && Double.isFinite(scale))) {
          throw new AssertionError(
              "%s holds %s in row %s, channel %s, with scale %s; expected %s to %s for %s"
                  .formatted(name, stored[to + c], to / channels, c, scale, low, high, x));
        }
        if (span.isFitted) {
          double room =
              (x > 0 ? Numbers.format(type).highest() : Numbers.format(type).lowest()) - zero;
          leastScale = Math.max(leastScale, x / room);
        }
      }
      if (leastScale > 0) {
        assertThat(span.scale.applyAsDouble(span.first) / leastScale)
            .as("the scale of row %s of %s, over the least that fits", to / channels, name)
            .isBetween(0.9999, 1.01);
      }
    }

    /** The two terms of a rotated channel; or the channel and 0. */
    private double[] terms(int row, int channel, int position) {
      double x = source.data[row + channel];
      int i = channel - start;
      if (i < 0 || i >= 2 * rotatedPairs) {
        return new double[] {x, 0};
      }
      boolean halves = pairing == Pairing.HALVES;
      int pair = halves ? i % pairs : i / 2;
      int sign = (halves ? i < pairs : i % 2 == 0) ? -1 : 1;
      double other = source.data[row + channel - sign * (halves ? pairs : 1)];
      return new double[] {x * table(position, pair, 0), sign * other * table(position, pair, 1)};
    }

    private void forEachNewRow(NewRow visitor) {
      for (int b = 0; b < problem.batch(); b++) {
        for (int i = 0; b != refused && i < problem.queries.lengths()[b]; i++) {
          int place = before(b) + i;
          int position = givenPositions == null ? place : givenPositions[source.starts[b] + i];
          for (int head = 0; head < target.shape[2]; head++) {
            visitor.visit(source.at(b, i, head), target.at(b, inPlace ? i : place, head), position);
          }
        }
      }
    }
  }
}
