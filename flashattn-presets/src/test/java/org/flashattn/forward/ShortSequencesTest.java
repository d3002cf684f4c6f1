package org.flashattn.forward;

import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.RangeTable;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Batches with enough short sequences for NVIDIA GPUs to give each head a thread block. */
@Tag("kernels")
class ShortSequencesTest {
  private static final int BATCH = 40;

  private final List<Problem> problems = new ArrayList<>();

  @Tag("racecheck")
  @TestFactory
  Stream<DynamicTest> eachKernel() {
    for (int size : new int[] {32, 64, 128}) {
      // One sequence has more keys than a thread block holds, and one is left to the main kernel.
      Supplier<Problem> problem =
          () -> new Problem(ragged(lengths(130, 257, 0)), ragged(lengths(300, 70, 9))).size(size);
      add(problem.get());
      add(problem.get().featured().causal());
    }
    return tests();
  }

  @TestFactory
  Stream<DynamicTest> lengthsAroundTheTiles() {
    int[] lengths = {17, 32, 33, 49, 63, 64, 65, 128, 129, 256};
    for (int n = 0; n < lengths.length; n++) {
      add(dense(BATCH, lengths[n], lengths[n]).size(8 + 8 * (n % 4)).causal(n % 2 == 0));
      add(dense(BATCH, lengths[n], lengths[(n + 3) % 8]).sizes(40, 24).withoutLse());
    }
    add(dense(BATCH / 2, 300, 20).size(72));
    return tests();
  }

  @TestFactory
  Stream<DynamicTest> options() {
    List<Supplier<Problem>> forms =
        List.of(
            () -> dense(BATCH, 49, 49),
            () -> new Problem(padded(3, lengths(70, 0, 1)), padded(2, lengths(0, 90, 65))),
            () -> new Problem(ragged(lengths(70, 0, 1)).withSpare(2), ragged(lengths(0, 200, 65))));
    for (Supplier<Problem> form : forms) {
      Supplier<Problem> problem = () -> form.get().size(16);
      add(problem.get().causal().left(20).statistics());
      add(problem.get().diagonal(-10).right(3).sinks(1, -2));
      add(problem.get().chunk(24).scale(-0.3));
      add(problem.get().softcap(5).alibi().dropout(0.2).backward());
      add(problem.get().bias(Table.NOISE.axes("1hqk")));
      add(problem.get().bias(Table.farRows(-Float.MAX_VALUE)));
      add(problem.get().bias(Table.RUNS).spoilHidden());
      add(problem.get().mask(Table.RUNS.axes("b11k")).spoilHidden());
      add(problem.get().ranges(RangeTable.of(2, "11q")).spoilHidden());
    }
    return tests();
  }

  /** Begins with the given lengths. */
  private static int[] lengths(int... first) {
    return IntStream.range(0, BATCH)
        .map(n -> n < first.length ? first[n] : 1 + n * 7 % 40)
        .toArray();
  }

  private void add(Problem problem) {
    problems.add(
        problem.heads(4, 2).type(Variants.sixteenBit(Integer.bitCount(problems.size()))).tuned());
  }

  private Stream<DynamicTest> tests() {
    problems.stream().filter(it -> !it.hasBackward).forEach(it -> it.thinning(5));
    return Rig.tests(Target.hardware(), problems);
  }
}
