package org.flashattn;

import java.util.List;
import java.util.SplittableRandom;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.Problem.Side;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Any mix of shapes, strides, types and options agrees with the reference. */
@Tag("kernels")
class RandomProblemsTest {
  /** For a longer search, set the system property flashattn.test.seeds. */
  private static final int SEEDS = Integer.getInteger("flashattn.test.seeds", 150);

  @TestFactory
  Stream<DynamicTest> agreeWithTheReference() {
    return Rig.tests(
        Target.all(), IntStream.range(0, SEEDS).mapToObj(RandomProblemsTest::draw).toList());
  }

  private static Problem draw(int seed) {
    SplittableRandom random = new SplittableRandom(seed);
    Problem problem = drawLengths(random).note("seed " + seed);
    int keyHeads = random.nextInt(1, 3);
    problem.heads(keyHeads * random.nextInt(1, 4), keyHeads).causal(random.nextBoolean());

    // Two problems in three are of the kind that a tuned GPU kernel takes.
    List<Arrangement> arrangements = List.of(Arrangement.values());
    if (seed % 3 > 0) {
      problem.type(pick(random, List.of(DataType.FP16, DataType.BF16)));
      problem.size(8 * random.nextInt(1, pick(random, List.of(9, 17, 33))));
      arrangements = List.of(Arrangement.PACKED, Arrangement.HEADS_FIRST, Arrangement.ALIGNED_GAPS);
    } else {
      problem.type(pick(random, List.of(DataType.FP16, DataType.BF16, DataType.FP32)));
      problem.sizes(random.nextInt(1, 100), random.nextInt(1, 100));
      arrangements = arrangements.stream().filter(it -> it != Arrangement.BROADCAST).toList();
    }
    problem.arranged(
        pick(random, arrangements),
        pick(random, arrangements),
        pick(random, arrangements),
        pick(random, arrangements));

    if (random.nextInt(3) == 0) {
      problem.left(random.nextInt(200));
    }
    if (random.nextInt(4) == 0) {
      problem.right(random.nextInt(200));
    }
    if (random.nextInt(4) == 0) {
      problem.diagonal(random.nextInt(-150, 300));
    }
    if (random.nextInt(4) == 0) {
      problem.scale(random.nextDouble(-2, 2) / Math.sqrt(problem.headSize));
    }
    return random.nextInt(6) == 0 ? problem.withoutLse() : problem;
  }

  private static Problem drawLengths(SplittableRandom random) {
    int batch = random.nextInt(1, 4);
    Side queries =
        random.nextBoolean()
            ? Side.dense(batch, length(random))
            : Side.ragged(lengths(random, batch)).withSpare(random.nextInt(3));
    Side keys =
        switch (random.nextInt(3)) {
          case 0 -> Side.dense(batch, length(random));
          case 1 -> Side.padded(random.nextInt(70), lengths(random, batch));
          default -> Side.ragged(lengths(random, batch)).withSpare(random.nextInt(3));
        };
    return new Problem(queries, keys);
  }

  private static int[] lengths(SplittableRandom random, int batch) {
    return IntStream.range(0, batch).map(b -> length(random)).toArray();
  }

  private static int length(SplittableRandom random) {
    return random.nextInt(pick(random, List.of(5, 70, 200, 400)));
  }

  private static <T> T pick(SplittableRandom random, List<T> choices) {
    return choices.get(random.nextInt(choices.size()));
  }
}
