package org.flashattn.serving;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Arrangement.HEADS_FIRST;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Expect.badData;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;
import static org.flashattn.serving.Turns.thinned;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;

import java.util.ArrayList;
import java.util.List;
import java.util.function.UnaryOperator;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.Attention;
import org.flashattn.Cpu;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.BatchInvariance;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Drafts;
import org.flashattn.fixtures.Latent;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryInstructionSet;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** The hint that neighbouring sequences begin with the same pages. */
@Tag("kernels")
class SharedPrefixTest {
  private final List<Problem> problems = new ArrayList<>();
  private final Turns turns = new Turns();

  /** So many sequences, which share whole pages up to `shared` keys and have up to 60 more. */
  private Problem flat(int batch, int queries, int shared, int pageSize) {
    Side keys = paged(pageSize, turns.between(batch, shared + queries, shared + 60));
    return decoding(queries, keys).sharing(shared / pageSize);
  }

  /** Of eight sequences, all share 160 keys, six of them 320, and four of those 480. */
  private static Problem nested(int queries) {
    Side keys = paged(16, 170, 330, 500, 490, 555, 488, 400, 200);
    return decoding(queries, keys).heads(4, 1).sharing(10, 20, 30, 30, 30, 20, 10);
  }

  @TestFactory
  Stream<DynamicTest> eachWayToShare() {
    problems.add(flat(8, 1, 256, 16).heads(8, 2));
    problems.add(nested(1));
    problems.add(nested(3).type(FP16));
    // Two groups, and a sequence between them that is in neither.
    Side nine = paged(16, 300, 290, 270, 333, 500, 200, 210, 250, 193);
    problems.add(decoding(1, nine).heads(4, 1).sharing(16, 16, 16, 0, 0, 12, 12, 12));
    // Each shares more than the one before it, and then less.
    Side stairs = paged(1, 700, 701, 702, 703, 704, 705, 706, 707, 708, 709, 710);
    problems.add(
        decoding(2, stairs).heads(3, 1).sharing(100, 200, 300, 400, 500, 650, 450, 333, 222, 1));
    // The last page too, as after a fork: with equal lengths, and with lengths that end within it.
    problems.add(decoding(1, paged(64, 300, 300, 300, 300, 300)).heads(3, 1).sharing(5));
    problems.add(decoding(4, paged(256, 300, 290, 500, 257, 512)).heads(2, 1).sharing(2));
    problems.add(decoding(2, paged(256, 300, 290, 500, 257, 512)).causal(false).sharing(2));
    // Too little, and nothing.
    problems.add(flat(5, 1, 16, 16).heads(4, 1));
    problems.add(flat(5, 1, 200, 16).heads(4, 1).sharing(0));
    // A sharer with no keys, and one with fewer than its queries.
    problems.add(decoding(3, paged(16, 300, 300, 0, 300, 2, 300)).heads(4, 1).sharing(18));
    return Rig.tests(Target.all(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> eachNumberOfSequences() {
    for (int batch : new int[] {2, 3, 8, 17, 33, 64, 129, 300}) {
      for (int group : new int[] {1, 4, 7, 16}) {
        int shared = batch < 100 ? turns.of(List.of(512, 1000, 2304)) : 520;
        int keyHeads = batch < 20 ? 2 : 1;
        Problem problem = flat(batch, 1, shared, batch < 100 ? turns.pageSize() : 16);
        problems.add(turns.vary(problem.heads(keyHeads * group, keyHeads)));
      }
    }
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> eachNumberOfQueries() {
    for (int queries = 2; queries <= 8; queries++) {
      for (int group : new int[] {1, 4, 8}) {
        Problem problem = flat(turns.of(List.of(5, 12, 40)), queries, 1024, turns.pageSize());
        problems.add(turns.vary(problem.heads(group, 1)));
      }
    }
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> longAndDeepPrefixes() {
    problems.add(flat(16, 1, 8192, 16).heads(8, 2).size(128));
    problems.add(flat(4, 1, 33000, 64).heads(8, 1).sinks(3));
    problems.add(flat(6, 1, 4096, 16).heads(48, 1).size(128));
    // One prompt, four tasks that continue it, and ten samples of each.
    int[] pages = IntStream.range(1, 40).map(b -> b % 10 == 0 ? 128 : 200).toArray();
    Side samples = paged(16, turns.between(40, 3201, 3300));
    problems.add(decoding(1, samples).heads(8, 2).size(128).sharing(pages));
    // Seventy pairs, and a prefix that grows with each sequence.
    int[] pairs = IntStream.range(0, 139).map(b -> b % 2 == 0 ? 20 : 0).toArray();
    problems.add(decoding(1, paged(16, turns.between(140, 321, 340))).heads(8, 1).sharing(pairs));
    Side growing = paged(16, IntStream.range(1, 61).map(b -> 112 * b + 5).toArray());
    int[] stairs = IntStream.range(1, 60).map(b -> 7 * b).toArray();
    problems.add(decoding(1, growing).heads(4, 1).sharing(stairs));
    // Long remainders.
    problems.add(decoding(1, paged(16, 600, 9000, 700, 3000, 513)).heads(6, 2).sharing(32));
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> eachOption() {
    List<UnaryOperator<Problem>> options =
        List.of(
            it -> it.left(100),
            it -> it.left(495),
            it -> it.left(5000),
            it -> it.chunk(200),
            it -> it.chunk(512),
            it -> it.diagonal(250),
            it -> it.causal(false),
            Problem::alibi,
            it -> it.softcap(4).scale(-0.3),
            it -> it.sinks(1, Float.NEGATIVE_INFINITY, 9, Float.POSITIVE_INFINITY).statistics(),
            it -> it.bias(Table.NOISE).mask(Table.HOLES),
            it -> it.dropout(0.3),
            it -> it.probabilities(PACKED),
            it -> it.drafts(Drafts.ROOTS),
            it -> it.type(FP32).sizes(20, 36),
            it -> it.sizes(192, 128).withoutLse(),
            it -> it.latent(96, 64).rotaryQueries(PACKED),
            it -> it.arranged(HEADS_FIRST, HEADS_FIRST, HEADS_FIRST, HEADS_FIRST));
    options.forEach(option -> problems.add(option.apply(nested(2))));
    return Rig.tests(Target.all(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> eachKindOfCache() {
    for (DataType type : CacheFormat.TYPES) {
      for (Per scales : Per.PRESENT) {
        problems.add(turns.vary(flat(12, turns.of(List.of(1, 2)), 768, turns.pageSize())));
        problems.get(problems.size() - 1).heads(8, 2).cache(type, scales);
      }
    }
    problems.add(Latent.decoding(16, 1, paged(64, 600, 530, 513, 700)).sharing(8));
    problems.add(
        Latent.decoding(4, 1, paged(64, 600, 530, 513, 700)).cache(Latent.MLA656).sharing(8));
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> besidePromptsAndIdleSequences() {
    int[] queries = {1, 2, 0, 1, 150, 1, 8, 1, 40, 3};
    Side keys = paged(16, 1100, 1030, 1024, 1500, 1174, 1025, 1200, 1040, 1064, 1027);
    for (Side own : List.of(ragged(queries).withSpare(1), padded(0, queries))) {
      problems.add(turns.vary(new Problem(own, keys)).heads(8, 2).causal().sharing(64));
      problems.add(turns.vary(new Problem(own, keys)).heads(2, 1).sharing(64).drafts(Drafts.BUSHY));
    }
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @OnEveryDevice
  void batchInvarianceOverridesTheHint(Target target) {
    BatchInvariance.compare(target, nested(1));
  }

  /** The others share the good pages before it, and must not be harmed. */
  @OnEveryDevice
  void aBadPageEmptiesOnlyItsOwnSequence(Target target) {
    Side keys = paged(16, 0, 530, 520, 540, 513, 525);
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, decoding(1, keys).heads(2, 1).sharing(32));
      rig.keyExtents.slice(0, 0, 1).copyFrom(new int[] {530});
      for (int entry : new int[] {0, 20, 33}) {
        int[] row = rig.pageTable.select(0, 1).toIntArray();
        row[entry] = Integer.MAX_VALUE;
        rig.pageTable.select(0, 0).copyFrom(row);
        rig.poison();
        badData(stream, rig.call::run, "page_table", "sequence 0");
        rig.verify();
      }
    }
  }

  @OnEveryDevice
  void aBadSharedPageEmptiesAllThatShareIt(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, flat(6, 1, 512, 16).heads(4, 1));
      rig.pageTable.select(1, 9).copyFrom(new int[] {-7, -7, -7, -7, -7, -7});
      badData(stream, rig.call::run, "page_table");
      assertThat(rig.output()).containsOnly(0);
      assertThat(rig.lse()).containsOnly(Float.NEGATIVE_INFINITY);
    }
  }

  /** Sharing changes the order of the sums, which is the only trace that it leaves. */
  @OnEveryInstructionSet
  void theCpuSharesAndRepeatsItsBitsOnAnyThreads(Target target) {
    Problem problem = flat(24, 1, 2304, 16).heads(4, 1).type(FP32);
    int threads = Cpu.threads();
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, thinned(List.of(problem)).get(0));
      rig.runAndVerify();
      Tensor unshared = Attention.causal().forward(stream, rig.inputs).output();
      assertThat(rig.output()).isNotEqualTo(unshared.toFloatArray());
      for (int count : new int[] {1, 5}) {
        Cpu.setThreads(count);
        Tensor again = problem.attention().forward(stream, rig.inputs).output();
        assertArrayEquals(rig.output(), again.toFloatArray());
      }
    } finally {
      Cpu.setThreads(threads);
    }
  }
}
