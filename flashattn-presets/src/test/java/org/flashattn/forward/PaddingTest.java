package org.flashattn.forward;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.flashattn.Attention;
import org.flashattn.AttentionResult;
import org.flashattn.BlockSelection;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Precision;
import org.flashattn.Quantizer;
import org.flashattn.QuantizerInputs;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Blocks;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Comparison;
import org.flashattn.fixtures.EightBit;
import org.flashattn.fixtures.Indices;
import org.flashattn.fixtures.Latent;
import org.flashattn.fixtures.Numbers;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Placed;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Rule;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Tokens that are part of no sequence: the padding of queries, and what lies outside offsets. */
@Tag("kernels")
class PaddingTest {
  /** With a tile that is all padding, one that is partly so, and a sequence that decodes. */
  private static final Side PROMPTS = padded(130, 140, 0, 31, 1);

  private static final Side KEYS = padded(3, 140, 20, 90, 200);
  private static final Side DRAFTS = padded(1, 2, 0, 1);
  private static final Side PAGES = paged(16, 300, 41, 1100);

  private final List<Problem> problems = new ArrayList<>();

  @TestFactory
  Stream<DynamicTest> paddedPrompts() {
    for (int size : new int[] {64, 128, 256}) {
      problems.add(prompts().size(size).causal().backward().tuned());
      problems.add(prompts().size(size).type(FP16).featured().lseGradient().backward().tuned());
    }
    problems.add(
        new Problem(PROMPTS, Side.dense(4, 150)).left(8).right(8).backward().deterministic());
    problems.add(new Problem(PROMPTS, ragged(KEYS.lengths())).causal().chunk(50).backward());
    problems.add(prompts().type(FP32).size(20).causal().sinks(1).lseGradient().backward());
    problems.add(prompts().causal().sinks(2).statistics().probabilities(PACKED));
    problems.add(new Problem(padded(5, 0, 0), padded(0, 9, 0)).sinks(1).statistics().backward());
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> paddedQueriesOverCaches() {
    Indices listed = Indices.of(70, Indices.Pattern.SCATTERED);
    problems.add(drafts().heads(8, 2).size(128).sinks(1).statistics().tuned());
    problems.add(drafts().cache(DataType.UINT4X2, Per.CHANNEL).batchInvariant().tuned());
    problems.add(drafts().type(FP32).size(20));
    problems.add(new Problem(PROMPTS, paged(16, KEYS.lengths())).causal().tuned());
    problems.add(prompts().causal().size(128).cache(DataType.E4M3, Per.HEAD).tuned());
    problems.addAll(Latent.variants(2, () -> new Problem(DRAFTS, paged(64, 130, 9, 70)).causal()));
    problems.add(Latent.of(new Problem(DRAFTS, PAGES), 64).indices(listed).thinning(5).tuned());
    problems.add(new Problem(DRAFTS, PAGES).size(20).indices(listed));
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> paddedQueriesInLessPrecision() {
    problems.add(prompts().size(128).causal().eightBit(EightBit.FP8).tuned());
    problems.add(prompts().size(128).eightBit(EightBit.INT8.inBlocks(64)).tuned());
    for (Precision precision : List.of(Precision.FP16, Precision.INT8, Precision.FP8)) {
      problems.add(prompts().size(128).type(FP16).causal().precisionAtAnyLength(precision));
    }
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> paddedQueriesOverBlocks() {
    Supplier<Problem> longer = () -> new Problem(PROMPTS, padded(1, 530, 20, 300, 600)).heads(2, 1);
    problems.add(prompts().blocks(Blocks.mask(16, 64)).backward());
    problems.add(prompts().blocks(Blocks.lists(128, 64)).causal().backward());
    problems.add(longer.get().blocks(Blocks.shortLists(64)).backward());
    problems.add(longer.get().selecting(Rule.moba(64, 2)).backward());
    problems.add(longer.get().selecting(Rule.shared(64, 1)));
    problems.add(drafts().heads(4, 1).selecting(Rule.shared(64, 1).decoding()));
    return Rig.tests(Target.all(), problems);
  }

  /** Only q and k of one length, without query lengths or pages, align their first tokens. */
  @TestFactory
  Stream<DynamicTest> rightPaddedBatches() {
    Side keys = padded(0, 140, 5, 77);
    Supplier<Problem> batch = () -> Problem.decoding(140, keys);
    problems.add(batch.get().backward());
    problems.add(batch.get().causal(false).left(8).right(8).alibi());
    problems.add(batch.get().type(FP32).size(20).chunk(50).backward());
    problems.add(batch.get().selecting(Rule.moba(64, 2)));
    problems.add(batch.get().diagonal(-3));
    problems.add(Problem.decoding(4, padded(0, 4, 2)));
    problems.add(Problem.decoding(140, keys.withSpare(1)));
    problems.add(Problem.decoding(32, paged(32, 32, 5)));
    problems.add(new Problem(padded(0, 140, 3, 70), keys).causal());
    return Rig.tests(Target.all(), problems);
  }

  @OnEveryDevice
  void allRowsGivesThoseOutsideTheOffsetsResults(Target target) {
    try (DeviceStream stream = target.open()) {
      Problem problem = spareRows().sinks(1).statistics();
      Rig rig = new Rig(stream, problem);
      problem.attention().allRows().forward(stream, rig.inputs, rig.result);

      requireBlank(rig, rig.result);
      assertThat(outside(rig.result.rowMax(), problem.queries))
          .containsOnly(Float.NEGATIVE_INFINITY);
      assertThat(outside(rig.result.rowSum(), problem.queries)).containsOnly(0);
    }
  }

  @OnEveryDevice
  void anAllocatedResultHasNoStaleRows(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, spareRows());
      leaveStaleMemory(stream, rig.q);
      requireBlank(rig, Attention.full().forward(stream, rig.inputs));
    }
  }

  @OnEveryDevice
  void withoutSequencesAllRowsAreOutside(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, spareRows());
      Tensor none = Rig.ints(stream, 3);
      AttentionResult result =
          Attention.full().forward(stream, rig.inputs.queryOffsets(none).keyOffsets(none));
      assertThat(result.output().toFloatArray()).containsOnly(0);
      assertThat(result.lse().toFloatArray()).containsOnly(Float.NEGATIVE_INFINITY);
    }
  }

  @OnEveryDevice
  void allocatedCodesAndSummariesAreZeroOutsideTheSequences(Target target) {
    try (DeviceStream stream = target.open()) {
      Problem problem = new Problem(Side.dense(2, 1), padded(0, 130, 0));
      Rig rig = new Rig(stream, problem);
      leaveStaleMemory(stream, rig.k);
      Tensor codes =
          Quantizer.perHead(DataType.INT8)
              .quantize(stream, QuantizerInputs.of(rig.k).lengths(rig.keyExtents))
              .codes();
      Tensor summaries = BlockSelection.moba(64, 2).summarize(stream, rig.inputs);

      assertThat(Placed.bytesOf(codes.select(0, 1))).containsOnly(0);
      assertThat(summaries.select(0, 0).select(0, 2).toFloatArray()).containsOnly(0);
      assertThat(summaries.select(0, 1).toFloatArray()).containsOnly(0);
    }
  }

  private static Problem prompts() {
    return new Problem(PROMPTS, KEYS).heads(2, 1);
  }

  private static Problem drafts() {
    return new Problem(DRAFTS, PAGES).causal();
  }

  private static Problem spareRows() {
    return new Problem(ragged(6, 44).withSpare(13), ragged(6, 70));
  }

  /** Frees memory of many sizes that is not 0, for an allocator to hand out again. */
  private static void leaveStaleMemory(DeviceStream stream, Tensor like) {
    List<Tensor> used = new ArrayList<>();
    for (int size = (int) like.elements(); size > 16; size /= 2) {
      used.add(stream.tensor(FP32, size).copyFrom(Numbers.counting(size)));
    }
    used.forEach(Tensor::close);
  }

  private static void requireBlank(Rig rig, AttentionResult result) {
    Side queries = rig.workload.problem.queries;
    Comparison.verify(rig.workload, result);
    assertThat(outside(result.output(), queries)).containsOnly(0);
    assertThat(outside(result.lse(), queries)).containsOnly(Float.NEGATIVE_INFINITY);
  }

  /** The numbers of a ragged tensor's spare tokens. */
  private static float[] outside(Tensor tensor, Side side) {
    float[] all = tensor.toFloatArray();
    int spare = all.length / side.tokens() * side.spare();
    float[] ends = Arrays.copyOf(all, 2 * spare);
    System.arraycopy(all, all.length - spare, ends, spare, spare);
    return ends;
  }
}
