package org.flashattn.forward;

import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.UINT8;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.flashattn.fixtures.Workload;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** The options and the extra outputs of forward, in each kind of call. */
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
          () -> decoding(70, paged(16, 300, 9)).cache(DataType.E4M3, Per.TOKEN).size(128),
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
  Stream<DynamicTest> chunks() {
    return inEachCall(
        List.of(
            p -> p.chunk(100),
            p -> p.causal(false).chunk(64),
            p -> p.chunk(2).diagonal(-1),
            p -> p.causal(false).chunk(1000).left(150)));
  }

  @TestFactory
  Stream<DynamicTest> biasAndMask() {
    return inEachCall(
        List.of(
            p -> p.bias(Table.HOLES),
            p -> p.bias(Table.NOISE.axes("1hqk").arranged(PACKED).fp32(true)).scale(-0.1),
            p -> p.bias(Table.NOISE).scale(0),
            p -> p.mask(Table.HOLES)));
  }

  @TestFactory
  Stream<DynamicTest> statistics() {
    return inEachCall(
        List.of(
            Problem::statistics,
            p -> p.statistics().sinks(NO_SINK, 9, -2, 2).scale(-0.1).withoutLse(),
            p -> p.statistics().edit("rising scores", ScoreOptionsTest::growKeys)));
  }

  @TestFactory
  Stream<DynamicTest> probabilities() {
    return inEachCall(List.of(p -> p.probabilities(PACKED)));
  }

  @TestFactory
  Stream<DynamicTest> dropout() {
    return inEachCall(List.of(p -> p.dropout(0.3), p -> p.dropout(0.5).sinks(5, 6).withoutLse()));
  }

  @TestFactory
  Stream<DynamicTest> together() {
    return inEachCall(
        List.of(
            p -> p.softcap(5).alibi().sinks(1, NO_SINK, -2, 3).left(100),
            p -> p.featured().chunk(200).left(150).statistics().probabilities(PACKED),
            p -> p.scoreOptions().statistics().batchInvariant(),
            p -> p.alibi().sinks(0, 2).scale(0).withoutLse()));
  }

  @TestFactory
  Stream<DynamicTest> togetherAtEachHeadSize() {
    List<Problem> problems = new ArrayList<>();
    for (int size : new int[] {32, 96, 192, 256}) {
      problems.add(dense(1, 140, 200).size(size).causal().softcap(5).alibi().sinks(1, 3));
      problems.add(decoding(2, paged(16, 300)).size(size).softcap(5).alibi().sinks(1, 3));
    }
    for (int turn = 0; turn < 2; turn++) {
      problems.addAll(Variants.bySize(turn, () -> dense(1, 200, 400).featured().statistics()));
    }
    problems.addAll(
        Variants.bySize(0, () -> decoding(130, paged(48, 300)).featured().statistics()));
    problems.addAll(
        Variants.bySize(1, () -> decoding(2, paged(16, 3000)).scoreOptions().statistics()));
    for (DataType type : CacheFormat.TYPES) {
      Problem mixed = new Problem(ragged(1, 70, 3), paged(16, 700, 140, 9)).heads(4, 1).causal();
      problems.add(mixed.cache(type, Per.TOKEN).scoreOptions().statistics().probabilities(PACKED));
    }
    for (int queries : new int[] {70, 1}) {
      problems.add(dense(2, queries, 0).sinks(1, NO_SINK));
      problems.add(dense(2, queries, 0).scoreOptions().statistics().probabilities(PACKED));
      problems.add(dense(2, queries, 0).statistics());
    }
    problems.add(new Problem(ragged(0, 0).withSpare(4), ragged(3, 9)).probabilities(PACKED));
    return Rig.tests(Target.all(), problems);
  }

  /** The largest score comes late, and outgrows a kernel's running maximum by only a little. */
  private static void growKeys(Workload data) {
    data.q.edit((q, at, query, head) -> q[at] = 2);
    data.k.edit((k, at, key, head) -> k[at] = 8 * key / (key + 100f));
  }

  private static Stream<DynamicTest> inEachCall(List<UnaryOperator<Problem>> options) {
    List<Problem> problems = new ArrayList<>();
    for (UnaryOperator<Problem> option : options) {
      CALLS.forEach(call -> problems.add(option.apply(call.get().heads(4, 2))));
    }
    return Rig.tests(Target.all(), problems);
  }
}
