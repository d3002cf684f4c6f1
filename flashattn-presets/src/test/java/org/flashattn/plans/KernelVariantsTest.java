package org.flashattn.plans;

import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.Precision;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.Blocks;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Drafts;
import org.flashattn.fixtures.EightBit;
import org.flashattn.fixtures.Indices;
import org.flashattn.fixtures.Latent;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.RangeTable;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Rule;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/**
 * A small call for each GPU kernel of attention: few enough to run under compute-sanitizer's
 * racecheck. With FLASHATTN_SHARED_MEMORY_KIB=99 they take the kernels of cards with less shared
 * memory. The other operations' tests have some with the same tag.
 */
@Tag("kernels")
@Tag("racecheck")
class KernelVariantsTest {
  private static final int[] SIZES = {64, 128, 256};

  /** Three tiles or more each way, so that buffers are used again. */
  @TestFactory
  Stream<DynamicTest> forwardAndBackward() {
    List<Problem> problems =
        Variants.tuned(Problem::featured, () -> dense(1, 200, 270).heads(1, 1).causal());
    problems.add(dense(1, 200, 270).heads(1, 1).size(16).tuned());
    problems.add(dense(1, 70, 140).heads(4, 1).size(16).type(DataType.FP16).featured().tuned());
    problems.add(dense(1, 70, 140).heads(4, 1).size(256).tuned());
    for (DataType type : List.of(DataType.FP16, DataType.BF16)) {
      problems.add(dense(1, 200, 270).heads(2, 1).size(96).type(type).causal().tuned());
      problems.add(dense(1, 200, 270).heads(2, 1).sizes(192, 128).type(type).causal().tuned());
      problems.add(dense(1, 200, 270).heads(2, 1).size(192).type(type).causal().tuned());
    }
    problems.add(new Problem(ragged(70, 0, 9).withSpare(2), ragged(140, 3, 0)).heads(2, 1).tuned());
    problems.add(dense(1, 40, 70).heads(2, 1).type(DataType.FP32).size(260).featured());
    problems.forEach(Problem::lseGradient);
    return Rig.tests(Target.devices(), Variants.backward(problems));
  }

  /**
   * More tiles than the chip has blocks, so that a block's buffers pass from tile to tile. Batch
   * invariance keeps them from the kernel for short sequences.
   */
  @TestFactory
  Stream<DynamicTest> severalTilesInABlock() {
    Supplier<Problem> many = () -> dense(3, 20, 20).heads(100, 100).thinning(7).tuned();
    List<Problem> problems = new ArrayList<>();
    for (int size : SIZES) {
      problems.add(many.get().size(size).batchInvariant().backward());
      problems.add(many.get().size(size).eightBit(EightBit.FP8));
    }
    problems.add(many.get().size(128).batchInvariant().bias(Table.NOISE));
    int[] lengths = IntStream.range(0, 300).map(n -> 1 + n % 9).toArray();
    problems.addAll(Latent.variants(2, () -> decoding(1, paged(16, lengths)).thinning(61)));
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> withPaddedQueriesAndCoarseRows() {
    List<Problem> problems =
        Variants.bySize(0, () -> new Problem(padded(30, 70, 0), padded(3, 140, 9)).heads(2, 1));
    problems.forEach(problem -> problem.sinks(1, 3000).probabilities(Arrangement.PACKED));
    return Rig.tests(Target.devices(), Variants.backward(problems));
  }

  @TestFactory
  Stream<DynamicTest> inFp32() {
    List<Problem> problems = new ArrayList<>();
    for (int size : new int[] {32, 64, 128, 256}) {
      Supplier<Problem> prompt =
          () -> dense(1, 140, 200).heads(2, 1).type(DataType.FP32).size(size);
      Supplier<Problem> step = () -> decoding(2, paged(16, 600, 9)).heads(4, 1).size(size);
      problems.add(prompt.get().causal().batchInvariant().backward());
      problems.add(prompt.get().featured().sinks(1, 3000).backward());
      problems.add(step.get().type(DataType.FP32).mask(Table.RUNS));
      problems.add(step.get().narrowCache(DataType.BF16, DataType.BF16));
    }
    return Rig.tests(Target.hardware(), problems);
  }

  @TestFactory
  Stream<DynamicTest> inEightBits() {
    List<Problem> problems = new ArrayList<>();
    for (int size : SIZES) {
      for (EightBit format : EightBit.USUAL) {
        problems.add(dense(1, 70, 1100).heads(1, 1).size(size).eightBit(format).tuned());
      }
    }
    for (Problem problem :
        List.of(dense(1, 200, 700).blocks(Blocks.mask(128, 128)), decoding(70, paged(16, 300)))) {
      problems.add(problem.heads(1, 1).size(128).eightBit(EightBit.FP8).tuned());
    }
    for (Precision precision : List.of(Precision.FP16, Precision.INT8, Precision.FP8)) {
      DataType type = precision == Precision.FP8 ? DataType.BF16 : DataType.FP16;
      for (int size : new int[] {precision == Precision.FP16 ? 64 : 256, 128}) {
        problems.add(
            dense(1, 70, 270).heads(1, 1).size(size).type(type).precisionAtAnyLength(precision));
      }
    }
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> overBlocks() {
    List<Problem> problems = new ArrayList<>();
    for (int size : SIZES) {
      for (DataType type : List.of(DataType.FP16, DataType.BF16)) {
        Supplier<Problem> problem = () -> dense(1, 40, 600).heads(1, 1).size(size).type(type);
        problems.add(problem.get().selecting(Rule.moba(64, 2)).backward());
        problems.add(problem.get().blocks(Blocks.mask(256, 128)).backward());
      }
    }
    problems.addAll(
        Variants.bySize(
            0, () -> decoding(1, paged(16, 600, 9)).selecting(Rule.shared(64, 2).decoding())));
    problems.add(dense(1, 140, 600).heads(2, 1).selecting(Rule.shared(64, 1).learned(true)));
    return Rig.tests(Target.devices(), problems);
  }

  /**
   * The survey, and the kernels that skip tiles, stage a bias and zero the keys that are hidden.
   */
  @TestFactory
  Stream<DynamicTest> overTables() {
    List<Problem> problems = new ArrayList<>();
    for (int size : SIZES) {
      Supplier<Problem> problem = () -> dense(1, 200, 400).heads(1, 1).size(size);
      problems.add(problem.get().mask(Table.RUNS).backward().tuned());
      problems.add(problem.get().bias(Table.RUNS).biasGradient().tuned());
      // ROCm has no tuned kernel for ranges.
      problems.add(problem.get().bias(Table.RUNS.fp32(true)).ranges(RangeTable.of(2, "11q")));
    }
    problems.add(decoding(1, paged(16, 600)).heads(4, 1).mask(Table.RUNS).tuned());
    problems.add(decoding(40, paged(16, 600)).heads(4, 1).mask(Table.RUNS).drafts(Drafts.BUSHY));
    problems.forEach(Problem::spoilHidden);
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> overCaches() {
    List<Problem> problems = new ArrayList<>();
    problems.addAll(
        Variants.tuned(Problem::scoreOptions, () -> decoding(2, paged(16, 600, 9)).heads(4, 1)));
    problems.addAll(Variants.bySize(0, () -> decoding(40, paged(16, 270)).heads(1, 1)));
    for (DataType type : CacheFormat.TYPES) {
      problems.add(new Problem(ragged(1, 70), paged(16, 300, 140)).cache(type, Per.TOKEN));
    }
    problems.add(decoding(1, paged(16, 600)).heads(4, 1).statistics());
    problems.add(decoding(40, paged(16, 140)).statistics().probabilities(Arrangement.PACKED));
    return Rig.tests(Target.devices(), problems);
  }

  /** A shared prefix and a tree take the kernel for chunks at any size. ROCm has none. */
  @TestFactory
  Stream<DynamicTest> inChunks() {
    List<Problem> problems =
        Variants.tuned(
            problem -> problem.drafts(Drafts.BUSHY),
            () -> decoding(9, paged(16, 600, 530)).heads(8, 1).sharing(32));
    problems.add(decoding(40, paged(1, 400)).heads(4, 1).size(128).drafts(Drafts.BUSHY));
    int[] lengths = IntStream.range(0, 300).map(n -> 3 + n % 9).toArray();
    problems.add(decoding(3, paged(16, lengths)).heads(2, 2).drafts(Drafts.BUSHY).thinning(61));
    problems.add(decoding(270, paged(1, 270)).heads(4, 1).thinning(7));
    return Rig.tests(Target.withoutRocm(), problems);
  }

  @TestFactory
  Stream<DynamicTest> withWideOrRepackedHeads() {
    List<Problem> problems = new ArrayList<>();
    for (int size : new int[] {512, 576}) {
      for (DataType type : List.of(DataType.FP16, DataType.BF16)) {
        Problem prompt = new Problem(ragged(140), ragged(270)).heads(1, 1).causal().backward();
        problems.add((size == 512 ? prompt : prompt.softcap(5)).size(size).type(type));
        problems.add(
            new Problem(ragged(1, 9), paged(16, 300, 70)).heads(4, 1).size(size).type(type));
      }
    }
    for (DataType type : List.of(DataType.E4M3, DataType.INT8)) {
      problems.add(decoding(1, paged(16, 300, 9)).size(512).cache(type, Per.TOKEN));
    }
    problems.add(dense(1, 40, 70).size(20).backward());
    problems.add(decoding(1, paged(16, 70, 9)).size(21));
    problems.add(dense(1, 40, 70).size(20).type(DataType.FP32).backward());
    problems.forEach(Problem::tuned);
    return Rig.tests(Target.withoutRocm(), problems);
  }

  @TestFactory
  Stream<DynamicTest> overLatentCaches() {
    return Rig.tests(
        Target.devices(), Latent.variants(Latent.KINDS, () -> decoding(1, paged(16, 200, 9))));
  }

  @TestFactory
  Stream<DynamicTest> overListedKeys() {
    Indices indices = Indices.of(200, Indices.Pattern.SCATTERED);
    List<Problem> problems =
        Latent.variants(3, () -> Latent.listing(1, 1, paged(16, 200, 9), indices));
    problems.add(decoding(2, paged(16, 200, 9)).causal(false).size(20).indices(indices));
    return Rig.tests(Target.devices(), problems);
  }
}
