package org.flashattn.mixes;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.E5M2;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.INT8;
import static org.flashattn.fixtures.Arrangement.BROADCAST;
import static org.flashattn.fixtures.RandomProblems.drawBlocks;
import static org.flashattn.fixtures.RandomProblems.drawFeatures;
import static org.flashattn.fixtures.RandomProblems.drawFormulas;
import static org.flashattn.fixtures.RandomProblems.drawLengths;
import static org.flashattn.fixtures.RandomProblems.drawOptions;
import static org.flashattn.fixtures.RandomProblems.pick;

import java.util.List;
import java.util.SplittableRandom;
import java.util.function.IntFunction;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.Precision;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.EightBit;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.RandomProblems;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Sharing;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** The rarer types and shapes, in any mix with the options of {@link RandomProblemsTest}. */
@Tag("kernels")
class RandomMixesTest {
  @TestFactory
  Stream<DynamicTest> eightBitInputs() {
    return tests(RandomMixesTest::drawEightBit);
  }

  @TestFactory
  Stream<DynamicTest> reducedPrecision() {
    return tests(RandomMixesTest::drawInexact);
  }

  @TestFactory
  Stream<DynamicTest> largeGroupsWideHeadsAndBroadcasts() {
    return tests(RandomMixesTest::drawUnusual);
  }

  private static Stream<DynamicTest> tests(IntFunction<Problem> draw) {
    IntStream seeds = IntStream.range(0, RandomProblems.SEEDS / 4);
    return Rig.tests(Target.all(), seeds.mapToObj(draw).toList());
  }

  private static Problem drawEightBit(int seed) {
    SplittableRandom random = new SplittableRandom(seed + (8L << 32));
    Problem problem = drawSixteenBit(seed, random);
    DataType q = pick(random, List.of(INT8, E4M3, E5M2));
    DataType k = q == INT8 ? q : pick(random, List.of(E4M3, E5M2));
    int block = 64 * random.nextInt(4);
    EightBit format =
        EightBit.of(q, k, pick(random, List.of(INT8, E4M3, E5M2)))
            .scaled(
                drawSharing(block, false, random),
                drawSharing(block, false, random),
                drawSharing(0, random.nextBoolean(), random));
    problem.eightBit(random.nextInt(3) == 0 ? format.withSigns() : format);
    if (seed % 3 == 0) {
      drawFeatures(drawFormulas(problem, random), random);
    }
    return seed % 4 == 0 ? drawBlocks(problem, random) : problem;
  }

  private static Sharing drawSharing(int block, boolean channels, SplittableRandom random) {
    return new Sharing(
        random.nextBoolean(), random.nextInt(3) == 0 ? 0 : block, random.nextBoolean(), channels);
  }

  private static Problem drawInexact(int seed) {
    SplittableRandom random = new SplittableRandom(seed + (9L << 32));
    Problem problem = drawSixteenBit(seed, random);
    // The bounds of an approximation are for scores of the usual size.
    problem.scale = null;
    problem.precisionAtAnyLength(
        pick(random, List.of(Precision.FP16, Precision.INT8, Precision.FP8)));
    return seed % 3 == 0 ? drawFeatures(drawFormulas(problem, random), random) : problem;
  }

  /** Heads have enough channels for the statistical bounds of an approximation. */
  private static Problem drawSixteenBit(int seed, SplittableRandom random) {
    Problem problem = drawLengths(random);
    if (random.nextInt(5) == 0) {
      problem = new Problem(problem.queries, Side.paged(16, problem.keys.lengths()));
    }
    drawOptions(problem, seed, random).type(pick(random, List.of(FP16, BF16)));
    problem.size(16 * random.nextInt(4, pick(random, List.of(5, 9, 17))));
    if (random.nextInt(4) == 0) {
      problem.chunk(random.nextInt(1, 300));
    }
    if (random.nextInt(4) == 0) {
      problem.sinks((float) random.nextDouble(-5, 8));
    }
    return random.nextBoolean() ? problem.statistics() : problem;
  }

  private static Problem drawUnusual(int seed) {
    SplittableRandom random = new SplittableRandom(seed + (10L << 32));
    int queries = random.nextInt(1, pick(random, List.of(3, 20)));
    Problem problem = Problem.dense(random.nextInt(1, 3), queries, random.nextInt(1, 150));
    drawFormulas(drawOptions(problem, seed, random), random);
    problem.heads(problem.keyHeads * random.nextInt(4, 120 / queries), problem.keyHeads);
    int step = seed % 3 > 0 ? 8 : 1;
    int steps = pick(random, List.of(64, 256, 576)) / step;
    problem.sizes(step * random.nextInt(1, steps + 1), step * random.nextInt(1, steps + 1));
    List<Arrangement> drawn = problem.arrangements;
    problem.arranged(
        random.nextInt(4) == 0 ? BROADCAST : drawn.get(0),
        random.nextInt(3) == 0 ? BROADCAST : drawn.get(1),
        random.nextInt(3) == 0 ? BROADCAST : drawn.get(2),
        drawn.get(3));
    if (random.nextBoolean()) {
      drawFeatures(problem, random).statistics();
    }
    if (random.nextInt(3) == 0) {
      problem.batchInvariant();
    }
    return random.nextBoolean() ? problem.backward() : problem;
  }
}
