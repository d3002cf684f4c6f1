package org.flashattn.softmax;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Arrangement.SHIFTED_ONE_ELEMENT;
import static org.flashattn.fixtures.Arrangement.WRITABLE;
import static org.flashattn.fixtures.RandomProblems.pick;
import static org.flashattn.fixtures.Scores.TYPES;
import static org.flashattn.fixtures.Scores.typeInTurn;

import java.util.Random;
import org.flashattn.Backend;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Softmax;
import org.flashattn.SoftmaxResult;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryGpu;
import org.flashattn.fixtures.OnEveryTarget;
import org.flashattn.fixtures.RowOutputs;
import org.flashattn.fixtures.Scores;
import org.flashattn.fixtures.Target;
import org.flashattn.testkit.RowSoftmax;
import org.junit.jupiter.api.Tag;

/** Softmax and its extension, against fp64. */
@Tag("kernels")
class SoftmaxTest {
  /** On a GPU, a row of these lengths takes part of a warp, a block, and several blocks. */
  private static final int[] LENGTHS = {21, 3001, 70_001};

  private static SoftmaxRig rig(DataType type, int rows, int columns) {
    return new SoftmaxRig(new Scores(type, 1, 1, rows, columns));
  }

  @OnEveryTarget
  void eachPowerOfTwoAndItsNeighbours(Target target) {
    for (int power = 1; power <= 1 << 16; power *= 2) {
      for (DataType type : TYPES) {
        for (int columns = power - 1; columns <= power + 1; columns++) {
          rig(type, power <= 512 ? 35 : 2, columns).check(target);
        }
      }
    }
  }

  /** On a GPU: part of a warp, a block, a cluster and a cooperative grid. */
  @OnEveryDevice
  @Tag("racecheck")
  void eachHolderOfARow(Target target) {
    for (DataType type : TYPES) {
      for (int columns : new int[] {21, 3001, 70_001, 300_001}) {
        rig(type, 1, columns).extending(24).check(target);
      }
    }
  }

  @OnEveryDevice
  void longRows(Target target) {
    for (int bits = 17; bits <= 20; bits++) {
      for (int step = 0; step < 3; step++) {
        rig(typeInTurn(bits + step), 1, (1 << bits) + step - 1).check(target);
      }
    }
    rig(BF16, 1, 1 << 21).check(target);
    // Each of the CPU's spans has more than one piece.
    rig(BF16, 1, (1 << 22) + 1).inPlace(true).check(target);
  }

  /** 57,856 fp32 scores fill the shared memory of an H100's block, and a cluster has 8 blocks. */
  @OnEveryGpu
  void rowsAtTheEdgesOfSharedMemory(Target target) {
    int block = 57_856;
    if (target.device().backend() == Backend.SM90) {
      rig(FP32, 9, 8 * block).arranged(SHIFTED_ONE_ELEMENT, PACKED).check(target);
      rig(FP32, 15, 8 * block + 1).inPlace(true).check(target);
    } else {
      rig(FP32, 67, block).arranged(SHIFTED_ONE_ELEMENT, PACKED).check(target);
      rig(FP32, 67, block + 1).inPlace(true).check(target);
    }
    // More than the whole chip holds, as new columns and as old ones.
    rig(FP32, 1, 135 * block + 3).extending(5).inPlace(true).check(target);
    rig(FP32, 1, 5).extending(135 * block + 3).check(target);
  }

  @OnEveryDevice
  void manyRows(Target target) {
    rig(BF16, 70_001, 3).check(target);
    rig(FP32, 1100, 1001).check(target);
    rig(BF16, 140, 16_391).check(target);
  }

  @OnEveryTarget
  void anyLayoutInPlaceOrNot(Target target) {
    int turn = 0;
    for (Arrangement from : WRITABLE) {
      for (Arrangement to : WRITABLE) {
        Scores scores = new Scores(typeInTurn(turn++), 2, 3, 2, turn % 2 == 0 ? 77 : 520);
        new SoftmaxRig(scores).arranged(from, to).check(target);
      }
      for (int columns : LENGTHS) {
        Scores scores = new Scores(typeInTurn(turn++), 1, 1, 2, columns);
        new SoftmaxRig(scores).arranged(from, from).inPlace(true).check(target);
      }
      rig(typeInTurn(turn), 2, 40_003).arranged(from, PACKED).check(target);
    }
  }

  @OnEveryTarget
  void causalRowsIgnoreWhatIsHidden(Target target) {
    int turn = 0;
    for (int columns : LENGTHS) {
      for (Long diagonal : new Long[] {null, 0L, -2L, columns / 2L, 1L << 40, -(1L << 40)}) {
        int rows = columns < 100 ? 30 : 3;
        Scores scores = new Scores(typeInTurn(turn++), columns < 10_000 ? 2 : 1, 1, rows, columns);
        new SoftmaxRig(scores.causal(diagonal)).inPlace(turn % 2 == 0).check(target);
      }
    }
  }

  @OnEveryTarget
  void anyScale(Target target) {
    int turn = 0;
    for (double scale : new double[] {0, -0.7, 1e-30, 300, -1e30}) {
      for (int columns : LENGTHS) {
        Scores scores = new Scores(typeInTurn(turn++), 1, 1, 2, columns).causal(columns - 9L);
        new SoftmaxRig(scores.scale(scale)).check(target);
      }
      turn++;
    }
  }

  @OnEveryTarget
  void infinitiesAndHugeLogits(Target target) {
    double hidden = Double.NEGATIVE_INFINITY;
    for (int turn = 0; turn < 9; turn++) {
      DataType type = typeInTurn(turn);
      int n = LENGTHS[turn / 3];
      double huge = type == FP16 ? 60_000 : 3e38;
      Scores scores =
          new Scores(type, 1, 1, 6, n)
              .plus(
                  i ->
                      switch (i / n) {
                        case 0 -> hidden;
                        case 1 -> i % n == n - 2 ? 0 : hidden;
                        case 2 -> i % 3 == 0 ? hidden : -30_000;
                        case 3 -> 200.0 * (i % n) / n;
                        case 4 -> i % n == n / 2 ? huge : -huge;
                        default -> huge;
                      });
      new SoftmaxRig(scores).check(target);
    }
  }

  @OnEveryTarget
  void extendsByAnyNumberOfColumns(Target target) {
    int[] lengths = {0, 1, 24, 1003, 40_001};
    int turn = 0;
    for (int old : lengths) {
      for (int columns : lengths) {
        rig(typeInTurn(turn), 3, columns).extending(old).inPlace(turn++ % 2 == 0).check(target);
      }
    }
    rig(BF16, 3, 300_001).extending(100_003).inPlace(true).check(target);
  }

  @OnEveryTarget
  void anInfiniteOldLseLeavesNewColumnsNoWeight(Target target) {
    for (int turn = 0; turn < LENGTHS.length; turn++) {
      rig(typeInTurn(turn), 3, LENGTHS[turn]).extending(24).infiniteOldRows().check(target);
    }
  }

  @OnEveryTarget
  void randomProblems(Target target) {
    for (int seed = 0; seed < 60; seed++) {
      Random random = new Random(seed * 7919L);
      int columns = (int) Math.pow(2, random.nextDouble(12));
      Scores scores =
          new Scores(
                  typeInTurn(seed),
                  random.nextInt(1, 3),
                  random.nextInt(1, 4),
                  1 + seed % 7,
                  columns)
              .scale(random.nextDouble(-2, 2));
      int old = random.nextBoolean() ? 0 : (int) Math.pow(2, random.nextDouble(12));
      if (random.nextBoolean()) {
        scores.causal(random.nextBoolean() ? null : random.nextLong(-5, old + columns));
      }
      SoftmaxRig rig =
          new SoftmaxRig(scores)
              .arranged(pick(random, WRITABLE), pick(random, WRITABLE))
              .inPlace(random.nextBoolean());
      (old > 0 ? rig.extending(old) : rig).check(target);
    }
  }

  @OnEveryDevice
  void extendingInStepsGivesTheSoftmaxOfTheWhole(Target target) {
    Random random = new Random(1);
    Scores scores = new Scores(FP32, 1, 2, 9, 500).causal(300L).scale(0.5);
    try (DeviceStream stream = target.open()) {
      RowOutputs outputs = new RowOutputs(stream, FP32, scores.shape, PACKED);
      Tensor buffer = outputs.numbers().copyFrom(scores.withNanHidden(0));
      SoftmaxResult done = SoftmaxResult.of(buffer.slice(-1, 0, 0), outputs.lse());
      scores.options().apply(stream, done.probabilities(), done);
      for (int start = 0, end; start < scores.columns; start = end) {
        end = Math.min(start + random.nextInt(120), scores.columns);
        SoftmaxResult longer = SoftmaxResult.of(buffer.slice(-1, 0, end), done.lse());
        scores.options().extend(stream, done, buffer.slice(-1, start, end), longer);
        done = longer;
      }
      outputs.read("in steps");
      for (int row = 0; row < scores.rows(); row++) {
        RowSoftmax exact = RowSoftmax.of(scores.logits(row, 0));
        outputs.expect(row, exact.probabilities(), exact.probabilities(), 1, exact.lse());
      }
      outputs.requireRight("in steps");
    }
  }

  @OnEveryDevice
  void aNanSpoilsItsOwnRowOnly(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor scores = stream.tensor(FP32, 2, 2).copyFrom(new float[] {Float.NaN, 1, 3, 3});
      SoftmaxResult result = Softmax.full().apply(stream, scores);
      float[] probs = result.probabilities().toFloatArray();
      assertThat(result.lse().toFloatArray()[0]).isNaN();
      assertThat(probs).startsWith(Float.NaN, Float.NaN).endsWith(0.5f, 0.5f);
    }
  }
}
