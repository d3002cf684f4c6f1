package org.flashattn.numerics;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;
import static org.flashattn.fixtures.Table.farRows;
import static org.flashattn.numerics.HugeScores.LARGE;
import static org.flashattn.numerics.HugeScores.VAST;
import static org.flashattn.numerics.HugeScores.byBias;
import static org.flashattn.numerics.HugeScores.equal;
import static org.flashattn.numerics.HugeScores.unequal;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;
import java.util.stream.Stream;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Precision;
import org.flashattn.Tensor;
import org.flashattn.fixtures.BackwardRig;
import org.flashattn.fixtures.Blocks;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.EightBit;
import org.flashattn.fixtures.Indices;
import org.flashattn.fixtures.Latent;
import org.flashattn.fixtures.OnEveryTarget;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Rule;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/**
 * Rows whose log-sum-exp is too large for fp32 to hold the logarithm of their sum beside it, or is
 * infinite. Whatever joins parts of a row, or finds its weights again, cannot go by lse alone.
 */
@Tag("kernels")
class CoarseLseTest {
  private static final float LOWEST = -Float.MAX_VALUE;
  private static final float LOWEST_BF16 = -0x1.FEp127f;
  private static final float LOWEST_FP16 = -65504;
  private static final float INFINITY = Float.POSITIVE_INFINITY;
  private static final int[] SIZES = {64, 128, 256};

  /** One sequence that is cut into splits, and one that is not. */
  private static final Side CACHE = paged(16, 1600, 40);

  private static final Side LATENT_CACHE = paged(64, 1100, 40);
  private static final CacheFormat PLAIN_FP8 = CacheFormat.of(E4M3, Per.NONE);

  private final List<Problem> problems = new ArrayList<>();

  @TestFactory
  Stream<DynamicTest> aFarBiasInPrompts() {
    for (int size : SIZES) {
      problems.add(byBias(prompt(BF16, size).causal(), farRows(-1e9f).fp32(false)));
      problems.add(byBias(prompt(BF16, size), farRows(LOWEST_BF16).fp32(false)));
      problems.add(byBias(prompt(FP16, size).causal(), farRows(LOWEST)));
      problems.add(byBias(prompt(FP16, size), farRows(LOWEST_FP16).fp32(false)));
    }
    // Also on either side of where lse becomes too coarse for a type.
    for (float far : new float[] {-60, -80, -1e4f, -1e9f, LOWEST, 1e9f}) {
      problems.add(byBias(prompt(FP32, 20).causal(), farRows(far)));
    }
    for (float far : new float[] {-1000, -1100, -1e4f, 1e9f}) {
      problems.add(byBias(prompt(FP16, 64).causal(), farRows(far)));
    }
    return withGradients();
  }

  @TestFactory
  Stream<DynamicTest> aFarBiasWithOtherOptions() {
    for (Supplier<Problem> problem : families()) {
      // The first sink has the same share as a key.
      problems.add(byBias(problem.get().sinks(-1e9f, 1), farRows(-1e9f)));
      problems.add(
          byBias(
              problem.get().softcap(5).dropout(0.2).mask(Table.HOLES.axes("111k")),
              farRows(-1e9f)));
      problems.add(problem.get().causal().alibi().sinks(LOWEST, -INFINITY).bias(farRows(LOWEST)));
    }
    problems.add(byBias(prompt(BF16, 64).blocks(Blocks.mask(16, 64).share(0.7)), farRows(-1e9f)));
    problems.add(byBias(prompt(BF16, 128).left(70).causal(), farRows(-1e9f)));
    problems.add(byBias(longKeys(BF16, 64).selecting(Rule.moba(64, 2)), farRows(LOWEST)));
    problems.add(byBias(new Problem(ragged(40, 0, 5), ragged(200, 9, 70)), farRows(-1e9f)));
    problems.add(byBias(new Problem(padded(9, 40, 5), padded(3, 200, 70)), farRows(-1e9f)));
    return withGradients();
  }

  @TestFactory
  Stream<DynamicTest> aFarBiasOverCaches() {
    for (float far : new float[] {-1e4f, -1e9f, LOWEST}) {
      Table bias = farRows(far);
      problems.add(byBias(drafts(FP16, 64).probabilities(PACKED), bias));
      problems.add(byBias(drafts(BF16, 128).sinks(far, 1).batchInvariant(), bias));
      problems.add(byBias(drafts(BF16, 128).cache(DataType.UINT4X2, Per.CHANNEL), bias));
      problems.add(byBias(drafts(FP32, 20), bias));
    }
    problems.add(byBias(drafts(BF16, 256).cache(DataType.INT8, Per.TOKEN), farRows(-1e9f)));
    problems.add(byBias(decoding(40, paged(16, 200)).cache(E4M3, Per.HEAD), farRows(LOWEST)));
    problems.add(byBias(Latent.decoding(4, 4, LATENT_CACHE), farRows(-1e9f)));
    problems.add(byBias(Latent.decoding(2, 4, LATENT_CACHE), farRows(LOWEST)));
    problems.add(byBias(dense(1, 40, 200).size(128).eightBit(EightBit.FP8), farRows(-1e9f)));
    return withStatistics();
  }

  @TestFactory
  Stream<DynamicTest> hugeProductsInPrompts() {
    for (int size : SIZES) {
      problems.add(equal(prompt(FP16, size), LARGE));
      problems.add(unequal(prompt(FP16, size).causal().scale(-0.11), -LARGE));
      problems.add(unequal(prompt(BF16, size).causal(), VAST));
      problems.add(equal(prompt(BF16, size), -1e15));
    }
    for (double score : new double[] {100, LARGE, -VAST}) {
      problems.add(unequal(prompt(FP32, 20).causal(), score));
    }
    problems.add(equal(prompt(FP32, 20).scale(-0.3), VAST));
    problems.add(unequal(prompt(BF16, 20), 1e9));
    problems.add(equal(dense(1, 70, 1), 1.6e8));
    problems.add(unequal(new Problem(ragged(40, 0, 5), ragged(200, 9, 70)).causal(), 1e9));
    return withGradients();
  }

  /** Without probabilities, so that Hopper gives both passes to its kernels for small calls. */
  @TestFactory
  Stream<DynamicTest> inSmallCalls() {
    for (int size : SIZES) {
      Supplier<Problem> problem = () -> dense(1, 70, 80).heads(2, 1);
      problems.add(byBias(sized(problem.get(), BF16, size).causal(), farRows(LOWEST)));
      problems.add(byBias(sized(problem.get(), FP16, size).dropout(0.2), farRows(-1100)));
      problems.add(equal(sized(problem.get(), FP16, size), LARGE));
      problems.add(unequal(sized(problem.get(), BF16, size).causal().scale(-0.11), VAST));
      problems.add(unequal(sized(dense(1, 5, 700).heads(2, 1), BF16, size), 1e12));
      problems.add(byBias(sized(dense(1, 5, 700).heads(2, 1), FP32, size), farRows(-1e9f)));
    }
    Variants.backward(problems).forEach(problem -> problem.lseGradient().statistics());
    return Rig.tests(Target.withoutRocm(), problems);
  }

  /** Their scores are worked out again in several passes over the channels. */
  @TestFactory
  Stream<DynamicTest> hugeProductsOfWideHeads() {
    problems.add(equal(prompt(FP16, 264), LARGE));
    problems.add(unequal(prompt(BF16, 512).causal(), VAST));
    problems.add(unequal(prompt(BF16, 576).softcap(LARGE), VAST));
    Variants.backward(problems).forEach(problem -> problem.lseGradient().statistics());
    return Rig.tests(Target.withoutRocm(), problems);
  }

  @TestFactory
  Stream<DynamicTest> hugeProductsWithOtherOptions() {
    for (Supplier<Problem> problem : families()) {
      // The first sink has the same share as a key with the higher score.
      problems.add(unequal(problem.get().scale(0.125).sinks(LARGE, 1), LARGE));
      problems.add(unequal(problem.get().scale(-0.125).sinks(VAST, 2 * VAST), VAST));
      problems.add(unequal(problem.get().causal().alibi().bias(Table.HOLES), -VAST));
      problems.add(unequal(problem.get().softcap(LARGE), VAST));
      problems.add(unequal(problem.get().dropout(0.2), 1e9));
    }
    return withGradients();
  }

  @TestFactory
  Stream<DynamicTest> hugeProductsOverBlocks() {
    for (int size : SIZES) {
      problems.add(unequal(longKeys(BF16, size).blocks(Blocks.shortLists(64)), VAST));
    }
    problems.add(equal(longKeys(FP16, 64).selecting(Rule.moba(64, 2)), LARGE));
    problems.add(
        equal(longKeys(BF16, 128).selecting(Rule.moba(64, 2)).scale(0.125).sinks(-VAST, 1), -VAST));
    problems.add(unequal(prompt(BF16, 128).blocks(Blocks.mask(16, 64).share(0.7)), 1e9));
    problems.add(unequal(prompt(FP32, 20).blocks(Blocks.lists(1, 64)), 1e9));
    // A deterministic backward would not be regrouped.
    problems.forEach(problem -> problem.backward().lseGradient().probabilities(PACKED));
    return withStatistics();
  }

  @TestFactory
  Stream<DynamicTest> hugeProductsOverCaches() {
    for (int size : SIZES) {
      problems.add(equal(drafts(FP16, size), LARGE));
      problems.add(unequal(drafts(BF16, size), size == 128 ? -VAST : 1e12));
    }
    problems.add(equal(decoding(1, padded(0, 7000)).heads(8, 1).size(128), 1.9e11));
    problems.add(unequal(drafts(BF16, 128).batchInvariant().probabilities(PACKED), VAST));
    problems.add(unequal(drafts(BF16, 64).scale(-0.125).sinks(VAST, 1).alibi(), VAST));
    problems.add(unequal(drafts(BF16, 64).softcap(LARGE), VAST));
    problems.add(unequal(drafts(BF16, 128).cache(PLAIN_FP8), VAST));
    problems.add(unequal(drafts(FP16, 64).cache(PLAIN_FP8), -LARGE));
    problems.add(unequal(drafts(BF16, 64).blocks(Blocks.lists(1, 64)), VAST));
    problems.add(unequal(drafts(FP32, 20), VAST));
    problems.add(unequal(new Problem(ragged(40, 1), paged(16, 200, 1600)).causal(), 1e12));
    problems.add(unequal(decoding(40, paged(16, 200)).size(128).cache(PLAIN_FP8), 1e12));
    return withStatistics();
  }

  @TestFactory
  Stream<DynamicTest> hugeProductsOverLatentCaches() {
    for (int heads : Latent.HEADS) {
      problems.add(equal(latent(heads).type(FP16), LARGE));
      problems.add(unequal(latent(heads), heads == 32 ? -VAST : VAST));
    }
    problems.add(unequal(latent(4).scale(0.125).sinks(VAST, 1), VAST));
    problems.add(unequal(latent(64).scale(0.125).sinks(VAST, 1), VAST));
    problems.add(unequal(latent(16).cache(PLAIN_FP8), 1e12));
    problems.add(unequal(latent(64).cache(Latent.MLA656), 1e12));
    Indices indices = Indices.of(1100, Indices.Pattern.SCATTERED);
    problems.add(unequal(latent(64).causal(false).indices(indices), VAST));
    problems.add(unequal(drafts(BF16, 20).causal(false).indices(indices), VAST));
    return withStatistics();
  }

  @TestFactory
  Stream<DynamicTest> hugeProductsInEightBits() {
    for (EightBit format : EightBit.USUAL) {
      problems.add(unequal(prompt(BF16, 128).causal().eightBit(format), VAST));
      problems.add(equal(prompt(BF16, 64).eightBit(format), -LARGE));
    }
    problems.add(unequal(prompt(BF16, 256).eightBit(EightBit.FP8), 1e12));
    return withStatistics();
  }

  /** A row has weight in the other shard too, so its sum over this one must not replace lse. */
  @OnEveryTarget
  void backwardOverAShardOfTheKeysGoesByTheLseOfAll(Target target) {
    for (Problem problem :
        List.of(
            byBias(prompt(FP16, 64), farRows(-1100)),
            byBias(prompt(BF16, 128), farRows(-1e4f)),
            byBias(prompt(FP32, 20), farRows(-80)))) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, problem.backward());
        BackwardRig whole = BackwardRig.after(rig);
        whole.call.run();
        UnaryOperator<Tensor> shard = tensor -> tensor.slice(1, 0, 128);
        AttentionGradients into =
            AttentionGradients.of(
                stream.tensor(problem.type, rig.q.shape()),
                shard.apply(whole.gradients.k()),
                shard.apply(whole.gradients.v()));
        AttentionInputs inputs =
            AttentionInputs.of(rig.q, shard.apply(rig.k), shard.apply(rig.v))
                .bias(rig.bias.slice(3, 0, 128));
        problem.attention().backward(stream, inputs, whole.result, whole.resultGradient, into);
        whole.verify();
      }
    }
  }

  /** The first key has 88% of the weight, which at this lse would pass for all of it. */
  @OnEveryTarget
  void aMergedLseIsUsedAsItIs(Target target) {
    for (DataType type : List.of(BF16, FP32)) {
      try (DeviceStream stream = target.open()) {
        float[] ones = new float[2 * 64];
        Arrays.fill(ones, 1);
        Tensor k = stream.tensor(type, 1, 2, 1, 64).copyFrom(ones);
        Tensor one = k.slice(1, 0, 1);
        Tensor bias =
            stream.tensor(FP32, 1, 1, 1, 2).copyFrom(new float[] {1 << 18, (1 << 18) - 2});
        Attention attention = Attention.full().mergedLse();
        AttentionResult whole = attention.forward(stream, AttentionInputs.of(one, k, k).bias(bias));
        AttentionInputs shard = AttentionInputs.of(one, one, one).bias(bias.slice(3, 0, 1));
        Tensor dv = attention.backward(stream, shard, whole, AttentionResult.of(one)).v();
        assertThat((double) dv.toFloatArray()[0]).isCloseTo(1 / (1 + Math.exp(-2)), within(0.01));
      }
    }
  }

  /** So does one that is merely huge. */
  @TestFactory
  Stream<DynamicTest> anInfiniteSinkTakesAllTheWeightOfPrompts() {
    for (Supplier<Problem> problem : families()) {
      problems.add(problem.get().causal().diagonal(-5).sinks(INFINITY, 1));
      problems.add(problem.get().featured().sinks(Float.MAX_VALUE, INFINITY));
    }
    problems.add(prompt(FP16, 64).sinks(1e9f, INFINITY));
    problems.add(unequal(prompt(BF16, 64).sinks(INFINITY, 1), VAST));
    problems.add(longKeys(BF16, 64).selecting(Rule.moba(64, 2)).sinks(INFINITY, 1));
    problems.add(longKeys(BF16, 128).blocks(Blocks.shortLists(64)).sinks(INFINITY, 1));
    problems.forEach(problem -> problem.backward().lseGradient().probabilities(PACKED));
    return withStatistics();
  }

  @TestFactory
  Stream<DynamicTest> anInfiniteSinkTakesAllTheWeightOfOtherCalls() {
    problems.add(drafts(BF16, 128));
    problems.add(drafts(FP16, 64).batchInvariant());
    problems.add(drafts(BF16, 128).cache(DataType.UINT4X2, Per.CHANNEL));
    problems.add(drafts(FP32, 20));
    problems.add(decoding(1, paged(16, 0, 70)).heads(4, 1));
    Latent.HEADS.forEach(heads -> problems.add(latent(heads)));
    problems.add(
        drafts(BF16, 20).causal(false).indices(Indices.of(70, Indices.Pattern.SOME_EMPTY)));
    EightBit.USUAL.forEach(format -> problems.add(prompt(BF16, 128).eightBit(format)));
    for (Precision precision : List.of(Precision.FP16, Precision.INT8, Precision.FP8)) {
      problems.add(prompt(FP16, 128).precisionAtAnyLength(precision));
    }
    problems.forEach(problem -> problem.sinks(INFINITY, 1, Float.MAX_VALUE));
    return withStatistics();
  }

  private Stream<DynamicTest> withGradients() {
    Variants.backward(problems).forEach(problem -> problem.lseGradient().probabilities(PACKED));
    return withStatistics();
  }

  private Stream<DynamicTest> withStatistics() {
    problems.forEach(Problem::statistics);
    return Rig.tests(Target.all(), problems);
  }

  /** A prompt for the tuned kernel of each size, and one for the general kernel. */
  private static List<Supplier<Problem>> families() {
    return List.of(
        () -> prompt(BF16, 64),
        () -> prompt(BF16, 128),
        () -> prompt(BF16, 256),
        () -> prompt(FP32, 20));
  }

  private static Problem prompt(DataType type, int size) {
    return sized(dense(1, 140, 200).heads(2, 1), type, size);
  }

  /** With enough blocks for short lists to be regrouped. */
  private static Problem longKeys(DataType type, int size) {
    return sized(dense(1, 40, 600).heads(2, 1), type, size);
  }

  /** The fourth query is the first with a far bias on all its keys. */
  private static Problem drafts(DataType type, int size) {
    return sized(decoding(4, CACHE).heads(4, 1), type, size);
  }

  private static Problem latent(int heads) {
    return Latent.decoding(heads, 1, LATENT_CACHE).thinning(heads > 16 ? 5 : 1).tuned();
  }

  private static Problem sized(Problem problem, DataType type, int size) {
    problem.type(type).size(size);
    return size % 8 == 0 ? problem.tuned() : problem;
  }
}
