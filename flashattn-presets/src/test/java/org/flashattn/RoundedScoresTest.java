package org.flashattn;

import static org.flashattn.Arrangement.PACKED;
import static org.flashattn.Problem.dense;

import java.util.List;
import org.junit.jupiter.api.Tag;

/**
 * Beside a bias of -1e9, fp32 rounds scores to multiples of 64, so no reference knows a row's
 * weights. Whichever forward has used, they sum to 1, and the probabilities and backward have the
 * same. Value j is 1 in channel j alone, which makes the output those weights.
 */
@Tag("kernels")
class RoundedScoresTest {
  private static final int QUERIES = 140;

  @OnEveryTarget
  void probabilitiesAndGradientsHaveTheWeightsOfForward(Target target) {
    for (int size : new int[] {64, 128, 256, 100}) {
      for (int spread : new int[] {1, 32}) {
        Problem problem = dense(1, QUERIES, size).heads(1, 1).size(size);
        problem.type(size == 100 ? DataType.FP32 : Variants.sixteenBit(size / 64));
        problem.bias(Table.farRows(-1e9f)).probabilities(PACKED).backward();
        problem.edit("q times " + spread, data -> data.q.multiply(spread));
        problem.edit("one-hot values", RoundedScoresTest::makeOneHot);
        try (DeviceStream stream = target.open()) {
          check(new Rig(stream, spread > 1 ? problem.alibi() : problem));
        }
      }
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
    int keys = problem.valueSize;
    float[] weights = rig.output();
    float[] probs = rig.result.probabilities().toFloatArray();
    float[] dOut = rig.workload.dOut.data;
    float[] dv = backward.read().get(2);
    // Each side has rounded the weights, and then its result.
    double relative = 4 * Numbers.roundoff(problem.type);

    Mismatches wrongSums = new Mismatches("the weights' sum", "query");
    Mismatches wrongProbs = new Mismatches("probs", "query", "key");
    for (int query = 0; query < QUERIES; query++) {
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
        for (int query = 0; query < QUERIES; query++) {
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
