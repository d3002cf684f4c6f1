package org.flashattn.samples.layer;

import java.util.SplittableRandom;
import java.util.function.IntUnaryOperator;
import java.util.stream.IntStream;
import org.flashattn.Tensor;
import org.flashattn.samples.cli.Text;

/** Holds a few rows of a layer's output against the definition of attention, computed in fp64. */
final class SampledCheck {
  /** Packed rows of keys and of values, and the row that holds each key of a sequence. */
  @SuppressWarnings("ArrayRecordComponent") // never compared or changed
  record Head(float[] keys, float[] values, IntUnaryOperator rowOf) {}

  /** Where the keys and values come from. */
  interface Heads {
    Head read(int sequence, int keyHead);
  }

  private final LayerShape shape;
  private final Scoring scoring;
  private final Tensor q;
  private final Tensor out;
  private final Heads keyHeads;
  private final SplittableRandom random = new SplittableRandom(1);

  SampledCheck(LayerShape shape, Scoring scoring, Tensor q, Tensor out, Heads keyHeads) {
    this.shape = shape;
    this.scoring = scoring;
    this.q = q;
    this.out = out;
    this.keyHeads = keyHeads;
  }

  /** Checks the batch's first head, its last, and one at random. */
  double largestError() {
    int sequences = shape.lengths().size();
    int heads = shape.queryHeads();
    double ends = Math.max(checkHead(0, 0), checkHead(sequences - 1, heads - 1));
    return Math.max(ends, checkHead(random.nextInt(sequences), random.nextInt(heads)));
  }

  /** Checks a head's first query, its last, and two at random. */
  private double checkHead(int sequence, int head) {
    Head keyHead = keyHeads.read(sequence, head / (shape.queryHeads() / shape.keyHeads()));
    Tensor queries = shape.headOf(q, sequence, head);
    Tensor outputs = shape.headOf(out, sequence, head);
    int length = shape.lengths().get(sequence);
    int rows = (int) queries.size(0);
    IntStream sample = IntStream.of(0, random.nextInt(rows), random.nextInt(rows), rows - 1);
    double largest = 0;
    for (int row : sample.distinct().toArray()) {
      float[] query = queries.select(0, row).toFloatArray();
      double[] expected = attend(query, head, length - rows + row, keyHead, length);
      double error = relativeError(outputs.select(0, row).toFloatArray(), expected);
      if (Double.isNaN(error) || error > tolerance()) {
        throw new IllegalStateException(
            Text.format(
                "wrong result: query %d of head %d of sequence %d has relative error %.1e, over"
                    + " %.1e",
                row, head, sequence, error, tolerance()));
      }
      largest = Math.max(largest, error);
    }
    return largest;
  }

  /** Four roundings to a 16-bit type; for fp32, room for long sums and a fast exponential. */
  private double tolerance() {
    return switch (out.type()) {
      case BF16 -> 4 * 0x1p-8;
      case FP16 -> 4 * 0x1p-11;
      default -> 1e-4;
    };
  }

  private double[] attend(float[] query, int head, int position, Head keyHead, int length) {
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
          scoring.score(dot / Math.sqrt(size), Math.abs(position - key), head, shape.queryHeads());
      max = Math.max(max, scores[key]);
    }
    double[] mean = new double[size];
    double sum = 0;
    for (int key = first; key < end; key++) {
      int at = keyHead.rowOf().applyAsInt(key) * size;
      double weight = Math.exp(scores[key] - max);
      sum += weight;
      for (int d = 0; d < size; d++) {
        mean[d] += weight * keyHead.values()[at + d];
      }
    }
    for (int d = 0; d < size; d++) {
      mean[d] /= sum;
    }
    return mean;
  }

  private static double relativeError(float[] actual, double[] expected) {
    double error = 0;
    double norm = Double.MIN_NORMAL;
    for (int d = 0; d < expected.length; d++) {
      error += (actual[d] - expected[d]) * (actual[d] - expected[d]);
      norm += expected[d] * expected[d];
    }
    return Math.sqrt(error / norm);
  }
}
