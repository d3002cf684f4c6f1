package org.flashattn.samples.check;

import java.util.ArrayList;
import java.util.List;
import java.util.SplittableRandom;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionResult;
import org.flashattn.Tensor;
import org.flashattn.testkit.AttentionRow;
import org.flashattn.testkit.KeyRange;
import org.flashattn.testkit.Query;
import org.flashattn.testkit.RowGradients;
import org.flashattn.testkit.Rows;
import org.flashattn.testkit.VectorSum;
import org.flashattn.testkit.Vectors;

/**
 * Holds a few rows of one key head's gradients against the reference.
 *
 * <p>A query's gradient is computed from the inputs alone. A key's needs the softmax of every
 * query, which would take quadratic time, and so starts from forward's output and lse.
 *
 * <p>A row can cancel to 0, as a causal sequence's first dq does. So errors count against the usual
 * size of a channel under standard normal inputs: the root of the sum of P^2.
 */
public final class GradientCheck {
  private final Shape shape;
  private final int sequence;
  private final int keyHead;
  private final int length;
  private final Rows keys;
  private final Rows values;
  private final List<QueryHead> group = new ArrayList<>();

  private record QueryHead(int number, Rows q, Rows out, Rows lse, Rows dOut) {}

  /** As {@link OutputCheck#largestError}, for the batch's first key head and its last. */
  public static double largestError(
      Activations x, AttentionResult result, Tensor dOut, AttentionGradients gradients) {
    Shape shape = x.shape();
    return Math.max(
        new GradientCheck(x, result, dOut, 0, 0).check(gradients),
        new GradientCheck(x, result, dOut, shape.batch() - 1, shape.keyHeads() - 1)
            .check(gradients));
  }

  private GradientCheck(
      Activations x, AttentionResult result, Tensor dOut, int sequence, int keyHead) {
    shape = x.shape();
    this.sequence = sequence;
    this.keyHead = keyHead;
    length = shape.lengths().get(sequence);
    keys = read(x.k(), keyHead);
    values = read(x.v(), keyHead);
    for (int head = 0; head < shape.queryHeads(); head++) {
      if (shape.keyHeadOf(head) == keyHead) {
        group.add(
            new QueryHead(
                head,
                read(x.q(), head),
                read(result.output(), head),
                read(result.lse(), head),
                read(dOut, head)));
      }
    }
  }

  /** Checks the last query and the first key, which have the longest sums, and one at random. */
  private double check(AttentionGradients gradients) {
    SplittableRandom random = new SplittableRandom(sequence);
    QueryHead head = group.get(random.nextInt(group.size()));
    double ends = Math.max(checkQuery(gradients, head, length - 1), checkKey(gradients, 0));
    int token = random.nextInt(length);
    return Math.max(ends, Math.max(checkQuery(gradients, head, token), checkKey(gradients, token)));
  }

  private double checkQuery(AttentionGradients gradients, QueryHead head, int query) {
    AttentionRow row =
        new Query(head.q().get(query), keys, shape.window().keysSeenFrom(query, length)).attend();
    VectorSum dq = row.backward(values, row.output(values).value(), head.dOut().get(query), 0).dq();
    double[] p = row.softmax().probabilities();
    return compare("dq", gradients.q(), head.number(), query, dq, Vectors.dot(p, p));
  }

  private double checkKey(AttentionGradients gradients, int key) {
    VectorSum dk = new VectorSum(shape.headSize());
    VectorSum dv = new VectorSum(shape.headSize());
    double squares = 0;
    for (QueryHead head : group) {
      for (int query = 0; query < length; query++) {
        if (shape.window().keysSeenFrom(query, length).contains(key)) {
          AttentionRow row =
              new Query(head.q().get(query), keys, new KeyRange(key, key + 1))
                  .attendGiven(head.lse().get(query)[0]);
          RowGradients terms =
              row.backward(values, head.out().get(query), head.dOut().get(query), 0);
          terms.addDk(key, dk);
          terms.addDv(key, dv);
          squares += row.probability(key) * row.probability(key);
        }
      }
    }
    return Math.max(
        compare("dk", gradients.k(), keyHead, key, dk, squares),
        compare("dv", gradients.v(), keyHead, key, dv, squares));
  }

  private double compare(
      String name, Tensor gradient, int head, int token, VectorSum expected, double squares) {
    Tensor row = shape.headOf(gradient, sequence, head).select(0, token);
    return Tolerance.require(
        name + " of token " + token + " of head " + head + " of sequence " + sequence,
        Tolerance.deviation(row, expected.value()).relative(shape.headSize() * squares),
        Tolerance.of(row.type()));
  }

  private Rows read(Tensor tensor, int head) {
    float[] numbers = shape.headOf(tensor, sequence, head).toFloatArray();
    return Rows.packed(numbers, numbers.length / length);
  }
}
