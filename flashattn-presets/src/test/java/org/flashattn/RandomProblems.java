package org.flashattn;

import java.util.List;
import java.util.SplittableRandom;
import java.util.random.RandomGenerator;
import java.util.stream.IntStream;
import org.flashattn.CacheFormat.Per;

/** Draws problems, and parts of them, from seeds. */
final class RandomProblems {
  /** For a longer search, set the system property flashattn.test.seeds. */
  static final int SEEDS = Integer.getInteger("flashattn.test.seeds", 150);

  private RandomProblems() {}

  static Problem drawSelecting(int seed) {
    SplittableRandom random = new SplittableRandom(seed + (4L << 32));
    Problem problem =
        seed % 2 == 0 ? drawServing(seed + 3_000_000) : drawTraining(seed + 3_000_000);
    if (problem.keys.pageSize() > 0) {
      // Summaries need every page, even those left of a window.
      problem.left = null;
    }
    int block = pick(random, List.of(64, 64, 64, 128));
    int best = random.nextInt(3);
    Rule rule = random.nextBoolean() ? Rule.moba(block, best + 1) : Rule.shared(block, best);
    if (random.nextInt(3) == 0) {
      rule.always(random.nextInt(3), random.nextInt(1, 4)).denseBelow(random.nextInt(300));
    }
    rule.learned(random.nextBoolean()).arranged(pick(random, Arrangement.WRITABLE));
    return problem.selecting(random.nextInt(3) == 0 ? rule.decoding() : rule);
  }

  static Problem drawSparse(int seed) {
    SplittableRandom random = new SplittableRandom(seed + (3L << 32));
    int other = seed + 2_000_000;
    Problem problem =
        switch (seed % 5) {
          case 0 -> draw(other);
          case 1 -> drawServing(other);
          case 2 -> drawFeatured(other);
          default -> drawTraining(other);
        };
    return drawBlocks(problem, random);
  }

  static Problem drawBlocks(Problem problem, SplittableRandom random) {
    return problem.blocks(
        new Blocks(
            pick(random, List.of(1, 1, 1, 16, 32, 48, 64, 128, 144, 256)),
            pick(random, List.of(64, 64, 64, 128, 192, 256)),
            random.nextBoolean(),
            pick(random, List.of(Blocks.Pattern.values())),
            random.nextInt(2, 10) / 10.0,
            pick(random, List.of(Blocks.Heads.values())),
            random.nextInt(4) == 0,
            pick(random, Arrangement.WRITABLE)));
  }

  static Problem drawFeatured(int seed) {
    SplittableRandom random = new SplittableRandom(seed + (1L << 32));
    Problem problem = drawFeatures(drawServing(seed + 1_000_000), random);
    if (random.nextBoolean()) {
      problem.statistics();
    }
    boolean wantsProbabilities = problem.hasLse && random.nextInt(3) == 0;
    return wantsProbabilities ? problem.probabilities(pick(random, Arrangement.WRITABLE)) : problem;
  }

  static Problem drawTraining(int seed) {
    SplittableRandom random = new SplittableRandom(seed + (2L << 32));
    Problem problem = drawOptions(drawLengths(random), seed, random).backward();
    if (random.nextBoolean()) {
      drawFeatures(drawFormulas(problem, random), random);
    }
    if (random.nextInt(3) == 0) {
      problem.lseGradient();
    }
    List<Arrangement> arrangements = seed % 3 > 0 ? Arrangement.ALIGNED : Arrangement.WRITABLE;
    problem.gradientsArranged(
        pick(random, List.of(Arrangement.values())),
        pick(random, arrangements),
        pick(random, arrangements),
        pick(random, arrangements));
    return random.nextBoolean() ? problem.deterministic() : problem;
  }

  static Problem drawFeatures(Problem problem, SplittableRandom random) {
    if (random.nextInt(3) == 0) {
      problem.chunk(random.nextInt(1, 300));
    }
    if (random.nextBoolean()) {
      problem.bias(drawTable(pick(random, List.of(Table.NOISE, Table.HOLES)), random));
    }
    if (random.nextInt(3) == 0) {
      problem.mask(drawTable(Table.HOLES, random));
    }
    if (random.nextBoolean()) {
      problem.dropout(random.nextDouble(0.7), random.nextLong(), random.nextLong());
    }
    return problem;
  }

  private static Table drawTable(Table table, SplittableRandom random) {
    StringBuilder axes = new StringBuilder();
    for (String axis : List.of("b", "h", "q", "k")) {
      axes.append(pick(random, List.of(axis, axis, axis, axis, "1", "0")));
    }
    Table drawn = table.axes(axes.toString()).fp32(random.nextBoolean());
    return random.nextBoolean() ? drawn : drawn.arranged(pick(random, Arrangement.WRITABLE));
  }

  static Problem draw(int seed) {
    SplittableRandom random = new SplittableRandom(seed);
    return drawLse(drawOptions(drawLengths(random), seed, random), random);
  }

  /** Mostly few queries, over a cache. */
  static Problem drawServing(int seed) {
    SplittableRandom random = new SplittableRandom(~seed);
    int batch = random.nextInt(1, 5);
    int most = pick(random, List.of(1, 1, 4, 20, 150));
    Side queries = drawQueries(batch, most, random);
    int[] lengths = lengths(random, batch);
    Side keys =
        switch (random.nextInt(6)) {
          case 0 -> Side.padded(random.nextInt(70), lengths);
          case 1 -> Side.ragged(lengths);
          case 2 -> Side.paged(random.nextInt(1, 100), lengths);
          default -> Side.paged(1 << random.nextInt(9), lengths);
        };
    Problem problem = drawLse(drawOptions(new Problem(queries, keys), seed, random), random);
    if (random.nextBoolean()) {
      drawCache(problem, random);
    }
    drawFormulas(problem, random);
    return random.nextInt(4) == 0 ? problem.batchInvariant() : problem;
  }

  /** Up to so many for each sequence, in any form. */
  static Side drawQueries(int batch, int most, SplittableRandom random) {
    return random.nextInt(3) == 0
        ? Side.dense(batch, random.nextInt(1, most + 1))
        : paddedOrRagged(random.ints(batch, 0, most + 1).toArray(), random);
  }

  private static Side paddedOrRagged(int[] lengths, SplittableRandom random) {
    return random.nextBoolean()
        ? Side.padded(random.nextInt(pick(random, List.of(1, 3, 70))), lengths)
        : Side.ragged(lengths).withSpare(random.nextInt(3));
  }

  static Problem drawFormulas(Problem problem, SplittableRandom random) {
    if (random.nextInt(4) == 0) {
      problem.softcap(random.nextInt(1, 50));
    }
    if (random.nextInt(4) == 0) {
      problem.alibi();
    }
    if (random.nextInt(4) == 0) {
      problem.sinks((float) random.nextDouble(-5, 8), (float) random.nextDouble(-5, 8));
    }
    return problem;
  }

  static void drawCache(Problem problem, SplittableRandom random) {
    // Rows of whole bytes; mostly of 16 bytes, as a tuned GPU kernel needs.
    int multiple = random.nextInt(4) == 0 ? 2 : 32;
    problem.sizes(roundUp(problem.headSize, multiple), roundUp(problem.valueSize, multiple));
    DataType keys = pick(random, CacheFormat.TYPES);
    DataType values = random.nextInt(5) == 0 ? pick(random, CacheFormat.TYPES) : keys;
    problem.cache(
        CacheFormat.of(keys, pick(random, Per.PRESENT)),
        CacheFormat.of(values, pick(random, Per.PRESENT)));
  }

  private static int roundUp(int size, int multiple) {
    return (size + multiple - 1) / multiple * multiple;
  }

  static Problem drawOptions(Problem problem, int seed, SplittableRandom random) {
    problem.note("seed " + seed);
    int keyHeads = random.nextInt(1, 3);
    problem.heads(keyHeads * random.nextInt(1, 4), keyHeads).causal(random.nextBoolean());

    // Two problems in three are of the kind that a tuned GPU kernel takes.
    List<Arrangement> arrangements = Arrangement.WRITABLE;
    if (seed % 3 > 0) {
      problem.type(pick(random, List.of(DataType.FP16, DataType.BF16)));
      problem.size(8 * random.nextInt(1, pick(random, List.of(9, 17, 33))));
      arrangements = Arrangement.ALIGNED;
    } else {
      problem.type(pick(random, List.of(DataType.FP16, DataType.BF16, DataType.FP32)));
      problem.sizes(random.nextInt(1, 100), random.nextInt(1, 100));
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
    return problem;
  }

  private static Problem drawLse(Problem problem, SplittableRandom random) {
    return random.nextInt(6) == 0 ? problem.withoutLse() : problem;
  }

  static Problem drawLengths(SplittableRandom random) {
    int batch = random.nextInt(1, 4);
    Side queries =
        random.nextInt(3) == 0
            ? Side.dense(batch, length(random))
            : paddedOrRagged(lengths(random, batch), random);
    Side keys =
        switch (random.nextInt(3)) {
          case 0 -> Side.dense(batch, length(random));
          case 1 -> Side.padded(random.nextInt(70), lengths(random, batch));
          default -> Side.ragged(lengths(random, batch)).withSpare(random.nextInt(3));
        };
    return new Problem(queries, keys);
  }

  static int[] lengths(SplittableRandom random, int batch) {
    return IntStream.range(0, batch).map(b -> length(random)).toArray();
  }

  private static int length(SplittableRandom random) {
    return random.nextInt(pick(random, List.of(5, 70, 200, 400)));
  }

  static <T> T pick(RandomGenerator random, List<T> choices) {
    return choices.get(random.nextInt(choices.size()));
  }
}
