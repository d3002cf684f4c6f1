package org.flashattn.masks;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;
import static org.flashattn.fixtures.Table.HOLES;
import static org.flashattn.fixtures.Table.RUNS;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Drafts;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.RandomProblems;
import org.flashattn.fixtures.RangeTable;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.flashattn.fixtures.Workload;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Masks, biases and ranges that hide whole tiles, and what the hidden keys may hold. */
@Tag("kernels")
class SkippingTest {
  private static final float LOWEST_BF16 = -0x1.FEp127f;

  private static final List<Supplier<Problem>> CALLS =
      List.of(
          () -> dense(2, 150, 420).heads(2, 1).size(32).backward(),
          () -> dense(1, 300, 300).heads(1, 1).type(FP32).size(12).causal().backward(),
          () -> new Problem(ragged(130, 0, 9), padded(7, 300, 5, 260)).type(FP16).backward(),
          () -> decoding(1, paged(16, 1300, 0, 240)).heads(4, 2),
          () -> decoding(3, paged(37, 600, 2)).heads(2, 2).type(FP32).size(24),
          () -> decoding(2, paged(16, 500)).heads(12, 1).latent(80, 64).type(FP32));

  private static final List<UnaryOperator<Problem>> MASKS_AND_BIASES =
      List.of(
          it -> it.mask(RUNS),
          it -> it.mask(RUNS.axes("b11k")),
          it -> it.bias(RUNS.axes("b1qk")),
          it -> it.bias(RUNS.axes("111k").fp32(true)).mask(HOLES));

  private static final List<UnaryOperator<Problem>> RANGES =
      List.of(
          it -> it.ranges(RangeTable.of(1, "b1q")),
          it -> it.ranges(RangeTable.of(4, "bhq")),
          it -> it.ranges(RangeTable.of(2, "111")),
          it -> it.ranges(RangeTable.of(4, "1hq")).mask(RUNS).bias(RUNS.axes("11qk")));

  /** Hopper copies such a bias, if the call is not small. */
  @TestFactory
  Stream<DynamicTest> sharedBiasWithUnalignedRows() {
    List<Problem> problems = new ArrayList<>();
    for (String axes : List.of("1hqk", "b1qk", "11qk")) {
      Supplier<Problem> call = () -> dense(4, 260, 1301).heads(4, 2).bias(RUNS.axes(axes));
      problems.add(call.get().size(64).spoilHidden().backward());
      problems.add(call.get().size(128).type(FP16).preparedMask().biasGradient());
      problems.add(call.get().size(256).bias(RUNS.axes(axes).fp32(true)).thinning(7));
    }
    problems.add(
        new Problem(ragged(700, 0, 300, 40), ragged(333, 5, 129, 70))
            .bias(RUNS.axes("1hqk"))
            .backward());
    return Rig.tests(Target.hardware(), problems);
  }

  @TestFactory
  Stream<DynamicTest> runsOfHiddenKeys() {
    return Rig.tests(Target.all(), inEachCall(MASKS_AND_BIASES));
  }

  @TestFactory
  Stream<DynamicTest> rangesWithNanOutsideThem() {
    List<Problem> problems = inEachCall(RANGES);
    problems.forEach(Problem::spoilHidden);
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> rangesWithOtherOptions() {
    RangeTable ranges = RangeTable.of(3, "bhq");
    return Rig.tests(
        Target.all(),
        List.of(
            dense(1, 70, 200).featured().ranges(ranges).statistics().probabilities(PACKED),
            dense(1, 70, 200).featured().left(90).ranges(ranges).lseGradient().backward(),
            decoding(9, paged(16, 300, 40)).drafts(Drafts.BUSHY).ranges(ranges),
            decoding(1, paged(16, 700, 700)).sharing(20).ranges(ranges),
            decoding(2, paged(16, 700)).cache(DataType.UINT8, Per.TOKEN).ranges(ranges),
            decoding(40, paged(16, 300)).cache(DataType.E4M3, Per.TOKEN).ranges(ranges)));
  }

  @TestFactory
  Stream<DynamicTest> nanInHiddenKeys() {
    List<Problem> problems = inEachCall(MASKS_AND_BIASES);
    problems.forEach(Problem::spoilHidden);
    return Rig.tests(Target.all(), problems);
  }

  /** In every variant of the tuned kernels, with some tiles plain, some empty and some cut. */
  @TestFactory
  Stream<DynamicTest> nanInHiddenKeysAtEachHeadSize() {
    List<Problem> problems = new ArrayList<>();
    for (List<UnaryOperator<Problem>> tables : List.of(MASKS_AND_BIASES, RANGES)) {
      for (UnaryOperator<Problem> change : tables) {
        int turn = problems.size();
        problems.addAll(Variants.bySize(turn, () -> change.apply(dense(1, 520, 520).heads(2, 1))));
        problems.addAll(Variants.some(turn, () -> change.apply(dense(1, 300, 400).softcap(9))));
        problems.addAll(Variants.some(turn, () -> change.apply(dense(1, 140, 400).scale(-0.1))));
      }
    }
    problems.forEach(Problem::spoilHidden);
    return Rig.tests(Target.cudaGpus(), Variants.backward(problems));
  }

  @TestFactory
  Stream<DynamicTest> inQuantisedCachesAndChunks() {
    List<Problem> problems = new ArrayList<>();
    for (UnaryOperator<Problem> change : MASKS_AND_BIASES) {
      problems.add(change.apply(decoding(1, paged(16, 900, 70)).cache(DataType.E4M3, Per.TOKEN)));
      problems.add(
          change.apply(decoding(9, paged(1, 500, 300)).drafts(Drafts.BUSHY)).spoilHidden());
      problems.add(change.apply(decoding(70, paged(16, 700)).heads(4, 1).size(128)).spoilHidden());
    }
    return Rig.tests(Target.all(), problems);
  }

  /** In a chunk, and in the kernel for probabilities. */
  @OnEveryDevice
  void nanInHiddenKeysOfACache(Target target) {
    Problem chunk = decoding(40, paged(16, 300)).mask(RUNS).probabilities(PACKED);
    Rig.test(target, new Workload(chunk.spoilHidden()));
  }

  /** Such keys count for nothing beside any other, and share the weight of a row without one. */
  @TestFactory
  Stream<DynamicTest> theLowestFloatAsAMask() {
    List<Problem> problems = new ArrayList<>();
    for (String axes : List.of("bhqk", "b11k")) {
      Table lowest = Table.runs(LOWEST_BF16).axes(axes);
      Supplier<Problem> prompt = () -> dense(2, 150, 270).type(BF16).size(32).bias(lowest);
      problems.add(prompt.get().backward());
      problems.add(prompt.get().causal().diagonal(0).backward());
      problems.add(prompt.get().type(FP32).size(8).left(20).right(0).biasGradient());
      problems.add(prompt.get().mask(RUNS.axes("1hqk")).backward());
      problems.add(prompt.get().dropout(0.3).probabilities(PACKED));
      problems.add(decoding(2, paged(16, 600, 3, 230)).left(25).bias(lowest));
    }
    return Rig.tests(Target.all(), problems);
  }

  /** A coarse lse is told from a shard's own by the size of the keys, but only of those it sees. */
  @OnEveryDevice
  void aLargeHiddenKeyDoesNotMisleadBackwardOverAShard(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor ones = stream.tensor(FP32, 1, 4, 1, 1).copyFrom(new float[] {1, 1, 1, 1});
      Tensor q = ones.slice(1, 0, 1);
      Tensor k = stream.tensor(FP32, 1, 4, 1, 1).copyFrom(new float[] {1e9f, 0, 0, 0});
      Tensor bias =
          stream
              .tensor(FP32, 1, 1, 1, 4)
              .copyFrom(new float[] {Float.NEGATIVE_INFINITY, 100, 100, 100});
      AttentionResult whole =
          Attention.full().forward(stream, AttentionInputs.of(q, k, ones).bias(bias));
      AttentionInputs shard =
          AttentionInputs.of(q, k.slice(1, 0, 2), ones.slice(1, 0, 2)).bias(bias.slice(3, 0, 2));
      Tensor dv = Attention.full().backward(stream, shard, whole, AttentionResult.of(q)).v();
      assertThat(dv.toFloatArray()).containsExactly(new float[] {0, 1f / 3}, within(1e-4f));
    }
  }

  @TestFactory
  Stream<DynamicTest> randomCallsAgreeWithTheReference() {
    return Rig.tests(
        Target.all(),
        IntStream.range(0, RandomProblems.SEEDS).mapToObj(RandomProblems::drawMasked).toList());
  }

  private static List<Problem> inEachCall(List<UnaryOperator<Problem>> changes) {
    return CALLS.stream()
        .flatMap(call -> changes.stream().map(change -> change.apply(call.get())))
        .toList();
  }
}
