package org.flashattn.forward;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Windows, diagonals and scales. */
@Tag("kernels")
class OptionsTest {
  private final List<Problem> problems = new ArrayList<>();

  @TestFactory
  Stream<DynamicTest> windows() {
    for (long[] window : new long[][] {{0, 0}, {1, 0}, {0, 5}, {127, 0}, {128, 64}, {130, 17}}) {
      add(() -> dense(1, 300, 420).left(window[0]).right(window[1]));
    }
    add(() -> dense(1, 420, 150).left(40));
    add(() -> dense(1, 420, 150).right(40));
    add(() -> dense(1, 200, 200).causal().left(70).right(30));
    add(() -> dense(1, 8, 2).left(1).right(Integer.MAX_VALUE));
    add(() -> dense(1, 140, 90).left(Long.MAX_VALUE).right(Long.MAX_VALUE));
    add(() -> dense(1, 140, 90).left(1L << 32).right(1L << 32));
    add(() -> dense(2, 1, 3000).causal().left(200));
    add(() -> new Problem(ragged(150, 0, 3), ragged(400, 9, 290)).causal().left(100));
    add(() -> new Problem(Side.dense(2, 70), padded(30, 333, 20)).left(33).right(2));
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> diagonals() {
    for (long diagonal :
        new long[] {0, 1, -1, 77, -130, 259, -200, 1L << 32, -(1L << 32), 1L << 40}) {
      add(() -> dense(1, 200, 260).causal().diagonal(diagonal));
    }
    add(() -> dense(1, 200, 260).diagonal(-(1L << 40)));
    add(() -> dense(1, 200, 260).diagonal(150).left(20).right(20));
    add(() -> dense(1, 200, 260).diagonal(1L << 40).left((1L << 40) - 50));
    add(() -> dense(1, 200, 260).diagonal(-(1L << 33)).right((1L << 33) + 9));
    add(() -> dense(1, 300, 2).causal());
    add(() -> new Problem(ragged(150, 70), ragged(60, 290)).causal().diagonal(0));
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> scales() {
    for (double scale : new double[] {0, -0.0, -0.05, 0.3, 1e-30, -1e-44}) {
      add(() -> dense(1, 70, 200).scale(scale));
      add(() -> dense(1, 200, 150).scale(scale).causal());
      add(() -> new Problem(Side.dense(2, 9), padded(50, 140, 3)).scale(scale).left(100));
    }
    return Rig.tests(Target.all(), problems);
  }

  /** Adds a problem for two tuned GPU kernels and for the general one. */
  private void add(Supplier<Problem> problem) {
    problems.add(problem.get().heads(2, 1).type(FP16).size(64));
    problems.add(problem.get().heads(1, 1).type(BF16).size(128));
    problems.add(problem.get().heads(2, 1).type(FP32).size(12));
  }
}
