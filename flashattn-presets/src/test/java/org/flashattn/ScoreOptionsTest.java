package org.flashattn;

import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.UINT8;
import static org.flashattn.Problem.Side.paged;
import static org.flashattn.Problem.Side.ragged;
import static org.flashattn.Problem.decoding;
import static org.flashattn.Problem.dense;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;
import java.util.stream.Stream;
import org.flashattn.CacheFormat.Per;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Windows, sinks, softcap and ALiBi, in each kind of call. */
@Tag("kernels")
class ScoreOptionsTest {
  private static final float NO_SINK = Float.NEGATIVE_INFINITY;

  /** Some have a sequence without keys, or queries that stand before the first key. */
  private static final List<Supplier<Problem>> CALLS =
      List.of(
          () -> dense(1, 140, 270).causal(),
          () -> dense(1, 140, 100).type(FP16).size(128),
          () -> new Problem(ragged(130, 1, 20), paged(16, 200, 300, 0)).causal(),
          () -> decoding(1, paged(16, 1100, 0, 40)),
          () -> decoding(3, paged(37, 300, 2)).type(FP16).size(128),
          () -> decoding(2, paged(16, 300, 0)).cache(UINT8, Per.CHANNEL),
          () -> decoding(20, paged(16, 150, 7)).type(FP32).size(24));

  @TestFactory
  Stream<DynamicTest> windows() {
    return inEachCall(
        List.of(p -> p.left(70), p -> p.causal(false).left(9).right(30).diagonal(50)));
  }

  @TestFactory
  Stream<DynamicTest> sinks() {
    return inEachCall(
        List.of(p -> p.sinks(-3, 0, 4, 7), p -> p.sinks(NO_SINK, 1e30f, 200, -1e30f)));
  }

  @TestFactory
  Stream<DynamicTest> softcap() {
    return inEachCall(
        List.of(
            p -> p.softcap(15).edit("wide scores", data -> data.q.multiply(8)),
            p -> p.softcap(1).scale(-0.2)));
  }

  @TestFactory
  Stream<DynamicTest> alibi() {
    return inEachCall(
        List.of(Problem::alibi, p -> p.alibi().causal(false).diagonal(30).scale(-0.1)));
  }

  @TestFactory
  Stream<DynamicTest> together() {
    return inEachCall(
        List.of(
            p -> p.softcap(5).alibi().sinks(1, NO_SINK, -2, 3).left(100),
            p -> p.alibi().sinks(0, 2).scale(0).withoutLse()));
  }

  @TestFactory
  Stream<DynamicTest> togetherAtEachHeadSize() {
    List<Problem> problems = new ArrayList<>();
    for (int size : new int[] {32, 96, 192, 256}) {
      problems.add(dense(1, 140, 200).size(size).causal().softcap(5).alibi().sinks(1, 3));
      problems.add(decoding(2, paged(16, 300)).size(size).softcap(5).alibi().sinks(1, 3));
    }
    problems.add(dense(2, 70, 0).sinks(1, NO_SINK));
    problems.add(dense(2, 1, 0).sinks(1, NO_SINK));
    return Rig.tests(Target.all(), problems);
  }

  private static Stream<DynamicTest> inEachCall(List<UnaryOperator<Problem>> options) {
    List<Problem> problems = new ArrayList<>();
    for (UnaryOperator<Problem> option : options) {
      CALLS.forEach(call -> problems.add(option.apply(call.get().heads(4, 2))));
    }
    return Rig.tests(Target.all(), problems);
  }
}
