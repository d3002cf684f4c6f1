package org.flashattn.numerics;

import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Problem.dense;

import java.util.Arrays;
import java.util.List;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.fixtures.BackwardRig;
import org.flashattn.fixtures.Mismatches;
import org.flashattn.fixtures.Numbers;
import org.flashattn.fixtures.OnEveryTarget;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.flashattn.fixtures.Workload;
import org.flashattn.testkit.Vectors;
import org.junit.jupiter.api.Tag;

/**
 * Rows whose weights depend on how fp32 rounds their scores, so that no reference knows them.
 * Whichever forward has used, they sum to 1, and the probabilities and backward have the same.
 * Value j is 1 in channel j alone, which makes the output those weights.
 */
@Tag("kernels")
class RoundedScoresTest {
  /** The last is for fp32. */
  private static final int[] SIZES = {64, 128, 256, 100};

  /** Beside it, scores are multiples of 64. */
  @OnEveryTarget
  void underABiasOfMinusABillion(Target target) {
    for (int size : SIZES) {
      check(target, problem(140, size).bias(Table.farRows(-1e9f)));
      check(
          target,
          problem(140, size)
              .bias(Table.farRows(-1e9f))
              .alibi()
              .edit("q times 32", data -> data.q.multiply(32)));
    }
  }

  /** Kernels that sum in other orders then differ by many roundings of a row's only score. */
  @OnEveryTarget
  void whereHugeTermsNearlyCancel(Target target) {
    for (int size : SIZES) {
      for (int queries : new int[] {3, 16, size}) {
        Problem problem = problem(queries, size).causal().left(0).scale(0x1p30);
        check(
            target, problem.edit("q nearly at right angles to k", RoundedScoresTest::turnQueries));
      }
    }
  }

  private static Problem problem(int queries, int size) {
    Problem problem = dense(1, queries, size).heads(1, 1).size(size);
    problem.type(size == 100 ? DataType.FP32 : Variants.sixteenBit(size / 64));
    return problem
        .probabilities(PACKED)
        .backward()
        .edit("one-hot v", RoundedScoresTest::makeOneHot);
  }

  /** Takes most of its own key's direction out of each query. */
  private static void turnQueries(Workload data) {
    data.q.edit(
        (q, at, query, head) -> {
          double[] own = data.k.rows(0, 0).get(query + (int) data.problem.diagonalOf(0));
          double[] asking = Vectors.widen(Arrays.copyOfRange(q, at, at + own.length));
          double along = Vectors.dot(asking, own) / Vectors.dot(own, own);
          for (int c = 0; c < own.length; c++) {
            q[at + c] -= (float) (0.99 * along * own[c]);
          }
        });
  }

  private static void check(Target target, Problem problem) {
    try (DeviceStream stream = target.open()) {
      check(new Rig(stream, problem));
    }
  }

  private static void makeOneHot(Workload data) {
    data.v.fill(0);
    data.v.edit((v, at, key, head) -> v[at + key] = 1);
  }

  private static void check(Rig rig) {
    rig.call.run();
    BackwardRig backward = new BackwardRig(rig);
    backward.call.run();
    Problem problem = rig.workload.problem;
    int queries = problem.queries.tokens();
    int keys = problem.valueSize;
    float[] weights = rig.output();
    float[] probs = rig.result.probabilities().toFloatArray();
    float[] dOut = rig.workload.dOut.data;
    float[] dv = backward.read().get(2);
    // Each side has rounded the weights, and then its result.
    double relative = 4 * Numbers.roundoff(problem.type);

    Mismatches wrongSums = new Mismatches("the weights' sum", "query");
    Mismatches wrongProbs = new Mismatches("probs", "query", "key");
    for (int query = 0; query < queries; query++) {
      double sum = 0;
      for (int key = 0, at = query * keys; key < keys; key++, at++) {
        sum += weights[at];
        check(wrongProbs, probs[at], weights[at], relative * weights[at], query, key);
      }
      check(wrongSums, (float) sum, 1, relative, query);
    }
    Mismatches wrongDv = new Mismatches("dv", "key", "channel");
    for (int key = 0; key < keys; key++) {
      for (int c = 0; c < keys; c++) {
        double expected = 0;
        double magnitude = 0;
        for (int query = 0; query < queries; query++) {
          double term = (double) weights[query * keys + key] * dOut[query * keys + c];
          expected += term;
          magnitude += Math.abs(term);
        }
        check(wrongDv, dv[key * keys + c], expected, relative * magnitude, key, c);
      }
    }
    List.of(wrongSums, wrongProbs, wrongDv).forEach(it -> it.requireNone(backward.toString()));
  }

  private static void check(
      Mismatches wrong, float actual, double expected, double bound, int... at) {
    if (Mismatches.isOff(actual, expected, bound + 1e-6)) {
      wrong.add(actual, expected, bound + 1e-6, at);
    }
  }
}
