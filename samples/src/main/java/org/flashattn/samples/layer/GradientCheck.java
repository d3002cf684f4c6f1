package org.flashattn.samples.layer;

import java.util.ArrayList;
import java.util.List;
import java.util.SplittableRandom;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionResult;
import org.flashattn.Tensor;

/**
 * Holds a few rows of one key head's gradients against their definition, computed in fp64.
 *
 * <p>A query's gradient is computed from the inputs alone. A key's needs the softmax of every
 * query, which would take quadratic time, and so starts from forward's output and lse.
 *
 * <p>A row can cancel to 0, as a causal sequence's first dq does. So errors count against the usual
 * size of a channel under standard normal inputs: the root of the sum of P^2.
 */
final class GradientCheck {
  private final LayerShape shape;
  private final int sequence;
  private final int keyHead;
  private final int length;
  private final int size;
  private final double scale;
  private final float[] keys;
  private final float[] values;
  private final List<QueryHead> group = new ArrayList<>();

  /** Packed rows, a token each. */
  @SuppressWarnings("ArrayRecordComponent") // never compared or changed
  private record QueryHead(int number, float[] q, float[] out, float[] lse, float[] dOut) {}

  GradientCheck(Layer layer, AttentionResult result, Tensor dOut, int sequence, int keyHead) {
    shape = layer.shape();
    this.sequence = sequence;
    this.keyHead = keyHead;
    length = shape.lengths().get(sequence);
    size = shape.headSize();
    scale = 1 / Math.sqrt(size);
    keys = read(layer.k(), keyHead);
    values = read(layer.v(), keyHead);
    int ratio = shape.queryHeads() / shape.keyHeads();
    for (int head = keyHead * ratio; head < (keyHead + 1) * ratio; head++) {
      group.add(
          new QueryHead(
              head,
              read(layer.q(), head),
              read(result.output(), head),
              read(result.lse(), head),
              read(dOut, head)));
    }
  }

  /** Checks the last query and the first key, which have the longest sums, and one at random. */
  double largestError(AttentionGradients gradients) {
    SplittableRandom random = new SplittableRandom(sequence);
    QueryHead head = group.get(random.nextInt(group.size()));
    double ends = Math.max(checkQuery(gradients, head, length - 1), checkKey(gradients, 0));
    int token = random.nextInt(length);
    return Math.max(ends, Math.max(checkQuery(gradients, head, token), checkKey(gradients, token)));
  }

  private double checkQuery(AttentionGradients gradients, QueryHead head, int query) {
    int first = shape.mask().firstKey(query);
    int end = shape.mask().endKey(query, length);
    double[] weights = new double[end];
    double[] dP = new double[end];
    double sum = 0;
    double delta = 0;
    for (int key = first; key < end; key++) {
      weights[key] = Math.exp(scale * dot(head.q(), query, keys, key));
      dP[key] = dot(head.dOut(), query, values, key);
      sum += weights[key];
      delta += weights[key] * dP[key];
    }
    delta /= sum;
    double[] dq = new double[size];
    double squares = 0;
    for (int key = first; key < end; key++) {
      double p = weights[key] / sum;
      add(dq, scale * p * (dP[key] - delta), keys, key);
      squares += p * p;
    }
    return compare("dq", gradients.q(), head.number(), query, dq, squares);
  }

  private double checkKey(AttentionGradients gradients, int key) {
    double[] dk = new double[size];
    double[] dv = new double[size];
    double squares = 0;
    for (QueryHead head : group) {
      for (int query = 0; query < length; query++) {
        if (shape.mask().firstKey(query) <= key && key < shape.mask().endKey(query, length)) {
          double p = Math.exp(scale * dot(head.q(), query, keys, key) - head.lse()[query]);
          double dP = dot(head.dOut(), query, values, key);
          double delta = dot(head.dOut(), query, head.out(), query);
          add(dk, scale * p * (dP - delta), head.q(), query);
          add(dv, p, head.dOut(), query);
          squares += p * p;
        }
      }
    }
    return Math.max(
        compare("dk", gradients.k(), keyHead, key, dk, squares),
        compare("dv", gradients.v(), keyHead, key, dv, squares));
  }

  private double compare(
      String name, Tensor gradient, int head, int token, double[] expected, double squares) {
    return Tolerance.check(
        name + " of token " + token + " of head " + head + " of sequence " + sequence,
        shape.headOf(gradient, sequence, head).select(0, token),
        expected,
        Math.sqrt(squares));
  }

  private float[] read(Tensor tensor, int head) {
    return shape.headOf(tensor, sequence, head).toFloatArray();
  }

  private double dot(float[] left, int leftRow, float[] right, int rightRow) {
    double sum = 0;
    for (int d = 0; d < size; d++) {
      sum += (double) left[leftRow * size + d] * right[rightRow * size + d];
    }
    return sum;
  }

  private void add(double[] sum, double factor, float[] rows, int row) {
    for (int d = 0; d < size; d++) {
      sum[d] += factor * rows[row * size + d];
    }
  }
}
