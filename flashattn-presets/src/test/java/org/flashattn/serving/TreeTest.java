package org.flashattn.serving;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT8;
import static org.flashattn.fixtures.Arrangement.HEADS_FIRST;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;
import static org.flashattn.serving.Turns.thinned;

import java.util.ArrayList;
import java.util.List;
import java.util.function.UnaryOperator;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Rotary;
import org.flashattn.RotaryInputs;
import org.flashattn.Tensor;
import org.flashattn.fixtures.AppendRig;
import org.flashattn.fixtures.AppendRig.Pairing;
import org.flashattn.fixtures.BatchInvariance;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Drafts;
import org.flashattn.fixtures.Latent;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryTarget;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Attention by trees of drafts. */
@Tag("kernels")
class TreeTest {
  private static final List<Drafts> BRANCHING =
      List.of(Drafts.BUSHY, Drafts.SCATTERED, Drafts.BINARY, Drafts.BRAID, Drafts.TRUNK);

  private final List<Problem> problems = new ArrayList<>();
  private final Turns turns = new Turns();

  /** The drafts begin the sequence, begin a tile of keys, and straddle tiles. */
  private Problem trees(int drafts) {
    return decoding(drafts, paged(turns.pageSize(), drafts, drafts + 128, drafts + 187));
  }

  @TestFactory
  Stream<DynamicTest> eachShape() {
    for (Drafts shape : Drafts.values()) {
      problems.add(trees(4).heads(4, 1).drafts(shape));
      problems.add(trees(70).heads(2, 1).drafts(shape));
    }
    return Rig.tests(Target.all(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> eachSizeAndGroup() {
    for (int drafts : new int[] {1, 2, 7, 16, 17, 32, 33, 63, 64, 65, 128, 129, 300}) {
      for (int group : new int[] {1, 3, 4, 8, 16}) {
        Side keys = paged(turns.pageSize(), drafts + turns.between(1, 0, 40)[0], drafts + 1200);
        int keyHeads = group < 8 ? 2 : 1;
        Problem problem = decoding(drafts, keys).heads(keyHeads * group, keyHeads);
        problems.add(turns.vary(problem).drafts(turns.of(BRANCHING)));
      }
    }
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> windowsAndChunksFollowTheDepth() {
    for (int drafts : new int[] {8, 75}) {
      for (Drafts shape : BRANCHING) {
        int group = drafts == 8 ? 2 : 1;
        int left = turns.of(List.of(0, 1, 2, 5));
        problems.add(trees(drafts).heads(group, 1).drafts(shape).left(left));
        problems.add(trees(drafts).heads(group, 1).drafts(shape).left(drafts / 3 + 1).alibi());
        problems.add(trees(drafts).heads(1, 1).drafts(shape).left(130).type(FP16));
        problems.add(
            trees(drafts).heads(group, 1).drafts(shape).chunk(turns.of(List.of(1, 3, 10))));
        problems.add(trees(drafts).heads(1, 1).drafts(shape).chunk(95).left(60));
      }
    }
    return Rig.tests(Target.all(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> longKeysUnderAWindow() {
    for (int size : Turns.HEAD_SIZES) {
      Side keys = paged(16, 6000, 2100);
      problems.add(decoding(4, keys).heads(4, 1).size(size).drafts(Drafts.BINARY).left(2047));
      problems.add(decoding(40, keys).heads(8, 1).size(size).drafts(Drafts.BUSHY).left(2047));
      problems.add(decoding(300, keys).heads(2, 1).size(size).drafts(Drafts.BRAID).left(100));
      problems.add(decoding(300, keys).heads(2, 1).size(size).drafts(Drafts.BRAID).chunk(1920));
    }
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> eachOption() {
    List<UnaryOperator<Problem>> options =
        List.of(
            Problem::alibi,
            it -> it.softcap(4),
            it -> it.sinks(1, -2),
            it -> it.scale(-0.2).statistics(),
            it -> it.bias(Table.NOISE),
            it -> it.mask(Table.HOLES),
            it -> it.dropout(0.3),
            it -> it.alibi().left(4).probabilities(PACKED),
            it -> it.scoreOptions().left(40),
            it -> it.type(FP32).size(20).alibi(),
            it -> it.sizes(192, 128).withoutLse(),
            it -> it.size(96).batchInvariant(),
            it -> it.arranged(HEADS_FIRST, HEADS_FIRST, HEADS_FIRST, HEADS_FIRST));
    for (UnaryOperator<Problem> option : options) {
      problems.add(option.apply(trees(7).heads(2, 1).drafts(turns.of(BRANCHING))));
      problems.add(option.apply(trees(40).heads(2, 1).drafts(turns.of(BRANCHING))));
    }
    return Rig.tests(Target.all(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> eachKindOfCache() {
    for (DataType type : CacheFormat.TYPES) {
      for (int drafts : new int[] {4, 35}) {
        Problem problem = turns.vary(trees(drafts).heads(2, 1)).cache(type, turns.of(Per.PRESENT));
        problems.add(problem.drafts(turns.of(BRANCHING)));
      }
    }
    problems.add(Latent.decoding(2, 3, paged(16, 3, 70)).drafts(Drafts.BINARY));
    problems.add(Latent.decoding(3, 9, paged(64, 70)).cache(Latent.MLA656).drafts(Drafts.BUSHY));
    return Rig.tests(Target.all(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> eachFormOfBatch() {
    int[] queries = {5, 0, 1, 70, 16, 2};
    int[] keys = {200, 9, 1, 70, 131, 65};
    for (Side own : List.of(ragged(queries).withSpare(2), padded(3, queries))) {
      for (Side cache : List.of(paged(16, keys), padded(5, keys), ragged(keys).withSpare(1))) {
        problems.add(new Problem(own, cache).heads(3, 1).drafts(turns.of(BRANCHING)));
      }
    }
    problems.add(Problem.dense(2, 37, 37).drafts(Drafts.BUSHY));
    problems.add(Problem.dense(3, 6, 150).drafts(Drafts.SCATTERED));
    // Not a right-padded batch, although q and k have one length.
    problems.add(decoding(20, padded(0, 20, 20)).drafts(Drafts.BINARY));
    // A batch's unused rows have no keys.
    problems.add(decoding(5, paged(16, 0, 40, 0)).drafts(Drafts.BINARY).sinks(1));
    return Rig.tests(Target.all(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> besidePromptsAndSingleTokens() {
    Side queries = ragged(1, 600, 26, 1, 0, 64, 4, 130);
    Side keys = paged(16, 3000, 700, 2500, 1, 77, 5000, 900, 130);
    for (Drafts shape : List.of(Drafts.TRUNK, Drafts.BUSHY, Drafts.CHAIN)) {
      problems.add(turns.vary(new Problem(queries, keys).heads(8, 2)).drafts(shape));
      problems.add(turns.vary(new Problem(queries, keys).heads(7, 1)).drafts(shape).left(300));
    }
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> givenAsAMask() {
    for (int drafts : new int[] {3, 16, 64, 130}) {
      for (int group : new int[] {1, 4, 7}) {
        Side keys = paged(turns.pageSize(), drafts + 2000, drafts + 77, drafts);
        Problem problem = turns.vary(decoding(drafts, keys).heads(2 * group, 2));
        problems.add(problem.draftsAsMask(turns.of(BRANCHING)).causal(group != 4));
      }
    }
    Problem ragged = new Problem(ragged(20, 1, 64), paged(16, 900, 300, 1500)).heads(8, 2);
    problems.add(ragged.cache(E4M3, Per.HEAD).draftsAsMask(Drafts.BUSHY));
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @OnEveryDevice
  void batchInvariance(Target target) {
    Side keys = paged(16, 1100, 40, 300, 1);
    Problem problem = new Problem(ragged(4, 40, 9, 1), keys).heads(2, 1);
    BatchInvariance.compare(target, problem.drafts(Drafts.BUSHY));
  }

  @OnEveryTarget
  void anAppendRotatesEachDraftToItsDepth(Target target) {
    for (Drafts shape : Drafts.values()) {
      Problem mixed = new Problem(ragged(1, 70, 0, 9).withSpare(1), paged(16, 16, 70, 8, 66));
      Problem dense = decoding(5, padded(0, 5, 50)).cache(INT8, Per.TOKEN);
      try (DeviceStream stream = target.open()) {
        new AppendRig(stream, mixed.drafts(shape)).rotate(Pairing.HALVES, 0, 64).runAndVerify();
        new AppendRig(stream, dense.drafts(shape))
            .rotate(Pairing.INTERLEAVED, 8, 32)
            .runAndVerify();
      }
    }
  }

  @OnEveryDevice
  void rotaryOnItsOwnFollowsTheDepthToo(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor cos = stream.tensor(FP32, 3, 1).copyFrom(new float[] {10, 20, 30});
      Tensor sin = stream.tensor(FP32, 3, 1).copyFrom(new float[3]);
      Tensor q = stream.tensor(FP32, 5, 1, 2).copyFrom(new float[] {1, 0, 1, 0, 1, 0, 1, 0, 1, 0});
      Rotary.halves(cos, sin)
          .run(stream, RotaryInputs.of(q).parents(Rig.ints(stream, -1, 0, 0, 2, -1)));
      assertThat(q.select(2, 0).toFloatArray()).containsExactly(10, 20, 20, 30, 10);
    }
  }
}
