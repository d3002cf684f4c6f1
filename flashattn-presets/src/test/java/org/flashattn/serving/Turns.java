package org.flashattn.serving;

import java.util.List;
import java.util.SplittableRandom;
import java.util.stream.IntStream;
import org.flashattn.DataType;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.RandomProblems;

/** Varies, from one problem of a list to the next, what the list is not about. */
final class Turns {
  static final List<Integer> PAGE_SIZES = List.of(1, 16, 48, 64, 256);
  static final List<Integer> HEAD_SIZES = List.of(64, 128, 256);

  /** Multiply-adds that the reference spends on a problem, roughly. */
  private static final double BUDGET = 1.5e7;

  private final SplittableRandom random = new SplittableRandom(19);

  <T> T of(List<T> choices) {
    return RandomProblems.pick(random, choices);
  }

  int pageSize() {
    return of(PAGE_SIZES);
  }

  int[] between(int count, int least, int most) {
    return random.ints(count, least, most + 1).toArray();
  }

  /** Gives a problem a 16-bit type, and a head size. */
  Problem vary(Problem problem) {
    return problem.type(of(List.of(DataType.BF16, DataType.FP16))).size(of(HEAD_SIZES));
  }

  /**
   * Has the reference compute a part of the rows of large problems. The step is a prime that
   * divides no group, so the part has rows of every head, and of every tile.
   */
  static List<Problem> thinned(List<Problem> problems) {
    for (Problem problem : problems) {
      double pairs =
          IntStream.range(0, problem.batch())
              .mapToDouble(b -> (double) problem.queries.lengths()[b] * problem.keys.lengths()[b])
              .sum();
      double work = pairs * problem.queryHeads * (problem.headSize + problem.valueSize);
      problem.thinning(
          IntStream.of(1, 5, 11, 23).filter(n -> work / n < BUDGET).findFirst().orElse(47));
    }
    return problems;
  }
}
