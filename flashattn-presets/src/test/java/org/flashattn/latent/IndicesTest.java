package org.flashattn.latent;

import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT8;
import static org.flashattn.DataType.UINT4X2;
import static org.flashattn.fixtures.Arrangement.HEADS_FIRST;
import static org.flashattn.fixtures.Expect.badData;
import static org.flashattn.fixtures.Indices.Pattern.FULL;
import static org.flashattn.fixtures.Indices.Pattern.GAPS;
import static org.flashattn.fixtures.Indices.Pattern.REPEATED;
import static org.flashattn.fixtures.Indices.Pattern.SCATTERED;
import static org.flashattn.fixtures.Indices.Pattern.SOME_EMPTY;
import static org.flashattn.fixtures.Latent.inTurn;
import static org.flashattn.fixtures.Latent.listing;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Corruption;
import org.flashattn.fixtures.Indices;
import org.flashattn.fixtures.Indices.Pattern;
import org.flashattn.fixtures.Latent;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Paging;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Queries that see only the keys in their lists. The keys that none lists are NaN. */
@Tag("kernels")
class IndicesTest {
  private static final Indices SOME = Indices.of(70, SCATTERED);

  private final List<Problem> problems = new ArrayList<>();

  @TestFactory
  Stream<DynamicTest> eachKindOfCacheAndWorker() {
    return Rig.tests(Target.all(), Latent.variants(() -> listing(1, 1, paged(16, 90, 3), SOME)));
  }

  @TestFactory
  Stream<DynamicTest> listsOfAnyLength() {
    int[] heads = {16, 64, 17};
    for (int entries : new int[] {0, 1, 7, 63, 64, 65, 128, 150}) {
      Indices indices = Indices.of(entries, FULL);
      problems.add(listing(heads[problems.size() % 3], 1, paged(64, 140, 0, 9), indices));
    }
    problems.add(listing(64, 2, paged(64, 9), Indices.of(0, FULL)).sinks(1, 2).statistics());
    return Rig.tests(Target.all(), inTurn(problems));
  }

  @TestFactory
  Stream<DynamicTest> negativeEntriesAnywhere() {
    for (Pattern pattern : Pattern.values()) {
      Indices indices = Indices.of(pattern == GAPS ? 330 : 100, pattern);
      problems.add(listing(5, 3, paged(48, 150), indices));
      problems.add(listing(64, 3, paged(4, 150), indices).thinning(3));
    }
    return Rig.tests(Target.all(), inTurn(problems));
  }

  @TestFactory
  Stream<DynamicTest> anyHeadsOverEveryFormOfKeys() {
    int[] lengths = {100, 9, 0, 30};
    int[] heads = {1, 128, 40, 16, 96, 32, 5, 64};
    for (Side keys :
        List.of(
            Side.dense(4, 33),
            padded(5, lengths),
            ragged(lengths).withSpare(2),
            paged(1, lengths))) {
      for (Side queries : List.of(Side.dense(4, 1), ragged(1, 0, 2, 2).withSpare(1))) {
        problems.add(Latent.of(new Problem(queries, keys), heads[problems.size()]).indices(SOME));
      }
    }
    return Rig.tests(Target.all(), inTurn(problems));
  }

  @TestFactory
  Stream<DynamicTest> withOptions() {
    for (int heads : Latent.HEADS) {
      Supplier<Problem> problem =
          () -> listing(heads, 2, paged(16, 90), Indices.of(70, SOME_EMPTY));
      problems.add(problem.get().sinks(5, -2, Float.NEGATIVE_INFINITY).statistics());
      problems.add(problem.get().statistics().scale(-0.05));
      problems.add(problem.get().softcap(1.5).withoutLse());
      problems.add(listing(heads, 1, paged(16, 90), SOME).scale(0).batchInvariant());
    }
    return Rig.tests(Target.all(), inTurn(problems));
  }

  @TestFactory
  Stream<DynamicTest> listsWithAnyStrides() {
    for (Arrangement arrangement : Arrangement.WRITABLE) {
      int heads = problems.size() % 2 == 0 ? 64 : 3;
      problems.add(listing(heads, 2, paged(16, 40, 9), SOME.arranged(arrangement)));
    }
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> otherShapesAndTypes() {
    for (Side keys : List.of(paged(5, 140, 0, 9), ragged(140, 0, 9), padded(2, 140, 0, 9))) {
      Supplier<Problem> problem = () -> new Problem(ragged(20, 2, 1), keys).heads(6, 2);
      problems.add(problem.get().size(128).indices(SOME));
      problems.add(
          problem
              .get()
              .sizes(20, 7)
              .type(FP32)
              .indices(Indices.of(200, GAPS))
              .sinks(1, 2)
              .statistics());
      problems.add(
          problem.get().type(FP16).indices(Indices.of(30, REPEATED)).cache(INT8, Per.TOKEN));
      problems.add(
          problem
              .get()
              .latent(20, 7)
              .indices(SOME)
              .cache(UINT4X2, Per.CHANNEL)
              .rotaryQueries(HEADS_FIRST));
      problems.add(problem.get().latent(64, 64).indices(Indices.of(0, FULL)));
    }
    problems.add(listing(3, 2, paged(16, 90), SOME).type(FP32).cache(Latent.MLA656));
    return Rig.tests(Target.all(), problems);
  }

  /** A GPU cuts each of these among many workers. */
  @TestFactory
  Stream<DynamicTest> longLists() {
    problems.add(listing(16, 1, paged(64, 2500), Indices.of(3000, GAPS)).statistics());
    problems.add(
        listing(128, 2, paged(64, 3000), Indices.of(2048, SOME_EMPTY)).thinning(9).sinks(8, 1));
    problems.add(listing(5, 1, padded(0, 1500), Indices.of(2048, Pattern.SINGLE)));
    return Rig.tests(Target.devices(), inTurn(problems));
  }

  /** More queries than a GPU has blocks. */
  @TestFactory
  Stream<DynamicTest> prompts() {
    Side queries = ragged(200, 1, 90);
    for (int heads : List.of(3, 64)) {
      Problem problem = Latent.of(new Problem(queries, ragged(200, 70, 90)), heads);
      problems.add(
          problem.indices(Indices.of(70, SOME_EMPTY)).statistics().thinning(heads / 3 + 1));
    }
    return Rig.tests(Target.devices(), inTurn(problems));
  }

  @OnEveryDevice
  void thePageTableIsNotRead(Target target) {
    for (Problem problem : forEachKernel(paged(16, 90, 40, 9), SOME)) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, problem);
        fill(rig.pageTable, Integer.MAX_VALUE);
        rig.runAndVerify();
      }
    }
  }

  @OnEveryDevice
  void aSequenceWithoutKeysIgnoresItsLists(Target target) {
    for (Side keys : List.of(paged(16, 40, 0, 9), ragged(40, 0, 9))) {
      for (Problem problem : forEachKernel(keys, SOME)) {
        try (DeviceStream stream = target.open()) {
          Rig rig = new Rig(stream, problem);
          fill(rig.indices.select(0, 1), 0);
          fill(rig.indices.select(0, 2), Integer.MAX_VALUE);
          rig.runAndVerify();
        }
      }
    }
  }

  @OnEveryDevice
  void aBadLengthEmptiesItsSequence(Target target) {
    for (Problem problem : forEachKernel(paged(16, 40, 0, 9), SOME)) {
      Corruption.corruptOnce(target, problem, "k_len", rig -> rig.keyExtents.slice(0, 1, 2), 65);
    }
  }

  @OnEveryDevice
  void aSlotBeyondThePagesEmptiesItsQuery(Target target) {
    Side keys = paged(16, 9, 200, 9);
    for (Problem problem : forEachKernel(keys, Indices.of(200, SOME_EMPTY))) {
      spoilOneEntry(target, problem, new Paging(problem).pages * keys.pageSize());
    }
  }

  @OnEveryDevice
  void aKeyBeyondItsSequenceEmptiesItsQuery(Target target) {
    for (Side keys : List.of(ragged(9, 70, 9), padded(5, 9, 70, 9))) {
      for (Problem problem : forEachKernel(keys, Indices.of(70, SOME_EMPTY))) {
        spoilOneEntry(target, problem, 70);
      }
    }
  }

  /** The middle one of the three sequences has two queries. */
  private static List<Problem> forEachKernel(Side keys, Indices indices) {
    Supplier<Problem> problem = () -> new Problem(ragged(1, 2, 1), keys).indices(indices);
    return List.of(
        Latent.of(problem.get(), 5).sinks(1, 2).statistics(),
        Latent.of(problem.get(), 64).cache(Latent.MLA656),
        problem.get().heads(4, 2).size(20).statistics());
  }

  /** Gives the query whose list is empty its neighbour's, with one bad entry among the good. */
  private static void spoilOneEntry(Target target, Problem problem, int leastBad) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, problem);
      Tensor victim = rig.indices.select(0, 1);
      int[] empty = victim.toIntArray();
      int[] good = rig.indices.select(0, 2).toIntArray();
      int[][] faults = {
        {0, leastBad}, {good.length / 2, Integer.MAX_VALUE}, {good.length - 1, leastBad}
      };
      for (int[] fault : faults) {
        int[] list = good.clone();
        list[fault[0]] = fault[1];
        victim.copyFrom(list);
        rig.poison();
        badData(stream, rig.call::run, "indices", "sequence 1");
        rig.verify();
      }
      victim.copyFrom(empty);
      rig.poison();
      rig.runAndVerify();
    }
  }

  private static void fill(Tensor tensor, int value) {
    int[] values = new int[(int) tensor.elements()];
    Arrays.fill(values, value);
    tensor.copyFrom(values);
  }
}
