package org.flashattn.latent;

import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.UINT4X2;
import static org.flashattn.fixtures.Arrangement.ALIGNED_GAPS;
import static org.flashattn.fixtures.Arrangement.BROADCAST;
import static org.flashattn.fixtures.Arrangement.EVERY_OTHER_CHANNEL;
import static org.flashattn.fixtures.Arrangement.HEADS_FIRST;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Arrangement.SHIFTED_ONE_ELEMENT;
import static org.flashattn.fixtures.Latent.decoding;
import static org.flashattn.fixtures.Latent.inTurn;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Precision;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.Blocks;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Indices;
import org.flashattn.fixtures.Latent;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Rule;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Attention whose values are the first channels of its keys. */
@Tag("kernels")
class LatentTest {
  private static final int[] EDGES = {0, 1, 63, 64, 65};

  private final List<Problem> problems = new ArrayList<>();

  @TestFactory
  Stream<DynamicTest> anyNumberOfHeads() {
    for (int heads : new int[] {1, 5, 8, 15, 16, 17, 32, 33, 40, 64, 65, 96, 127, 128}) {
      problems.add(decoding(heads, 1, paged(64, 70, 2)));
    }
    return Rig.tests(Target.all(), inTurn(problems));
  }

  @TestFactory
  Stream<DynamicTest> lengthsAroundATile() {
    return Rig.tests(Target.all(), Latent.variants(() -> Problem.decoding(1, paged(64, EDGES))));
  }

  @TestFactory
  Stream<DynamicTest> draftTokens() {
    int[] heads = {128, 16, 5, 16, 40, 1, 17, 8, 64};
    for (int tokens = 1; tokens <= heads.length; tokens++) {
      // The drafts straddle a tile's end in one sequence, and outnumber the keys in the other.
      problems.add(decoding(heads[tokens - 1], tokens, paged(64, 64 + tokens / 2, tokens - 1)));
    }
    problems.add(decoding(128, 2, paged(64, 65)));
    problems.add(decoding(32, 3, paged(64, 65)).causal(false));
    return Rig.tests(Target.all(), inTurn(problems));
  }

  @TestFactory
  Stream<DynamicTest> shortPrompts() {
    problems.add(decoding(1, 140, paged(64, 140)));
    problems.add(decoding(5, 70, padded(3, 70)));
    problems.add(decoding(16, 20, paged(48, 75)).left(30));
    problems.add(decoding(64, 12, paged(4, 12)));
    problems.add(decoding(3, 70, paged(16, 90)).chunk(32));
    return Rig.tests(Target.all(), inTurn(problems));
  }

  @TestFactory
  Stream<DynamicTest> windowsChunksAndDiagonals() {
    List<UnaryOperator<Problem>> limits =
        List.of(
            problem -> problem.left(0),
            problem -> problem.left(70),
            problem -> problem.causal(false).left(5).right(1),
            problem -> problem.chunk(64),
            problem -> problem.causal(false).chunk(43),
            problem -> problem.diagonal(-2),
            problem -> problem.diagonal(62).left(20));
    for (UnaryOperator<Problem> limit : limits) {
      problems.add(limit.apply(decoding(3, 5, paged(16, 130, 3))));
      problems.add(limit.apply(decoding(24, 4, paged(16, 130))));
    }
    return Rig.tests(Target.all(), inTurn(problems));
  }

  @TestFactory
  Stream<DynamicTest> everyFormOfQueriesAndKeys() {
    int[] lengths = {100, 9, 0, 49};
    List<Side> caches =
        List.of(
            Side.dense(4, 33),
            padded(5, lengths),
            ragged(lengths).withSpare(2),
            paged(1, lengths),
            paged(4, lengths),
            paged(48, lengths),
            paged(256, lengths));
    for (Side keys : caches) {
      problems.add(decoding(problems.size() % 4 == 0 ? 64 : 16, 1, keys));
      Problem mixed = new Problem(ragged(1, 0, 2, 3).withSpare(1), keys).causal();
      problems.add(Latent.of(mixed, problems.size() % 4 == 1 ? 6 : 64));
    }
    return Rig.tests(Target.all(), inTurn(problems));
  }

  @TestFactory
  Stream<DynamicTest> optionsOfTheTunedKernels() {
    for (int heads : Latent.HEADS) {
      Supplier<Problem> problem = () -> decoding(heads, 1, paged(16, 80, 0));
      problems.add(problem.get().scale(-0.05).statistics());
      problems.add(problem.get().scale(0).left(70));
      problems.add(problem.get().softcap(1.5).withoutLse());
      problems.add(problem.get().sinks(5, -2, Float.NEGATIVE_INFINITY).statistics());
      problems.add(problem.get().probabilities(PACKED));
      problems.add(problem.get().softcap(2).scale(-0.04).sinks(200, 1).batchInvariant());
    }
    return Rig.tests(Target.all(), inTurn(problems));
  }

  @OnEveryDevice
  void precisionLeavesItExact(Target target) {
    problems.add(decoding(16, 1, paged(64, 70)));
    problems.add(Problem.dense(1, 140, 140).latent(128, 128));
    problems.add(Problem.dense(1, 40, 140).size(128).indices(Indices.of(9, Indices.Pattern.FULL)));
    for (Problem problem : problems) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, problem);
        rig.runAndVerify();
        for (Precision precision : Precision.values()) {
          Tensor out =
              problem.attention().precision(precision).forward(stream, rig.inputs).output();
          assertArrayEquals(rig.output(), out.toFloatArray(), precision + " for " + rig);
        }
      }
    }
  }

  @TestFactory
  Stream<DynamicTest> eachTensorWithStridesOfItsOwn() {
    for (int heads : List.of(5, 64)) {
      Supplier<Problem> problem = () -> decoding(heads, 2, paged(16, 40, 3)).tuned();
      problems.add(problem.get().arranged(HEADS_FIRST, ALIGNED_GAPS, PACKED, ALIGNED_GAPS));
      problems.add(
          problem
              .get()
              .rotaryQueries(HEADS_FIRST)
              .arranged(ALIGNED_GAPS, PACKED, PACKED, HEADS_FIRST));
      problems.add(
          problem
              .get()
              .rotaryQueries(ALIGNED_GAPS)
              .cache(Latent.MLA656)
              .arranged(HEADS_FIRST, ALIGNED_GAPS, PACKED, PACKED));
    }
    problems.add(
        decoding(17, 2, Side.dense(2, 40))
            .rotaryQueries(PACKED)
            .arranged(BROADCAST, BROADCAST, PACKED, PACKED));
    Supplier<Problem> small = () -> decoding(3, 2, paged(16, 40, 3));
    for (Arrangement odd : Arrangement.WRITABLE) {
      if (!Arrangement.ALIGNED.contains(odd)) {
        problems.add(small.get().arranged(odd, PACKED, PACKED, PACKED));
        problems.add(small.get().rotaryQueries(odd).type(FP16));
        problems.add(small.get().arranged(PACKED, odd, PACKED, PACKED));
        problems.add(small.get().arranged(PACKED, odd, PACKED, PACKED).cache(Latent.MLA656));
        problems.add(small.get().arranged(PACKED, PACKED, PACKED, odd));
      }
    }
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> otherTypesAndCaches() {
    Supplier<Problem> problem = () -> decoding(3, 2, paged(16, 70, 3));
    problems.add(problem.get().type(FP32));
    problems.add(problem.get().type(FP32).latent(512, 512));
    problems.add(problem.get().type(FP32).cache(Latent.MLA656).rotaryQueries(HEADS_FIRST));
    problems.add(problem.get().heads(4, 2).cache(Latent.MLA656));
    problems.add(problem.get().cache(E4M3, Per.NONE).tuned());
    problems.add(problem.get().cache(new CacheFormat(E4M3, Per.TENSOR, Per.TENSOR)));
    problems.add(problem.get().latent(576, 576));
    problems.add(problem.get().latent(544, 512).rotaryQueries(PACKED));
    for (DataType type : CacheFormat.TYPES) {
      problems.add(problem.get().cache(type, Per.CHANNEL));
      problems.add(problem.get().cache(type, Per.TOKEN).type(FP16).rotaryQueries(PACKED));
    }
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> smallSizesWithSeveralKeyHeads() {
    Supplier<Problem> problem = () -> Problem.decoding(3, paged(5, 70, 0, 9)).heads(6, 3);
    for (int[] sizes : new int[][] {{1, 1}, {2, 1}, {20, 7}, {37, 36}, {96, 33}, {128, 64}}) {
      problems.add(problem.get().latent(sizes[0], sizes[1]).type(FP32));
      if (sizes[0] > sizes[1]) {
        problems.add(problem.get().latent(sizes[0], sizes[1]).rotaryQueries(EVERY_OTHER_CHANNEL));
      }
    }
    problems.add(problem.get().latent(20, 7).cache(UINT4X2, Per.CHANNEL));
    problems.add(
        problem.get().latent(64, 33).cache(UINT4X2, Per.HEAD).rotaryQueries(SHIFTED_ONE_ELEMENT));
    problems.add(problem.get().latent(128, 64).cache(E4M3, Per.CHANNEL));
    problems.add(problem.get().latent(128, 128).tuned());
    problems.add(Problem.dense(1, 140, 150).heads(4, 2).causal().latent(192, 128).tuned());
    problems.add(Problem.dense(1, 140, 150).latent(64, 64).type(FP16).tuned());
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> everyOtherOption() {
    List<UnaryOperator<Problem>> options =
        List.of(
            Problem::alibi,
            problem -> problem.bias(Table.NOISE),
            problem -> problem.mask(Table.HOLES),
            problem -> problem.dropout(0.3),
            problem -> problem.blocks(Blocks.mask(16, 64)),
            problem -> problem.blocks(Blocks.lists(1, 64)),
            problem -> problem.featured().statistics().probabilities(HEADS_FIRST));
    for (UnaryOperator<Problem> option : options) {
      problems.add(option.apply(decoding(2, 4, paged(16, 140))));
      Problem small = new Problem(ragged(20, 1), ragged(140, 9)).heads(4, 2).latent(21, 13);
      problems.add(option.apply(small.rotaryQueries(HEADS_FIRST)));
    }
    problems.add(decoding(2, 4, paged(16, 140)).cache(Latent.MLA656).scoreOptions());
    problems.add(Problem.dense(1, 20, 300).latent(32, 24).selecting(Rule.moba(64, 2)));
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> aSequenceOfNaNSpoilsNoOther() {
    for (int heads : List.of(5, 32, 64)) {
      Side lengths = ragged(3, 70, 5);
      problems.add(Latent.of(new Problem(ragged(1, 2, 1), lengths), heads).spoil(1));
    }
    return Rig.tests(Target.all(), inTurn(problems));
  }

  /** A GPU cuts each of these among many workers. */
  @TestFactory
  Stream<DynamicTest> longSequences() {
    problems.add(decoding(128, 1, paged(64, 9000)).thinning(9).statistics());
    problems.add(decoding(64, 2, paged(48, 3000, 0, 65, 1500)).thinning(9).sinks(8, 1));
    problems.add(decoding(16, 1, paged(64, 5000, 1)).thinning(3));
    problems.add(decoding(8, 4, padded(9, 4000)).thinning(3).left(3000));
    problems.add(decoding(64, 1, paged(1, 2049)).thinning(5).batchInvariant());
    return Rig.tests(Target.devices(), inTurn(problems));
  }

  /** Each of a GPU's blocks does several jobs, some of which are empty. */
  @TestFactory
  Stream<DynamicTest> manyShortSequences() {
    problems.add(decoding(64, 1, shortSequences(600)).thinning(23));
    problems.add(decoding(5, 1, shortSequences(600)).thinning(3));
    problems.add(decoding(17, 1, shortSequences(400)).thinning(7));
    return Rig.tests(Target.devices(), inTurn(problems));
  }

  @TestFactory
  Stream<DynamicTest> manyShortSequencesOfMla656() {
    Problem problem = decoding(64, 1, shortSequences(300)).cache(Latent.MLA656).thinning(23);
    return Rig.tests(Target.devices(), List.of(problem.rotaryQueries(PACKED).tuned()));
  }

  /** Mostly a few keys, and now and then more than a tile. */
  private static Side shortSequences(int count) {
    return paged(4, IntStream.range(0, count).map(b -> b % 41 == 7 ? 130 : b * 5 % 7).toArray());
  }
}
