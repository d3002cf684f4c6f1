package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;

import java.util.Arrays;
import java.util.List;
import org.flashattn.ExpectedGradients.Gradient;
import org.flashattn.ExpectedRows.Row;
import org.flashattn.testkit.VectorSum;
import org.junit.jupiter.api.Test;

/** The checks that the other tests rely on do find wrong results. */
class ComparisonTest {
  private final Workload workload = new Workload(Problem.dense(1, 40, 50).heads(1, 1));
  private final Comparison comparison = new Comparison(workload, "a case");

  @Test
  void referenceMatchesASumWorkedByHand() {
    Problem problem = Problem.dense(1, 2, 2).heads(1, 1).size(1).scale(Math.log(3)).causal();
    problem.edit(
        "scores 0 and ln 3",
        data -> {
          data.q.fill(1);
          data.k.edit((k, at, key, head) -> k[at] = (float) key);
          data.v.edit((v, at, key, head) -> v[at] = 4 + 4f * key);
        });
    ExpectedRows reference = new Workload(problem).reference();

    assertThat(reference.rows.get(0).out[0]).isCloseTo(4, within(1e-12));
    assertThat(reference.rows.get(1).out[0]).isCloseTo(7, within(1e-12));
    assertThat(reference.rows.get(1).lse).isCloseTo(Math.log(4), within(1e-12));
  }

  @Test
  void referenceAppliesSoftcapThenAlibiThenSinks() {
    Problem problem = Problem.dense(1, 1, 2).heads(1, 1).size(1).scale(100);
    problem.softcap(2).alibi().sinks(2);
    problem.edit("ones", data -> List.of(data.q, data.k, data.v).forEach(input -> input.fill(1)));
    Row row = new Workload(problem).reference().rows.get(0);

    double keys = 1 + Math.exp(-1.0 / 256);
    assertThat(row.lse).isCloseTo(2 + Math.log(keys + 1), within(1e-12));
    assertThat(row.out[0]).isCloseTo(keys / (keys + 1), within(1e-12));
  }

  @Test
  void findsOneWrongElement() {
    float[] out = rightOutput(1);
    comparison.output(out);
    for (float wrong : new float[] {out[3 * 64 + 5] + 0.02f, Float.NaN}) {
      out[3 * 64 + 5] = wrong;
      Expect.thrown(
          AssertionError.class, () -> comparison.output(out), "a case", "query 3", "channel 5");
    }
  }

  @Test
  void findsASmallErrorInEveryElement() {
    Expect.thrown(
        AssertionError.class, () -> comparison.output(rightOutput(1.007)), "relative error");
  }

  @Test
  void findsAWrongLse() {
    float[] lse = new float[40];
    workload.reference().rows.forEach(row -> lse[row.query] = (float) row.lse);
    comparison.lse(lse);
    lse[7] += 1e-3f;
    Expect.thrown(AssertionError.class, () -> comparison.lse(lse), "lse", "query 7");
  }

  @Test
  void findsUnwrittenRowsAndStrayWrites() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      Rig rig = new Rig(stream, workload);
      Expect.thrown(AssertionError.class, rig::verify, "query 0", "unwritten");

      long[] oneMore = {40 * 64 + 1};
      float[] ones = new float[40 * 64 + 1];
      Arrays.fill(ones, 1);
      rig.result.output().strided(oneMore, new long[] {1}).copyFrom(ones);
      Expect.thrown(AssertionError.class, rig::verify, "outside the tensor", "2560");
    }
  }

  /** The loss is the sum of d_out times out and of d_lse times lse. */
  @Test
  void referenceGradientsMatchFiniteDifferences() {
    Problem problem = Problem.dense(1, 5, 7).heads(2, 1).size(3).causal().featured();
    Workload data = new Workload(problem.backward().lseGradient());
    ExpectedGradients exact = data.gradients();
    List<float[]> inputs = List.of(data.q.data, data.k.data, data.v.data, problem.sinks);
    List<Gradient> gradients = List.of(exact.dq, exact.dk, exact.dv, exact.dSinks);
    for (int n = 0; n < inputs.size(); n++) {
      Gradient gradient = gradients.get(n);
      float[] expected = flat(gradient, 1);
      for (int at = 0; at < expected.length; at++) {
        assertThat((double) expected[at])
            .as("element %s of gradient %s", at, n)
            .isCloseTo(slope(data, inputs.get(n), at), within(1e-5));
      }
    }
  }

  @Test
  void findsWrongGradientsAndSaysWhere() {
    Workload data = new Workload(Problem.dense(1, 40, 50).heads(1, 1).backward());
    ExpectedGradients exact = data.gradients();
    float[] dk = flat(exact.dk, 1);
    GradientComparison.verify(data, "a case", List.of(flat(exact.dq, 1), dk, flat(exact.dv, 1)));

    Arrays.fill(dk, 16 * 64, 32 * 64, Float.NaN);
    List<float[]> wrong = List.of(flat(exact.dq, 1), dk, flat(exact.dv, 1.0118));
    Expect.thrown(
        AssertionError.class,
        () -> GradientComparison.verify(data, "a case", wrong),
        "dk at sequence 0, token 16",
        "1024 are off, over sequence 0; token 16-31; head 0; channel 0-63",
        "dv ");
  }

  private static float[] flat(Gradient gradient, double factor) {
    float[] values = new float[gradient.rows.length * gradient.channels];
    for (int at = 0; at < values.length; at++) {
      VectorSum row = gradient.rows[at / gradient.channels];
      values[at] = row == null ? 0 : (float) (factor * row.value()[at % gradient.channels]);
    }
    return values;
  }

  private static double slope(Workload data, float[] input, int at) {
    float middle = input[at];
    float above = middle + 0x1p-10f;
    float below = middle - 0x1p-10f;
    input[at] = above;
    double rise = loss(data);
    input[at] = below;
    rise -= loss(data);
    input[at] = middle;
    return rise / ((double) above - below);
  }

  private static double loss(Workload data) {
    double loss = 0;
    for (Row row : new ExpectedRows(data).rows) {
      loss += row.lse * data.dLse.data[data.dLse.at(0, row.query, row.head)];
      for (int c = 0; c < row.out.length; c++) {
        loss += row.out[c] * data.dOut.data[data.dOut.at(0, row.query, row.head) + c];
      }
    }
    return loss;
  }

  private float[] rightOutput(double factor) {
    float[] out = new float[40 * 64];
    for (Row row : workload.reference().rows) {
      for (int c = 0; c < 64; c++) {
        out[row.query * 64 + c] = Numbers.round((float) (factor * row.out[c]), DataType.BF16);
      }
    }
    return out;
  }
}
