package org.flashattn.samples.layer;

import java.util.Optional;
import java.util.SplittableRandom;
import java.util.function.IntUnaryOperator;
import java.util.stream.IntStream;
import org.flashattn.Precision;
import org.flashattn.Tensor;

/** Holds a few rows of a layer's output against the definition of attention, computed in fp64. */
final class SampledCheck {
  /**
   * Packed rows of keys and of values, and the row that holds each key of a sequence. The rows have
   * one size, and the output may have only the values' first channels.
   */
  @SuppressWarnings("ArrayRecordComponent") // never compared or changed
  record Head(float[] keys, float[] values, IntUnaryOperator rowOf) {}

  /** Where the keys and values come from. */
  interface Heads {
    Head read(int sequence, int keyHead);
  }

  /** Multiply-adds beyond which {@link #deviation} samples the queries. */
  private static final double MEASURING_BUDGET = 2e9;

  private final LayerShape shape;
  private final Scoring scoring;
  private final Optional<Tensor> bias;
  private final Tensor q;
  private final Tensor out;
  private final Heads keyHeads;
  private final SplittableRandom random = new SplittableRandom(1);

  SampledCheck(
      LayerShape shape,
      Scoring scoring,
      Optional<Tensor> bias,
      Tensor q,
      Tensor out,
      Heads keyHeads) {
    this.shape = shape;
    this.scoring = scoring;
    this.bias = bias;
    this.q = q;
    this.out = out;
    this.keyHeads = keyHeads;
  }

  /** Checks the batch's first head, its last, and one at random. */
  double largestError(Precision precision) {
    int sequences = shape.lengths().size();
    int heads = shape.queryHeads();
    double ends =
        Math.max(checkHead(0, 0, precision), checkHead(sequences - 1, heads - 1, precision));
    return Math.max(ends, checkHead(random.nextInt(sequences), random.nextInt(heads), precision));
  }

  /** Measures the first sequence's first heads, on evenly spaced queries if it is long. */
  Deviation deviation(int heads) {
    int length = shape.lengths().get(0);
    double work = (double) length * length * heads * shape.headSize();
    int step = (int) Math.min(Math.ceil(work / MEASURING_BUDGET), length);
    double errors = 0;
    double values = Double.MIN_NORMAL;
    double worst = 0;
    for (int head = 0; head < heads; head++) {
      Head keyHead = keyHeads.read(0, head / (shape.queryHeads() / shape.keyHeads()));
      double headErrors = 0;
      double headValues = Double.MIN_NORMAL;
      for (int row = step / 2; row < length; row += step) {
        float[] query = shape.headOf(q, 0, head).select(0, row).toFloatArray();
        float[] actual = shape.headOf(out, 0, head).select(0, row).toFloatArray();
        double[] expected = attend(query, 0, head, row, keyHead);
        for (int d = 0; d < expected.length; d++) {
          headErrors += (actual[d] - expected[d]) * (actual[d] - expected[d]);
          headValues += expected[d] * expected[d];
        }
      }
      worst = Math.max(worst, Math.sqrt(headErrors / headValues));
      errors += headErrors;
      values += headValues;
    }
    if (!Double.isFinite(worst)) {
      throw new IllegalStateException("the output, or an input in " + q.type() + ", is not finite");
    }
    return new Deviation(Math.sqrt(errors / values), worst);
  }

  /** Checks a head's first query, its last, and two at random. */
  private double checkHead(int sequence, int head, Precision precision) {
    Head keyHead = keyHeads.read(sequence, head / (shape.queryHeads() / shape.keyHeads()));
    Tensor queries = shape.headOf(q, sequence, head);
    Tensor outputs = shape.headOf(out, sequence, head);
    int length = shape.lengths().get(sequence);
    int rows = (int) queries.size(0);
    IntStream sample = IntStream.of(0, random.nextInt(rows), random.nextInt(rows), rows - 1);
    double largest = 0;
    for (int row : sample.distinct().toArray()) {
      float[] query = queries.select(0, row).toFloatArray();
      double[] expected = attend(query, sequence, head, length - rows + row, keyHead);
      String name = "query " + row + " of head " + head + " of sequence " + sequence;
      double error = Tolerance.check(name, outputs.select(0, row), expected, 0, precision);
      largest = Math.max(largest, error);
    }
    return largest;
  }

  private double[] attend(float[] query, int sequence, int head, int position, Head keyHead) {
    int length = shape.lengths().get(sequence);
    float[] biases =
        bias.map(all -> all.select(0, 0).select(0, head).select(0, position).toFloatArray())
            .orElseGet(() -> new float[length]);
    int first = shape.mask().firstKey(position);
    int end = shape.mask().endKey(position, length);
    int size = query.length;
    double[] scores = new double[end];
    double max = Double.NEGATIVE_INFINITY;
    for (int key = first; key < end; key++) {
      int at = keyHead.rowOf().applyAsInt(key) * size;
      double dot = 0;
      for (int d = 0; d < size; d++) {
        dot += (double) query[d] * keyHead.keys()[at + d];
      }
      scores[key] =
          scoring.score(dot / Math.sqrt(size), Math.abs(position - key), head, shape.queryHeads())
              + biases[key];
      max = Math.max(max, scores[key]);
    }
    double[] mean = new double[(int) out.size(-1)];
    double sum = 0;
    for (int key = first; key < end; key++) {
      int at = keyHead.rowOf().applyAsInt(key) * size;
      double weight = Math.exp(scores[key] - max);
      sum += weight;
      weight *= scoring.gain(sequence, head, position, key);
      for (int d = 0; d < mean.length; d++) {
        mean[d] += weight * keyHead.values()[at + d];
      }
    }
    for (int d = 0; d < mean.length; d++) {
      mean[d] /= sum;
    }
    return mean;
  }
}
