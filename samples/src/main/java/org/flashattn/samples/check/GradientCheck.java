package org.flashattn.samples.check;

import java.util.ArrayList;
import java.util.List;
import java.util.SplittableRandom;
import java.util.function.BiConsumer;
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
  private final BiConsumer<Query, Place> options;
  private final int sequence;
  private final int keyHead;
  private final int length;
  private final Rows keys;
  private final Rows values;
  private final List<QueryHead> group = new ArrayList<>();

  private record QueryHead(int number, Rows q, Rows out, Rows lse, Rows dOut) {}

  /** As {@link OutputCheck#largestError}, for the batch's first key head and its last. */
  public static double largestError(
      Activations x,
      AttentionResult result,
      Tensor dOut,
      AttentionGradients gradients,
      BiConsumer<Query, Place> options) {
    Shape shape = x.shape();
    return Math.max(
        new GradientCheck(x, result, dOut, options, 0, 0).check(gradients),
        new GradientCheck(x, result, dOut, options, shape.batch() - 1, shape.keyHeads() - 1)
            .check(gradients));
  }

  /**
   * Checks the last query of the first sequence's first head in the gradient of a bias. A dense
   * batch shares the bias, and its heads may too; a ragged one is packed into a single sequence.
   */
  public static double biasError(
      Activations x,
      AttentionResult result,
      Tensor dOut,
      Tensor dBias,
      BiConsumer<Query, Place> options) {
    Shape shape = x.shape();
    int query = shape.lengths().get(0) - 1;
    int heads = dBias.size(1) == 1 ? shape.queryHeads() : 1;
    double[] expected = new double[Math.toIntExact(dBias.size(3))];
    for (int b = 0; b < (shape.isRagged() ? 1 : shape.batch()); b++) {
      for (int keyHead = 0; keyHead <= shape.keyHeadOf(heads - 1); keyHead++) {
        GradientCheck check = new GradientCheck(x, result, dOut, options, b, keyHead);
        check.group.stream().limit(heads).forEach(head -> check.addDBias(head, query, expected));
      }
    }
    Tensor row = dBias.select(0, 0).select(0, 0).select(0, query);
    return Tolerance.require(
        "the bias's gradient of query " + query,
        Tolerance.deviation(row, expected).relative(),
        Tolerance.of(x.q().type()));
  }

  private GradientCheck(
      Activations x,
      AttentionResult result,
      Tensor dOut,
      BiConsumer<Query, Place> options,
      int sequence,
      int keyHead) {
    shape = x.shape();
    this.options = options;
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
    AttentionRow row = query(head, query, shape.window().keysSeenFrom(query, length)).attend();
    VectorSum dq = backward(row, head, query).dq();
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
              query(head, query, new KeyRange(key, key + 1)).attendGiven(head.lse().get(query)[0]);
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

  private void addDBias(QueryHead head, int query, double[] sums) {
    KeyRange seen = shape.window().keysSeenFrom(query, length);
    RowGradients terms = backward(query(head, query, seen).attend(), head, query);
    for (int key = seen.first(); key < seen.end(); key++) {
      VectorSum term = new VectorSum(1);
      terms.addDBias(key, term);
      sums[key] += term.value()[0];
    }
  }

  private Query query(QueryHead head, int row, KeyRange seen) {
    Query query = new Query(head.q().get(row), keys, seen);
    options.accept(query, new Place(sequence, head.number(), row, row));
    return query;
  }

  private RowGradients backward(AttentionRow row, QueryHead head, int query) {
    return row.backward(values, row.output(values).value(), head.dOut().get(query), 0);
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
