package org.flashattn.backward;

import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Gradients under the options that hide keys by position, or that change scores by a formula. */
@Tag("kernels")
class BackwardOptionsTest {
  private final List<Problem> problems = new ArrayList<>();

  /** In exact arithmetic dq and dk are 0. Few channels leave no errors to average out. */
  @TestFactory
  Stream<DynamicTest> dropoutOverOneKey() {
    for (int size : new int[] {1, 3, 8, 64}) {
      for (DataType type : List.of(DataType.BF16, DataType.FP16)) {
        problems.add(dense(2, 40, 1).type(type).size(size).dropout(0.3));
        problems.add(dense(1, 40, 40).type(type).size(size).causal().left(0).dropout(0.6));
      }
    }
    return Rig.tests(Target.all(), Variants.backward(problems));
  }

  /** Some leave whole tiles of queries, or of keys, that nothing sees. */
  @TestFactory
  Stream<DynamicTest> windows() {
    for (long[] window : new long[][] {{0, 0}, {1, 0}, {0, 5}, {127, 0}, {128, 64}, {130, 17}}) {
      add(() -> single(270, 420).left(window[0]).right(window[1]));
    }
    add(() -> single(420, 150).left(40));
    add(() -> single(420, 150).right(40));
    add(() -> single(140, 90).left(Long.MAX_VALUE).right(Long.MAX_VALUE));
    add(() -> single(1, 1500).causal().left(200));
    add(() -> new Problem(ragged(150, 0, 3), ragged(400, 9, 290)).causal().left(100));
    add(() -> new Problem(Side.dense(2, 70), padded(30, 333, 20)).left(33).right(2));
    return Rig.tests(Target.all(), Variants.backward(problems));
  }

  @TestFactory
  Stream<DynamicTest> diagonals() {
    for (long diagonal : new long[] {0, 1, -1, 77, -130, -200, 1L << 32, -(1L << 32), 1L << 40}) {
      add(() -> single(200, 260).causal().diagonal(diagonal));
    }
    add(() -> single(200, 260).diagonal(400).left(20).right(20));
    add(() -> single(200, 260).diagonal(1L << 40).left((1L << 40) - 50));
    add(() -> single(200, 260).diagonal(-(1L << 33)).right((1L << 33) + 9));
    add(() -> single(300, 2).causal());
    return Rig.tests(Target.all(), Variants.backward(problems));
  }

  @TestFactory
  Stream<DynamicTest> chunks() {
    for (int chunk : new int[] {1, 7, 64, 100, 128, 200, Integer.MAX_VALUE}) {
      add(() -> single(270, 300).chunk(chunk).causal(chunk % 4 == 0));
    }
    add(() -> single(256, 256).chunk(128));
    add(() -> single(300, 140).chunk(50));
    add(() -> single(200, 260).chunk(90).diagonal(-70).left(40));
    add(() -> single(200, 260).chunk(90).diagonal(200));
    add(() -> single(70, 90).chunk(Integer.MAX_VALUE).diagonal(Integer.MAX_VALUE - 30));
    add(() -> single(70, 90).chunk(64).diagonal(1L << 32));
    add(() -> new Problem(ragged(150, 0, 3), ragged(200, 9, 290)).causal().chunk(70));
    return Rig.tests(Target.all(), Variants.backward(problems));
  }

  @TestFactory
  Stream<DynamicTest> scales() {
    for (double scale : new double[] {0, -0.05, 0.2, 1e-30}) {
      add(() -> single(140, 150).scale(scale).causal());
      add(() -> single(70, 150).scale(scale).softcap(3).alibi());
    }
    return Rig.tests(Target.all(), Variants.backward(problems));
  }

  @TestFactory
  Stream<DynamicTest> softcapAndAlibi() {
    add(() -> single(140, 200).softcap(15).edit("wide scores", data -> data.q.multiply(4)));
    add(() -> single(140, 200).softcap(1).causal());
    add(() -> dense(1, 140, 200).heads(4, 2).alibi().causal());
    add(() -> dense(2, 70, 90).heads(3, 1).alibi().diagonal(-20));
    add(() -> dense(1, 140, 140).heads(4, 1).softcap(30).alibi().causal());
    return Rig.tests(Target.all(), Variants.backward(problems));
  }

  @TestFactory
  Stream<DynamicTest> sinksAndTheGradientOfLse() {
    add(() -> dense(2, 140, 90).heads(4, 2).causal().sinks(-3, 0, 4, 7));
    add(() -> dense(1, 70, 90).heads(4, 1).sinks(Float.NEGATIVE_INFINITY, 1e30f, 200, -1e30f));
    add(() -> dense(2, 140, 90).causal().lseGradient());
    add(() -> single(70, 140).lseGradient().edit("no d_out", data -> data.dOut.fill(0)));
    add(() -> new Problem(ragged(140, 9).withSpare(5), ragged(70, 0)).sinks(1, 3).lseGradient());
    add(() -> dense(2, 70, 90).sinks(2, 3).dropout(0.3).lseGradient().deterministic());
    return Rig.tests(Target.all(), Variants.backward(problems));
  }

  /**
   * Every score is near -70 or 70. Where a tile has no key its product is 0, whose weight e^-lse
   * would be beyond fp16's range.
   */
  @TestFactory
  Stream<DynamicTest> scoresFarFromZero() {
    for (float sign : new float[] {-1, 1}) {
      for (Problem problem : Variants.bySize(0, () -> single(70, 141).scale(0.125))) {
        problem.edit(
            "scores near " + 70 * sign,
            data -> {
              data.q.edit((q, at, query, head) -> q[at] = 35);
              data.k.edit((k, at, key, head) -> k[at] = 16 * sign);
            });
        problems.add(problem);
      }
    }
    return Rig.tests(Target.all(), Variants.backward(problems));
  }

  private static Problem single(int queries, int keys) {
    return dense(1, queries, keys).heads(1, 1);
  }

  private void add(Supplier<Problem> problem) {
    problems.addAll(Variants.some(problems.size(), problem));
  }
}
