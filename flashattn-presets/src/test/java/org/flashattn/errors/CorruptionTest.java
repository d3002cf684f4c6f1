package org.flashattn.errors;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Corruption.upTo;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.SplittableRandom;
import java.util.function.BiConsumer;
import java.util.stream.Stream;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Internals;
import org.flashattn.Precision;
import org.flashattn.PreparedCall;
import org.flashattn.Quantizer;
import org.flashattn.QuantizerInputs;
import org.flashattn.QuantizerResult;
import org.flashattn.Tensor;
import org.flashattn.fixtures.AppendRig;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.BackwardRig;
import org.flashattn.fixtures.Blocks;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Corruption;
import org.flashattn.fixtures.Corruption.Negatives;
import org.flashattn.fixtures.Drafts;
import org.flashattn.fixtures.EightBit;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.Indices;
import org.flashattn.fixtures.Latent;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Rule;
import org.flashattn.fixtures.SelectionRig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/**
 * Every kernel reports random damage to what it takes addresses from, writes nothing outside its
 * outputs, and is right again afterwards. Small enough for compute-sanitizer's memcheck, which sees
 * the reads too. No sequence is empty, so that each entry matters.
 */
@Tag("kernels")
@Tag("corruption")
class CorruptionTest {
  private static final Side PROMPTS = ragged(70, 1, 20);
  private static final Side KEYS = ragged(140, 9, 70);
  private static final Side PADDED = padded(3, 140, 9, 70);
  private static final Side PAGES = paged(16, 140, 9, 70);
  private static final Side LONG = paged(16, 600, 9, 300);
  private static final Indices LISTED = Indices.of(70, Indices.Pattern.SCATTERED);

  @TestFactory
  Stream<DynamicTest> forwardAndBackward() {
    return attend(
        new Problem(PROMPTS, KEYS).causal().backward(),
        new Problem(PROMPTS, KEYS).size(128).featured().backward().deterministic(),
        decoding(40, PADDED).size(256).heads(2, 1).backward(),
        new Problem(PROMPTS, KEYS).type(FP32).size(12).backward(),
        new Problem(PROMPTS, PADDED).statistics().probabilities(Arrangement.PACKED));
  }

  @TestFactory
  Stream<DynamicTest> overCaches() {
    return attend(
        decoding(1, LONG).heads(4, 1),
        decoding(2, PADDED).cache(DataType.UINT4X2, Per.CHANNEL).batchInvariant(),
        decoding(40, PAGES),
        decoding(40, paged(128, 140, 9, 70)).size(128),
        new Problem(PROMPTS, PAGES).causal().cache(DataType.E4M3, Per.TOKEN),
        new Problem(PROMPTS, PAGES).type(FP32).size(12));
  }

  @TestFactory
  Stream<DynamicTest> withPaddedQueries() {
    Side prompts = padded(2, 70, 1, 20);
    Side few = padded(1, 1, 2, 1);
    return attend(
        new Problem(prompts, PADDED).causal().statistics().backward(),
        new Problem(prompts, KEYS).size(128).featured().probabilities(Arrangement.PACKED),
        new Problem(prompts, KEYS).type(FP32).size(12).backward(),
        new Problem(prompts, PAGES).causal(),
        new Problem(few, LONG).causal().heads(4, 1),
        new Problem(prompts, KEYS).size(128).eightBit(EightBit.INT8.inBlocks(64)),
        new Problem(prompts, KEYS).size(128).precisionAtAnyLength(Precision.FP8),
        Latent.of(new Problem(few, PAGES), 4).causal(),
        // Nobody reads the list of a row of padding, so this has none.
        Latent.of(new Problem(padded(0, 2, 2, 2), PAGES), 64).indices(LISTED).thinning(9),
        new Problem(prompts, ragged(520, 70, 300))
            .heads(1, 1)
            .selecting(Rule.moba(64, 2))
            .backward());
  }

  @TestFactory
  Stream<DynamicTest> withTreesAndSharedPrefixes() {
    Side samples = paged(16, 300, 290, 280, 310, 257);
    return attend(
        decoding(4, PAGES).drafts(Drafts.BINARY).left(3).alibi(),
        new Problem(PROMPTS, PAGES).drafts(Drafts.BUSHY).probabilities(Arrangement.PACKED),
        new Problem(ragged(1, 2, 1, 1, 3), samples).heads(4, 1).causal().sharing(16));
  }

  @TestFactory
  Stream<DynamicTest> inEightBits() {
    return attend(
        new Problem(PROMPTS, KEYS).size(128).eightBit(EightBit.INT8.inBlocks(64)),
        new Problem(PROMPTS, PAGES).size(128).eightBit(EightBit.FP8),
        new Problem(PROMPTS, KEYS).size(128).precisionAtAnyLength(Precision.FP8));
  }

  @TestFactory
  Stream<DynamicTest> sequencesBeyondTheirScales() {
    Side tokens = ragged(70, 70, 70);
    return tests(
        CorruptionTest::outgrowScales,
        new Problem(tokens, tokens).heads(1, 1).eightBit(EightBit.FP8.inBlocks(64)));
  }

  @TestFactory
  Stream<DynamicTest> overLatentCachesAndListedKeys() {
    Side few = ragged(1, 2, 1);
    return attend(
        Latent.of(new Problem(few, PAGES), 4).causal(),
        Latent.decoding(64, 1, PAGES).cache(Latent.MLA656).thinning(9),
        Latent.of(new Problem(few, KEYS), 4).cache(Latent.FP8).indices(LISTED),
        Latent.listing(64, 1, PAGES, LISTED).thinning(9),
        new Problem(few, PADDED).size(20).indices(LISTED));
  }

  @TestFactory
  Stream<DynamicTest> overBlocks() {
    Side keys = ragged(520, 70, 300);
    return attend(
        new Problem(Side.dense(3, 70), KEYS).blocks(Blocks.lists(64, 64).share(0.9)).backward(),
        new Problem(PROMPTS, KEYS).blocks(Blocks.mask(16, 64)).backward(),
        new Problem(Side.dense(3, 40), keys).heads(1, 1).blocks(Blocks.shortLists(64)).backward(),
        new Problem(PROMPTS, keys).heads(1, 1).selecting(Rule.moba(64, 2)),
        decoding(1, LONG).heads(4, 1).blocks(Blocks.lists(1, 64).share(1)),
        decoding(20, PAGES).type(FP32).size(12).blocks(Blocks.lists(16, 64).share(1)));
  }

  @TestFactory
  Stream<DynamicTest> summariesAndSelection() {
    return tests(
        CorruptionTest::select,
        decoding(1, paged(16, 300, 64, 140)).selecting(Rule.shared(64, 1).decoding()),
        new Problem(PROMPTS, ragged(300, 64, 140)).selecting(Rule.moba(64, 2).learned(true)),
        new Problem(padded(2, 70, 1, 20), paged(16, 300, 64, 140)).selecting(Rule.shared(64, 1)),
        decoding(9, padded(3, 300, 64, 140)).type(FP32).size(12).selecting(Rule.shared(64, 1)));
  }

  @TestFactory
  Stream<DynamicTest> appends() {
    return tests(
        CorruptionTest::append,
        new Problem(PROMPTS, PAGES),
        decoding(2, PADDED).type(FP32).size(20),
        new Problem(PROMPTS, PAGES).cache(DataType.UINT4X2, Per.TOKEN),
        Latent.decoding(2, 2, PAGES).cache(Latent.MLA656));
  }

  @TestFactory
  Stream<DynamicTest> theQuantiser() {
    return tests(CorruptionTest::quantise, decoding(1, KEYS), decoding(1, PADDED).size(20));
  }

  private static Stream<DynamicTest> attend(Problem... problems) {
    return tests(CorruptionTest::attend, problems);
  }

  private static void attend(DeviceStream stream, Problem problem) {
    Rig rig = new Rig(stream, problem);
    rig.runAndVerify();
    BackwardRig backward = problem.hasBackward ? new BackwardRig(rig) : null;
    Runnable[] calls =
        backward == null
            ? new Runnable[] {rig.call::run}
            : new Runnable[] {rig.call::run, backward.call::run};
    List<Corruption> corruptions = ofSequences(rig);
    if (problem.blocks != null && problem.blocks.areLists()) {
      corruptions.add(
          new Corruption("block_lists", rig.blocks, 0, Negatives.BELOW_MINUS_ONE, false));
    }
    if (rig.parents != null) {
      int drafts = problem.queries.tokens();
      corruptions.add(
          new Corruption("parents", rig.parents, drafts, Negatives.BELOW_MINUS_ONE, false));
    }
    if (rig.indices != null) {
      int slots = (int) (rig.pageTable == null ? capacity(rig) : rig.k.size(0) * rig.k.size(1));
      corruptions.add(new Corruption("indices", rig.indices, slots, Negatives.NONE, false));
    }
    SplittableRandom random = seededBy(problem);
    corruptions.forEach(corruption -> corruption.survive(stream, random, calls));

    // The guard zones are as the bad calls left them.
    rig.runAndVerify();
    if (backward != null) {
      backward.runAndVerify();
    }
  }

  /** The offsets are in bounds, but give the last sequence nearly all tokens. */
  private static void outgrowScales(DeviceStream stream, Problem problem) {
    Rig rig = new Rig(stream, problem);
    long tokens = rig.q.size(0);
    AttentionResult roomy =
        rig.result.withProbabilities(stream.tensor(problem.type, 3, 1, tokens, tokens));
    for (Tensor offsets : List.of(rig.queryOffsets, rig.keyExtents)) {
      int[] right = offsets.toIntArray();
      offsets.copyFrom(new int[] {0, 1, 2, right[3]});
      for (AttentionResult into : List.of(rig.result, roomy)) {
        Expect.badData(
            stream,
            () -> problem.attention().forward(stream, rig.inputs, into),
            "too few blocks",
            "sequence 2");
      }
      offsets.copyFrom(right);
    }
    rig.runAndVerify();
  }

  private static void select(DeviceStream stream, Problem problem) {
    Rig rig = new Rig(stream, problem);
    SelectionRig selection = rig.selection;
    rig.runAndVerify();
    SplittableRandom random = seededBy(problem);
    for (Corruption corruption : ofSequences(rig)) {
      corruption.survive(stream, random, selection::run);
    }
    if (!problem.keys.isRagged()) {
      Tensor old = Rig.ints(stream, new int[problem.batch()]);
      Runnable update =
          Internals.summaryUpdate(
              stream, selection.selection, selection.summaries, rig.inputs, old);
      upTo("old_k_len", old, capacity(rig)).survive(stream, random, update);
    }
    // Good lengths in the wrong place have written summaries that no sequence has.
    selection.poison();
    rig.runAndVerify();
  }

  private static void append(DeviceStream stream, Problem problem) {
    AppendRig append = appendRig(stream, problem);
    Rig rig = append.rig;
    List<Corruption> corruptions = new ArrayList<>();
    corruptions.add(upTo("k_len", append.lengths, capacity(rig)));
    corruptions.add(upTo("positions", append.positions, AppendRig.POSITIONS - 1));
    if (rig.queryOffsets != null) {
      corruptions.add(upTo("cu_q", rig.queryOffsets, rig.q.size(0)));
    }
    if (rig.pageTable != null) {
      corruptions.add(ofPages(rig).inWholeRows());
    }
    List<byte[]> guards = guardZones(rig);
    PreparedCall call = append.prepare();
    SplittableRandom random = seededBy(problem);
    corruptions.forEach(corruption -> corruption.survive(stream, random, call::run));

    assertThat(guardZones(rig)).containsExactlyElementsOf(guards);
    appendRig(stream, problem).runAndVerify();
  }

  private static void quantise(DeviceStream stream, Problem problem) {
    Rig rig = new Rig(stream, problem);
    QuantizerInputs plain = QuantizerInputs.of(rig.k);
    boolean ragged = problem.keys.isRagged();
    QuantizerInputs inputs = ragged ? plain.offsets(rig.keyExtents) : plain.lengths(rig.keyExtents);
    Corruption corruption = upTo(ragged ? "offsets" : "lengths", rig.keyExtents, capacity(rig));
    SplittableRandom random = seededBy(problem);
    for (Quantizer quantizer :
        List.of(
            Quantizer.perBlock(DataType.INT8, 64).centered(),
            Quantizer.perChannel(DataType.E4M3),
            Quantizer.perTensor(DataType.E5M2))) {
      QuantizerResult into = quantizer.quantize(stream, inputs);
      float[] scales = into.quantization().scale().toFloatArray();
      PreparedCall call = quantizer.prepare(stream, inputs, into);
      corruption.survive(stream, random, call::run);
      call.run();
      assertThat(into.quantization().scale().toFloatArray()).isEqualTo(scales);
    }
  }

  /** The offsets, lengths and pages that a rig's call reads. */
  private static List<Corruption> ofSequences(Rig rig) {
    Problem problem = rig.workload.problem;
    List<Corruption> all = new ArrayList<>();
    all.add(upTo(problem.keys.isRagged() ? "cu_k" : "k_len", rig.keyExtents, capacity(rig)));
    if (rig.queryOffsets != null) {
      all.add(upTo("cu_q", rig.queryOffsets, rig.q.size(0)));
    }
    if (rig.queryLengths != null) {
      all.add(upTo("q_len", rig.queryLengths, rig.q.size(1)));
    }
    if (rig.pageTable != null && rig.indices == null) {
      // Nobody has to look at the pages of a block that is left out.
      boolean isSparse = problem.blocks != null || problem.rule != null;
      all.add(isSparse ? ofPages(rig).inWholeRows() : ofPages(rig));
    }
    return all;
  }

  private static Corruption ofPages(Rig rig) {
    return upTo("page_table", rig.pageTable, rig.k.size(0) - 1);
  }

  /** The most keys that an offset or a length may count. */
  private static long capacity(Rig rig) {
    return rig.k.size(-3) * (rig.pageTable == null ? 1 : rig.pageTable.size(1));
  }

  private static AppendRig appendRig(DeviceStream stream, Problem problem) {
    return new AppendRig(stream, problem).rotate(AppendRig.Pairing.HALVES, 0, 16).randomPositions();
  }

  private static List<byte[]> guardZones(Rig rig) {
    return rig.buffers.stream().map(buffer -> buffer.bytesWithout(row -> true)).toList();
  }

  private static SplittableRandom seededBy(Problem problem) {
    return new SplittableRandom(problem.toString().hashCode());
  }

  private static Stream<DynamicTest> tests(
      BiConsumer<DeviceStream, Problem> test, Problem... problems) {
    List<DynamicTest> tests = new ArrayList<>();
    for (Problem problem : problems) {
      for (Target target : Target.devices()) {
        tests.add(
            DynamicTest.dynamicTest(
                problem + " on " + target,
                () -> {
                  try (DeviceStream stream = target.open()) {
                    test.accept(stream, problem);
                  } catch (RuntimeException | AssertionError e) {
                    throw new AssertionError(problem + " on " + target + ": " + e, e);
                  }
                }));
      }
    }
    return tests.stream();
  }
}
