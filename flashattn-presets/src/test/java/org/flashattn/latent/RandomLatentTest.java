package org.flashattn.latent;

import static org.flashattn.fixtures.RandomProblems.pick;

import java.util.List;
import java.util.SplittableRandom;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Indices;
import org.flashattn.fixtures.Latent;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.RandomProblems;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Any latent call, and any call with indices, agrees with the reference. */
@Tag("kernels")
class RandomLatentTest {
  @TestFactory
  Stream<DynamicTest> inTheShapesOfTheTunedKernels() {
    IntStream seeds = IntStream.range(0, RandomProblems.SEEDS / 3);
    return Rig.tests(Target.all(), seeds.mapToObj(RandomLatentTest::drawTuned).toList());
  }

  @TestFactory
  Stream<DynamicTest> inOtherShapes() {
    IntStream seeds = IntStream.range(0, RandomProblems.SEEDS / 2);
    return Rig.tests(Target.all(), seeds.mapToObj(RandomLatentTest::drawOther).toList());
  }

  @TestFactory
  Stream<DynamicTest> withAllOtherOptions() {
    IntStream seeds = IntStream.range(0, RandomProblems.SEEDS / 3);
    return Rig.tests(Target.all(), seeds.mapToObj(RandomLatentTest::drawFeatured).toList());
  }

  /** Listed keys of a quantised cache, or a latent call with what depends on positions. */
  private static Problem drawFeatured(int seed) {
    SplittableRandom random = new SplittableRandom(seed + (7L << 32));
    Problem problem = drawOther(seed + 1_000_000);
    if (problem.indices == null) {
      RandomProblems.drawFeatures(RandomProblems.drawFormulas(problem, random), random);
      if (random.nextInt(3) == 0) {
        problem.probabilities(pick(random, Arrangement.WRITABLE));
      }
      return random.nextBoolean() ? RandomProblems.drawBlocks(problem, random) : problem;
    }
    if (!problem.isLatent) {
      RandomProblems.drawCache(problem, random);
    }
    return problem;
  }

  private static Problem drawTuned(int seed) {
    SplittableRandom random = new SplittableRandom(seed + (5L << 32));
    int heads = random.nextInt(1, pick(random, List.of(9, 33, 129)));
    Problem problem = Latent.of(drawCall(seed, Math.max(2, 40 / heads), random), heads);
    return drawStrides(Latent.inTurn(seed, problem), Arrangement.ALIGNED, random)
        .thinning(heads > 32 ? 3 : 1);
  }

  private static Problem drawOther(int seed) {
    SplittableRandom random = new SplittableRandom(seed + (6L << 32));
    int keyHeads = random.nextInt(1, 4);
    Problem problem = drawCall(seed, 40, random).heads(keyHeads * random.nextInt(1, 5), keyHeads);
    problem.type(pick(random, List.of(DataType.FP16, DataType.BF16, DataType.FP32)));
    int size = random.nextBoolean() ? 32 * random.nextInt(1, 5) : 2 * random.nextInt(1, 50);
    problem.sizes(size, random.nextInt(4) == 0 ? size : random.nextInt(1, size + 1));
    problem.isLatent = problem.indices == null || random.nextBoolean();
    if (problem.isLatent && random.nextBoolean()) {
      problem.cache(pick(random, CacheFormat.TYPES), pick(random, Per.PRESENT));
    }
    return drawStrides(problem, seed % 2 == 0 ? Arrangement.ALIGNED : Arrangement.WRITABLE, random);
  }

  private static Problem drawStrides(
      Problem problem, List<Arrangement> choices, SplittableRandom random) {
    if (problem.isLatent && problem.headSize > problem.valueSize && random.nextBoolean()) {
      problem.rotaryQueries(pick(random, choices));
    }
    return problem.arranged(
        pick(random, choices), pick(random, choices), pick(random, choices), pick(random, choices));
  }

  /** The lengths and the options. */
  private static Problem drawCall(int seed, int mostQueries, SplittableRandom random) {
    int batch = random.nextInt(1, 4);
    Side queries = RandomProblems.drawQueries(batch, mostQueries, random);
    int[] lengths = random.ints(batch, 0, pick(random, List.of(5, 70, 200))).toArray();
    Side keys =
        switch (random.nextInt(4)) {
          case 0 -> Side.padded(random.nextInt(1, 70), lengths);
          case 1 -> Side.ragged(lengths).withSpare(1);
          case 2 -> Side.paged(random.nextInt(1, 100), lengths);
          default -> Side.paged(1 << random.nextInt(8), lengths);
        };
    Problem problem = new Problem(queries, keys).note("seed " + seed);
    if (random.nextInt(3) == 0) {
      Indices.Pattern pattern = pick(random, List.of(Indices.Pattern.values()));
      problem.indices(Indices.of(random.nextInt(260), pattern));
    } else {
      drawLimits(problem, random);
    }
    if (random.nextInt(4) == 0) {
      problem.scale(random.nextDouble(-0.06, 0.06));
    }
    if (random.nextInt(4) == 0) {
      problem.softcap(random.nextInt(1, 6));
    }
    if (random.nextInt(3) == 0) {
      problem.sinks((float) random.nextDouble(-5, 8), (float) random.nextDouble(-5, 8));
    }
    boolean repeats =
        problem.indices != null && problem.indices.pattern() == Indices.Pattern.REPEATED;
    if (!repeats && random.nextInt(3) == 0) {
      problem.statistics();
    }
    return random.nextInt(4) == 0 ? problem.batchInvariant() : problem;
  }

  private static void drawLimits(Problem problem, SplittableRandom random) {
    problem.causal(random.nextInt(4) > 0);
    switch (random.nextInt(8)) {
      case 0, 1 -> problem.left(random.nextInt(150));
      case 2 -> problem.left(random.nextInt(70)).right(random.nextInt(4));
      case 3 -> problem.chunk(random.nextInt(1, 150));
      case 4 -> problem.diagonal(random.nextInt(-5, 150));
      default -> {}
    }
  }
}
