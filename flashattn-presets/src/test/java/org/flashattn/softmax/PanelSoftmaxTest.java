package org.flashattn.softmax;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Arrangement.GAPS_OF_4;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Arrangement.TRANSPOSED;
import static org.flashattn.fixtures.Arrangement.WRITABLE;
import static org.flashattn.fixtures.RandomProblems.pick;
import static org.flashattn.fixtures.Scores.typeInTurn;

import java.util.List;
import java.util.Random;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.Softmax;
import org.flashattn.SoftmaxResult;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.OnEveryInstructionSet;
import org.flashattn.fixtures.Scores;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;

/** The CPU's softmax of short or strided rows, which gives each row a lane. */
@Tag("kernels")
class PanelSoftmaxTest {
  @OnEveryInstructionSet
  void shortRowsInAnyLayout(Target target) {
    for (int columns = 1; columns <= 129; columns++) {
      Random random = new Random(columns * 7919L);
      new SoftmaxRig(draw(random, columns))
          .arranged(pick(random, WRITABLE), pick(random, WRITABLE))
          .inPlace(random.nextBoolean())
          .check(target);
    }
  }

  @OnEveryInstructionSet
  void stridedRowsOfOneTileOrMore(Target target) {
    Random random = new Random(5);
    for (int columns : new int[] {3, 200, 1024, 1025, 2100}) {
      for (Arrangement other : List.of(PACKED, GAPS_OF_4)) {
        new SoftmaxRig(draw(random, columns)).arranged(TRANSPOSED, other).check(target);
        new SoftmaxRig(draw(random, columns)).arranged(other, TRANSPOSED).check(target);
        new SoftmaxRig(draw(random, columns))
            .arranged(TRANSPOSED, TRANSPOSED)
            .inPlace(other == PACKED)
            .check(target);
      }
    }
  }

  @OnEveryInstructionSet
  void infinitiesHugeLogitsAndAnyScale(Target target) {
    double hidden = Double.NEGATIVE_INFINITY;
    int turn = 0;
    for (int n : new int[] {7, 1500}) {
      for (double scale : new double[] {0, -0.7, 1e-30, 300, -1e30}) {
        Scores scores = new Scores(typeInTurn(turn++), 1, 1, 10, n).causal(n - 12L).scale(scale);
        new SoftmaxRig(scores).arranged(TRANSPOSED, PACKED).check(target);
      }
      for (DataType type : Scores.TYPES) {
        double huge = type == FP16 ? 60_000 : 3e38;
        Scores scores =
            new Scores(type, 1, 1, 10, n)
                .plus(
                    i ->
                        switch (i / n % 5) {
                          case 0 -> hidden;
                          case 1 -> i % n == n - 2 ? 0 : hidden;
                          case 2 -> 200.0 * (i % n) / n;
                          case 3 -> i % n == n / 2 ? huge : -huge;
                          default -> huge;
                        });
        new SoftmaxRig(scores).arranged(TRANSPOSED, PACKED).check(target);
      }
    }
  }

  @OnEveryInstructionSet
  void aNanSpoilsOnlyWhatItsRowSees(Target target) {
    try (DeviceStream stream = target.open()) {
      float[] values = new float[16];
      values[0] = Float.NaN;
      Tensor scores = stream.tensor(FP32, 8, 2).copyFrom(values);
      SoftmaxResult result = SoftmaxResult.of(stream.tensor(FP32, 8, 2), stream.tensor(FP32, 8));
      PreparedCall call = Softmax.causal().diagonal(0).prepare(stream, scores, result);
      call.run();
      assertThat(call.plan().kernel()).contains("panels");
      assertThat(result.lse().toFloatArray()[0]).isNaN();
      assertThat(result.probabilities().toFloatArray()).startsWith(Float.NaN, 0, 0.5f, 0.5f);
    }
  }

  private static Scores draw(Random random, int columns) {
    int rows = random.nextInt(8, random.nextInt(4) == 0 ? 150 : 40);
    Scores scores = new Scores(pick(random, Scores.TYPES), 1, random.nextInt(1, 3), rows, columns);
    if (random.nextBoolean()) {
      scores.causal(random.nextBoolean() ? null : random.nextLong(-5, columns));
    }
    return scores.scale(random.nextDouble(-2, 2));
  }
}
