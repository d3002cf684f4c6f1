package org.flashattn.backward;

import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Sequences whose keys fit one thread block, for which backward on Hopper is a single launch. */
@Tag("kernels")
class FewKeysTest {
  private final List<Problem> problems = new ArrayList<>();

  /** In several steps, and with the queries divided among a cluster. */
  @Tag("racecheck")
  @TestFactory
  Stream<DynamicTest> eachKernel() {
    for (int size : new int[] {32, 64, 128, 256}) {
      for (int turn = 0; turn < 2; turn++) {
        Problem problem =
            dense(1, 150, 70).heads(8, 1).size(size).bias(Table.farRows(-Float.MAX_VALUE));
        problems.add(problem.type(Variants.sixteenBit(turn)));
      }
    }
    return tests();
  }

  @TestFactory
  Stream<DynamicTest> lengthsAroundTheSlabs() {
    int[] lengths = {1, 15, 16, 17, 49, 64, 65, 127, 128};
    for (int n = 0; n < lengths.length; n++) {
      add(dense(2, lengths[n], lengths[n]).heads(6, 2).size(8 + 24 * n).causal(n % 2 == 0));
      add(dense(1, lengths[n], lengths[(n + 4) % 9]).sizes(24, 40).lseGradient());
    }
    add(dense(1, 40, 49).heads(7, 1).sizes(192, 136));
    return tests();
  }

  /** The main kernel takes the ragged sequences that have over 128 queries or keys. */
  @TestFactory
  Stream<DynamicTest> options() {
    List<Supplier<Problem>> forms =
        List.of(
            () -> dense(2, 49, 77),
            () -> new Problem(padded(20, 70, 0, 1), padded(18, 0, 90, 65)),
            () ->
                new Problem(
                    ragged(70, 0, 1, 129, 128, 9, 5).withSpare(2),
                    ragged(0, 40, 65, 20, 128, 129, 7).withSpare(3)));
    for (Supplier<Problem> form : forms) {
      Supplier<Problem> problem = () -> form.get().heads(4, 2).size(16);
      add(problem.get().causal().left(20));
      add(problem.get().diagonal(-10).right(3).lseGradient());
      add(problem.get().chunk(24).scale(-0.3));
      add(problem.get().dropout(0.2));
      add(problem.get().bias(Table.NOISE.axes("1hqk")));
      add(problem.get().bias(Table.RUNS).spoilHidden());
      add(problem.get().mask(Table.RUNS.axes("b11k")).spoilHidden());
    }
    return tests();
  }

  private void add(Problem problem) {
    problems.add(problem.type(Variants.sixteenBit(Integer.bitCount(problems.size()))));
  }

  private Stream<DynamicTest> tests() {
    return Rig.tests(Target.withoutRocm(), Variants.backward(problems));
  }
}
