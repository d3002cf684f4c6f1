package org.flashattn.serving;

import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.FP16;
import static org.flashattn.fixtures.Arrangement.HEADS_FIRST;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;
import static org.flashattn.serving.Turns.thinned;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.UnaryOperator;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.fixtures.BatchInvariance;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Drafts;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Everything between a single token and a prompt: drafts, and chunks of a prompt over a cache. */
@Tag("kernels")
class ChunkTest {
  private static final List<Integer> GROUPS = List.of(1, 3, 4, 7, 8, 48, 64);

  private final List<Problem> problems = new ArrayList<>();
  private final Turns turns = new Turns();

  private Problem withGroup(Problem problem, int group) {
    int keyHeads = group < 8 ? 2 : 1;
    return turns.vary(problem).heads(keyHeads * group, keyHeads);
  }

  @TestFactory
  Stream<DynamicTest> eachNumberOfQueriesAndGroup() {
    for (int queries : new int[] {1, 2, 3, 5, 8, 16, 17, 32, 43, 64, 100, 128, 129, 257, 600}) {
      for (int group : GROUPS) {
        int rows = queries * group;
        int[] before = rows > 4000 ? new int[] {300} : new int[] {rows > 500 ? 900 : 2500, 0, 190};
        int[] keys = Arrays.stream(before).map(n -> n + queries).toArray();
        problems.add(withGroup(decoding(queries, paged(turns.pageSize(), keys)), group));
      }
    }
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> smallOnesOnEveryTarget() {
    for (int group : GROUPS) {
      int queries = 200 / group;
      Side keys = paged(turns.pageSize(), queries + 300, 70, 0, 1);
      problems.add(new Problem(ragged(queries, 1, 2, 3), keys).heads(group, 1).causal());
    }
    return Rig.tests(Target.all(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> mixedBatches() {
    int[] queries = {1, 300, 0, 5, 1, 1, 33, 2, 0, 128, 16, 1, 7};
    int[] keys = {2000, 1300, 50, 700, 1, 0, 2200, 1, 0, 128, 900, 4100, 64};
    for (int group : GROUPS) {
      Side cache = paged(turns.pageSize(), keys);
      problems.add(withGroup(new Problem(ragged(queries).withSpare(1), cache), group).causal());
    }
    problems.add(withGroup(new Problem(padded(2, queries), paged(16, keys)), 4).causal());
    problems.add(withGroup(new Problem(ragged(queries), padded(3, keys)), 3).causal().size(64));
    problems.add(withGroup(new Problem(ragged(queries), ragged(keys)), 7));
    // More sequences than a GPU has cores, or a scheduler's block has threads.
    for (int most : new int[] {1, 5, 20}) {
      Side many = paged(16, turns.between(300, 0, 150));
      problems.add(new Problem(ragged(turns.between(300, 0, most)), many).heads(8, 1).causal());
    }
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> longKeys() {
    problems.add(decoding(32, paged(16, 40000)).heads(8, 1));
    problems.add(decoding(130, paged(256, 20000)).heads(1, 1).size(128).type(FP16));
    problems.add(decoding(5, paged(1, 17000, 300)).heads(7, 1).size(256));
    problems.add(decoding(1, paged(48, 20000, 9000)).heads(48, 1).size(128));
    problems.add(decoding(40, padded(1, 12000, 40)).heads(4, 1));
    problems.add(Problem.dense(1, 70, 12000).heads(3, 1));
    Side keys = paged(64, 20000, 500, 3000, 700);
    problems.add(new Problem(ragged(50, 1, 1, 1), keys).heads(4, 1).size(128).causal());
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> eachOption() {
    List<UnaryOperator<Problem>> options =
        List.of(
            it -> it.left(0),
            it -> it.left(700),
            it -> it.causal(false).left(300).right(9),
            it -> it.chunk(512),
            it -> it.diagonal(-3),
            it -> it.diagonal(600),
            Problem::alibi,
            it -> it.softcap(4).scale(-0.2),
            it -> it.sinks(1, Float.NEGATIVE_INFINITY, 9).statistics(),
            it -> it.bias(Table.HOLES),
            it -> it.mask(Table.HOLES),
            it -> it.dropout(0.2),
            it -> it.size(96).withoutLse(),
            it -> it.size(192),
            it -> it.sizes(32, 72),
            it -> it.arranged(HEADS_FIRST, HEADS_FIRST, HEADS_FIRST, HEADS_FIRST),
            it -> it.spoil(1));
    for (UnaryOperator<Problem> option : options) {
      Side keys = paged(turns.pageSize(), 1550, 100, 1030);
      problems.add(option.apply(withGroup(decoding(9, keys), 8)));
      problems.add(option.apply(withGroup(new Problem(ragged(70, 1, 12), keys), 3).causal()));
    }
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> eachKindOfCache() {
    for (DataType type : CacheFormat.TYPES) {
      for (int queries : new int[] {8, 50}) {
        Problem problem = decoding(queries, paged(turns.pageSize(), 2100, 60));
        problems.add(withGroup(problem, turns.of(GROUPS)).cache(type, turns.of(Per.PRESENT)));
      }
    }
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> batchInvariance() {
    Side queries = ragged(1, 140, 8, 3, 33, 1);
    for (int group : GROUPS) {
      Side keys = paged(turns.pageSize(), 4100, 700, 2049, 3, 1500, 130);
      problems.add(withGroup(new Problem(queries, keys), group).causal());
    }
    Side keys = paged(16, 4100, 700, 24, 2049);
    problems.add(withGroup(decoding(24, keys), 4).left(1500).sinks(1, 2));
    problems.add(withGroup(decoding(24, keys), 8).cache(E4M3, Per.HEAD));
    problems.add(withGroup(decoding(24, keys), 8).drafts(Drafts.BUSHY));
    return thinned(problems).stream()
        .flatMap(
            problem ->
                Target.hardware().stream()
                    .map(
                        target ->
                            DynamicTest.dynamicTest(
                                problem + " on " + target,
                                () -> BatchInvariance.compare(target, problem))));
  }
}
