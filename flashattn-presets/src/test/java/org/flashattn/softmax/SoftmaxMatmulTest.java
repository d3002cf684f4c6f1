package org.flashattn.softmax;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Arrangement.WRITABLE;
import static org.flashattn.fixtures.RandomProblems.pick;
import static org.flashattn.fixtures.RowOutputs.input;
import static org.flashattn.fixtures.Scores.TYPES;
import static org.flashattn.fixtures.Scores.typeInTurn;
import static org.flashattn.fixtures.Variants.sixteenBit;

import java.util.List;
import java.util.Random;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.OnEveryTarget;
import org.flashattn.fixtures.RowOutputs;
import org.flashattn.fixtures.Scores;
import org.flashattn.fixtures.Target;
import org.flashattn.testkit.RowSoftmax;
import org.flashattn.testkit.Rows;
import org.flashattn.testkit.VectorSum;
import org.junit.jupiter.api.Tag;

/** The product of a softmax with values, against fp64. */
@Tag("kernels")
class SoftmaxMatmulTest {
  private record Values(DataType type, int heads, int size) {}

  @OnEveryTarget
  @Tag("racecheck")
  void everyPairOfTypes(Target target) {
    for (DataType ofScores : TYPES) {
      for (DataType ofValues : TYPES) {
        // Rows of the second length are not aligned.
        for (int keys : new int[] {400, 201}) {
          check(target, new Scores(ofScores, 2, 4, 19, keys), new Values(ofValues, 2, 24));
        }
      }
    }
  }

  @OnEveryTarget
  void theEdgesOfTiles(Target target) {
    int turn = 0;
    for (int keys : new int[] {0, 1, 8, 31, 32, 33, 63, 64, 65, 95, 96, 97, 128, 193, 20_001}) {
      check(
          target,
          new Scores(typeInTurn(turn), 1, 2, 3, keys),
          new Values(sixteenBit(turn++), 1, 16));
    }
    for (int queries : new int[] {1, 15, 16, 17, 32, 33, 255, 256, 257, 530}) {
      Scores scores = new Scores(typeInTurn(turn), 1, 1, queries, 136);
      check(target, scores, new Values(sixteenBit(turn++), 1, 8));
    }
    for (int size : new int[] {0, 1, 7, 64, 120, 128, 136, 256, 576}) {
      for (DataType type : List.of(sixteenBit(turn++), FP32)) {
        check(target, new Scores(type, 1, 2, 9, 104), new Values(type, 2, size));
      }
    }
  }

  @OnEveryTarget
  void causalRowsIgnoreWhatIsHidden(Target target) {
    int turn = 0;
    for (Long diagonal : new Long[] {null, 0L, -270L, 63L, 1L << 40, -(1L << 40)}) {
      for (DataType type : List.of(sixteenBit(turn), FP32)) {
        Scores scores = new Scores(typeInTurn(turn++), 1, 2, 300, turn % 4 < 2 ? 328 : 171);
        check(target, scores.causal(diagonal), new Values(type, 1, 8));
      }
    }
  }

  @OnEveryTarget
  void anyScaleInfinitiesAndHugeLogits(Target target) {
    for (DataType type : List.of(BF16, FP16, FP32)) {
      Values values = new Values(type, 1, 16);
      for (double scale : new double[] {0, -0.7, 1e30}) {
        check(target, new Scores(type, 1, 1, 20, 200).causal(100L).scale(scale), values);
      }
      Scores scores =
          new Scores(type, 1, 1, 4, 400)
              .plus(
                  i ->
                      switch (i / 400) {
                        case 0 -> Double.NEGATIVE_INFINITY;
                        case 1 -> i % 400 < 390 ? Double.NEGATIVE_INFINITY : -30_000;
                        case 2 -> i % 400;
                        default -> 30_000 - i % 400;
                      });
      check(target, scores, values);
    }
  }

  @OnEveryTarget
  void randomProblems(Target target) {
    for (int seed = 0; seed < 50; seed++) {
      Random random = new Random(seed * 7919L);
      int heads = random.nextInt(1, 3);
      int keys = random.nextInt(1, 250);
      Scores scores =
          new Scores(typeInTurn(seed), 1 + seed % 2, heads * random.nextInt(1, 4), 1 + seed, keys)
              .scale(random.nextDouble(-2, 2));
      if (random.nextBoolean()) {
        scores.causal(random.nextBoolean() ? null : random.nextLong(-20, keys));
      }
      // Mostly what tensor cores take, under scores that lie anyhow.
      boolean plain = seed % 4 != 0;
      List<Arrangement> layouts = plain ? Arrangement.ALIGNED : WRITABLE;
      int size = plain ? 8 * random.nextInt(1, 5) : random.nextInt(1, 40);
      check(
          target,
          scores,
          new Values(pick(random, TYPES), heads, size),
          List.of(pick(random, WRITABLE), pick(random, layouts), pick(random, layouts)));
    }
  }

  private static void check(Target target, Scores scores, Values values) {
    check(target, scores, values, List.of(PACKED, PACKED, PACKED));
  }

  /** The layouts are those of the scores, the values and the output. */
  private static void check(Target target, Scores scores, Values v, List<Arrangement> layouts) {
    int batch = (int) scores.shape[0];
    int heads = (int) scores.shape[1];
    int queries = (int) scores.shape[2];
    int keys = scores.columns;
    float[] numbers = Scores.normal(3, batch * keys * v.heads * v.size, 1, v.type);
    try (DeviceStream stream = target.open()) {
      long[] shape = {batch, keys, v.heads, v.size};
      RowOutputs outputs =
          new RowOutputs(
              stream, v.type, new long[] {batch, queries, heads, v.size}, layouts.get(2));
      PreparedCall call =
          scores
              .options()
              .prepareMatmul(
                  stream,
                  input(stream, scores.type, scores.shape, layouts.get(0), scores.withNanHidden(0)),
                  input(stream, v.type, shape, layouts.get(1), numbers),
                  AttentionResult.of(outputs.numbers(), outputs.lse()));
      call.run();
      String context = "%s, %s, %s, by %s".formatted(scores, v, layouts, call.plan().kernel());
      outputs.read(context);
      for (int row = 0; row < scores.rows(); row++) {
        int b = row / queries / heads;
        int head = row / queries % heads;
        int keyHead = head / (heads / v.heads);
        RowSoftmax weights = RowSoftmax.of(scores.logits(row, 0));
        VectorSum out =
            weights.times(
                Rows.of(numbers, v.size, key -> ((b * keys + key) * v.heads + keyHead) * v.size));
        int outRow = (b * queries + row % queries) * heads + head;
        // A GPU rounds the weights too.
        outputs.expect(outRow, out.value(), out.magnitude(), 2, weights.lse());
      }
      outputs.requireRight(context);
    }
  }
}
