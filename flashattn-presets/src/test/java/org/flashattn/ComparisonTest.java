package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;

import java.util.Arrays;
import java.util.List;
import org.flashattn.Reference.Row;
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
    Reference reference = new Workload(problem).reference();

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
