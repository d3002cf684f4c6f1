package org.flashattn.samples.layer;

import java.util.SplittableRandom;
import org.flashattn.Tensor;
import org.flashattn.samples.cli.Text;

/** Holds a few rows of a layer's output against the definition of attention, computed in fp64. */
final class SampledCheck {
  private final Layer layer;
  private final LayerShape shape;
  private final SplittableRandom random = new SplittableRandom(1);

  SampledCheck(Layer layer) {
    this.layer = layer;
    this.shape = layer.shape();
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
    int keyHead = head / (shape.queryHeads() / shape.keyHeads());
    Tensor queries = headOf(layer.q(), sequence, head);
    Tensor outputs = headOf(layer.out(), sequence, head);
    float[] keys = headOf(layer.k(), sequence, keyHead).toFloatArray();
    float[] values = headOf(layer.v(), sequence, keyHead).toFloatArray();
    int length = shape.lengths().get(sequence);
    double largest = 0;
    for (int row : new int[] {0, random.nextInt(length), random.nextInt(length), length - 1}) {
      float[] query = queries.select(0, row).toFloatArray();
      double[] expected =
          attend(query, keys, values, shape.mask().firstKey(row), shape.mask().endKey(row, length));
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
    return switch (layer.out().type()) {
      case BF16 -> 4 * 0x1p-8;
      case FP16 -> 4 * 0x1p-11;
      default -> 1e-4;
    };
  }

  /** Views one head of one sequence as [tokens, head size]. */
  private Tensor headOf(Tensor tensor, int sequence, int head) {
    int[] offsets = shape.offsets();
    Tensor tokens =
        shape.isRagged()
            ? tensor.slice(0, offsets[sequence], offsets[sequence + 1])
            : tensor.select(0, sequence);
    return tokens.select(1, head);
  }

  private static double[] attend(float[] query, float[] keys, float[] values, int first, int end) {
    int size = query.length;
    double[] scores = new double[end];
    double max = Double.NEGATIVE_INFINITY;
    for (int key = first; key < end; key++) {
      double dot = 0;
      for (int d = 0; d < size; d++) {
        dot += (double) query[d] * keys[key * size + d];
      }
      scores[key] = dot / Math.sqrt(size);
      max = Math.max(max, scores[key]);
    }
    double[] out = new double[size];
    double sum = 0;
    for (int key = first; key < end; key++) {
      double weight = Math.exp(scores[key] - max);
      sum += weight;
      for (int d = 0; d < size; d++) {
        out[d] += weight * values[key * size + d];
      }
    }
    for (int d = 0; d < size; d++) {
      out[d] /= sum;
    }
    return out;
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
