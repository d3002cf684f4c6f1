package org.flashattn.forward;

import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;
import java.util.stream.Stream;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.RangeTable;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Calls too small to fill a GPU, whose keys Hopper divides among warps and thread blocks. */
@Tag("kernels")
class SmallCallsTest {
  private static final List<UnaryOperator<Problem>> OPTIONS =
      List.of(
          problem -> problem.statistics(),
          problem -> problem.causal().left(150).sinks(1, -2),
          problem -> problem.causal().diagonal(-10).withoutLse(),
          problem -> problem.softcap(5).alibi().dropout(0.2),
          problem -> problem.bias(Table.NOISE.axes("1hqk")),
          problem -> problem.bias(Table.farRows(-Float.MAX_VALUE)),
          problem -> problem.bias(Table.RUNS).spoilHidden(),
          problem -> problem.mask(Table.RUNS.axes("b11k")).spoilHidden(),
          problem -> problem.ranges(RangeTable.of(2, "1hq")).spoilHidden());

  private final List<Problem> problems = new ArrayList<>();

  @Tag("racecheck")
  @TestFactory
  Stream<DynamicTest> eachKernel() {
    for (int size : new int[] {32, 64, 128, 256}) {
      add(dense(1, 20, 600).heads(1, 1).size(size));
      add(dense(1, 20, 600).heads(1, 1).size(size).mask(Table.RUNS));
      problems.add(dense(1, 20, 200).heads(1, 1).size(size).type(FP32));
    }
    add(dense(1, 20, 200).heads(1, 1).size(512).mask(Table.RUNS));
    return tests();
  }

  /** Unless an option depends on the head or the position, a group's heads become a tile's rows. */
  @TestFactory
  Stream<DynamicTest> singleQueries() {
    for (int group : new int[] {1, 7, 20, 70}) {
      add(decoding(1, Side.dense(2, 49)).heads(2 * group, 2).size(40));
      add(decoding(1, padded(5, 900, 0, 65)).heads(group, 1).size(16));
    }
    withEveryOption(() -> decoding(1, padded(5, 700, 9)).heads(6, 2).size(24));
    return tests();
  }

  /** Some parts of the shorter sequences have no keys. */
  @TestFactory
  Stream<DynamicTest> promptsWithSplitKeys() {
    Supplier<Problem> problem = () -> new Problem(padded(3, 40, 1), padded(2, 700, 70)).size(16);
    withEveryOption(problem);
    OPTIONS.forEach(option -> problems.add(option.apply(problem.get().type(FP32))));
    for (int queries : new int[] {2, 16, 17, 33, 65}) {
      add(dense(1, queries, 300).sizes(160, 72));
    }
    return tests();
  }

  @TestFactory
  Stream<DynamicTest> wideHeadsWithOptions() {
    withEveryOption(() -> dense(1, 70, 140).heads(2, 1).sizes(264, 264).alibi());
    add(decoding(1, padded(5, 300, 9)).heads(4, 1).size(512).bias(Table.NOISE));
    add(dense(1, 70, 70).sizes(64, 512).mask(Table.HOLES).statistics());
    add(new Problem(Side.ragged(70, 0, 300), Side.ragged(9, 5, 140)).size(320).dropout(0.1));
    return tests();
  }

  private void withEveryOption(Supplier<Problem> problem) {
    OPTIONS.forEach(option -> add(option.apply(problem.get())));
  }

  private void add(Problem problem) {
    problems.add(problem.type(Variants.sixteenBit(Integer.bitCount(problems.size()))));
  }

  private Stream<DynamicTest> tests() {
    return Rig.tests(Target.withoutRocm(), problems);
  }
}
