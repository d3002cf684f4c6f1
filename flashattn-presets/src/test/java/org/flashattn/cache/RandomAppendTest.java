package org.flashattn.cache;

import static org.flashattn.fixtures.RandomProblems.pick;

import java.util.Arrays;
import java.util.List;
import java.util.SplittableRandom;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.fixtures.AppendRig;
import org.flashattn.fixtures.AppendRig.Pairing;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Latent;
import org.flashattn.fixtures.OnEveryTarget;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.RandomProblems;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;

/** Any mix of lengths, strides, types, scales and rotations is appended as defined. */
@Tag("kernels")
class RandomAppendTest {
  private static final List<DataType> FLOATS = List.of(DataType.FP16, DataType.BF16, DataType.FP32);

  @OnEveryTarget
  void agreesWithTheDefinition(Target target) {
    for (int seed = 0; seed < RandomProblems.SEEDS / 2; seed++) {
      SplittableRandom random = new SplittableRandom(seed + (13L << 32));
      Problem problem = drawCache(drawLengths(random).note("seed " + seed), random);
      try (DeviceStream stream = target.open()) {
        AppendRig append = new AppendRig(stream, problem);
        if (random.nextInt(3) > 0) {
          drawRotation(append, problem.headSize, random);
        } else {
          append.from(pick(random, FLOATS));
        }
        CacheFormat format = problem.keyFormat;
        if (format != null && format.scales() == Per.TOKEN && random.nextBoolean()) {
          append.dynamicScales();
        }
        append.runAndVerify();
      }
    }
  }

  private static Problem drawLengths(SplittableRandom random) {
    int batch = random.nextInt(1, 5);
    int most = pick(random, List.of(1, 4, 40));
    Side fresh =
        random.nextBoolean()
            ? Side.dense(batch, random.nextInt(1, most + 1))
            : Side.ragged(random.ints(batch, 0, most + 1).toArray()).withSpare(random.nextInt(3));
    int[] after = Arrays.stream(fresh.lengths()).map(n -> n + random.nextInt(70)).toArray();
    return new Problem(
        fresh,
        random.nextInt(3) == 0
            ? Side.padded(random.nextInt(3), after)
            : Side.paged(pick(random, List.of(1, 16, 64, random.nextInt(1, 50))), after));
  }

  private static Problem drawCache(Problem problem, SplittableRandom random) {
    int keyHeads = random.nextInt(1, 4);
    int step = pick(random, List.of(2, 16));
    problem.heads(keyHeads * random.nextInt(1, 4), keyHeads).type(pick(random, FLOATS));
    problem.sizes(step * random.nextInt(1, 13), step * random.nextInt(1, 13));
    List<Arrangement> choices = random.nextBoolean() ? Arrangement.ALIGNED : Arrangement.WRITABLE;
    problem.arranged(
        pick(random, choices), pick(random, choices), pick(random, choices), Arrangement.PACKED);
    switch (random.nextInt(8)) {
      case 0 -> problem.latent(576, 512).cache(Latent.MLA656);
      case 1 -> problem.latent(problem.headSize, problem.headSize);
      default -> {}
    }
    if (!problem.isQuantised() && random.nextInt(3) > 0) {
      Per scales = random.nextBoolean() ? Per.TOKEN : pick(random, Per.PRESENT);
      problem.cache(
          CacheFormat.of(pick(random, CacheFormat.TYPES), scales),
          CacheFormat.of(pick(random, CacheFormat.TYPES), scales));
    }
    return problem;
  }

  private static void drawRotation(AppendRig append, int headSize, SplittableRandom random) {
    int channels = random.nextBoolean() ? headSize : 2 * random.nextInt(1, headSize / 2 + 1);
    append.rotate(
        pick(random, List.of(Pairing.values())), random.nextInt(headSize - channels + 1), channels);
    if (random.nextInt(3) == 0) {
      append.randomPositions();
    }
    if (random.nextInt(3) == 0) {
      append.rotaryQueries();
    }
  }
}
