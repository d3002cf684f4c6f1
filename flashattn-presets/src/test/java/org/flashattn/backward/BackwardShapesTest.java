package org.flashattn.backward;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.SplittableRandom;
import java.util.function.Supplier;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Gradients for types, head sizes, lengths, and the forms that a batch takes. */
@Tag("kernels")
class BackwardShapesTest {
  private static final int[] EDGES = {1, 15, 17, 32, 33, 63, 64, 65, 127, 128, 129, 193, 256, 257};

  private final List<Problem> problems = new ArrayList<>();

  @TestFactory
  Stream<DynamicTest> eachTunedKernel() {
    problems.addAll(
        Variants.tuned(
            Problem::featured, () -> dense(1, 200, 270).heads(2, 1).causal().lseGradient()));
    return tests(Target.all());
  }

  @TestFactory
  Stream<DynamicTest> sizesThatRoundUp() {
    int[][] pairs = {
      {8, 8},
      {16, 16},
      {24, 24},
      {40, 40},
      {72, 72},
      {96, 96},
      {136, 136},
      {160, 128},
      {192, 192},
      {248, 248},
      {64, 128},
      {128, 64},
      {8, 256},
      {256, 8}
    };
    for (int n = 0; n < pairs.length; n++) {
      Problem problem = dense(1, 131, 141).sizes(pairs[n][0], pairs[n][1]).heads(2, 1).tuned();
      problem.type(Variants.sixteenBit(n)).causal(n % 3 == 0);
      problems.add(n % 4 < 2 ? problem : problem.featured());
    }
    return tests(Target.all());
  }

  @TestFactory
  Stream<DynamicTest> oddAndWideSizes() {
    int[][] pairs = {{1, 1}, {3, 17}, {100, 100}, {7, 300}, {264, 264}, {576, 512}};
    for (DataType type : List.of(FP16, BF16, FP32)) {
      for (int[] pair : pairs) {
        Problem problem = dense(2, 37, 70).type(type).sizes(pair[0], pair[1]).heads(2, 1);
        problems.add(pair[0] % 2 == 0 ? problem.causal() : problem.featured().lseGradient());
      }
    }
    for (int size : new int[] {64, 128, 576}) {
      problems.add(dense(1, 131, 150).type(FP32).size(size).heads(1, 1).causal());
    }
    return tests(Target.all());
  }

  @TestFactory
  Stream<DynamicTest> lengthsAtTileEdges() {
    for (int size : Problem.BUILT_SIZES) {
      for (int i = 0; i < EDGES.length; i++) {
        int other = EDGES[(5 * i + size / 32) % EDGES.length];
        Problem oblong = dense(1, EDGES[i], other).type(Variants.sixteenBit(i)).causal(i % 3 == 0);
        Problem square = dense(1, EDGES[i], EDGES[i]).type(Variants.sixteenBit(i + 1)).causal();
        ((i + size / 64) % 2 == 0 ? oblong : square).featured();
        List.of(oblong, square).forEach(it -> problems.add(it.size(size).heads(1, 1).tuned()));
      }
    }
    return tests(Target.all());
  }

  /** With too few tiles of keys to fill a GPU, several jobs divide each tile's queries. */
  @TestFactory
  Stream<DynamicTest> fewTilesOfKeys() {
    int[] sizes = {64, 96, 128, 160, 256};
    for (int n = 0; n < sizes.length; n++) {
      List<Problem> calls =
          List.of(
              dense(1, 2100, 130).heads(1, 1),
              dense(1, 1500, 140).heads(2, 1).diagonal(0).causal().dropout(0.1),
              new Problem(ragged(3000, 0, 70), ragged(140, 9, 200)).heads(1, 1).softcap(5));
      for (Problem call : calls) {
        problems.add(call.size(sizes[n]).type(Variants.sixteenBit(n)).tuned());
      }
    }
    return tests(Target.hardware());
  }

  /**
   * Long enough for every ring of buffers to go round more than once. A deterministic call's jobs
   * do not divide the queries.
   */
  @TestFactory
  Stream<DynamicTest> longSequences() {
    problems.addAll(Variants.bySize(0, () -> dense(1, 900, 130).heads(1, 1).deterministic()));
    problems.addAll(Variants.bySize(0, () -> dense(1, 900, 130).heads(1, 1)));
    problems.addAll(Variants.bySize(1, () -> dense(1, 70, 1100).heads(1, 1).causal()));
    problems.add(dense(1, 1100, 1100).heads(1, 1).causal());
    problems.add(dense(1, 700, 700).heads(1, 1).size(128).type(FP16));
    return tests(Target.devices());
  }

  @TestFactory
  Stream<DynamicTest> nothingToDo() {
    for (DataType type : List.of(BF16, FP32)) {
      problems.add(dense(2, 130, 0).type(type));
      problems.add(dense(2, 130, 0).type(type).sinks(1, Float.NEGATIVE_INFINITY).lseGradient());
      problems.add(dense(2, 0, 140).type(type).sinks(1, 2));
      problems.add(dense(0, 0, 0).type(type).sinks(1, 2));
      problems.add(new Problem(ragged(0, 0), ragged(3, 140)).type(type));
      problems.add(new Problem(ragged(0, 0).withSpare(5), ragged(3, 4)).type(type));
      problems.add(new Problem(ragged(3, 200), ragged(0, 0).withSpare(70)).type(type).causal());
      problems.add(new Problem(ragged().withSpare(3), ragged().withSpare(5)).type(type));
      problems.add(new Problem(Side.dense(2, 9), padded(150, 0, 0)).type(type));
    }
    return tests(Target.all());
  }

  @TestFactory
  Stream<DynamicTest> paddedAndRaggedBatchesAmongNaN() {
    Side queries = ragged(1, 140, 0, 129, 64, 0, 7).withSpare(3);
    int[] keys = {81, 140, 5, 130, 0, 0, 128};
    List<Supplier<Problem>> forms =
        List.of(
            () -> new Problem(Side.dense(4, 70), padded(150, 1, 130, 0, 64)),
            () -> new Problem(queries, ragged(keys).withSpare(140)).causal(),
            () -> new Problem(queries, padded(0, keys)).featured().lseGradient(),
            () -> new Problem(Side.dense(7, 5), ragged(keys)).causal(),
            () -> new Problem(ragged(70, 130, 3), ragged(90, 140, 65)).spoil(1),
            () -> new Problem(ragged(9, 70, 33), ragged(9, 70, 33)).causal().dropout(0.1).spoil(1));
    for (int n = 0; n < forms.size(); n++) {
      Variants.bySize(n, forms.get(n)).forEach(problem -> problems.add(problem.heads(2, 1)));
    }
    problems.add(new Problem(ragged(5, 0, 140).withSpare(200), Side.dense(3, 100)).causal());
    problems.add(dense(3, 70, 90).spoil(1));
    return tests(Target.all());
  }

  @TestFactory
  Stream<DynamicTest> groupedHeads() {
    for (int[] heads : new int[][] {{8, 1}, {6, 2}, {14, 2}, {3, 3}, {33, 1}}) {
      problems.add(dense(2, 40, 140).heads(heads[0], heads[1]).size(32).causal());
      problems.add(dense(1, 3, 270).heads(heads[0], heads[1]).type(FP16).size(128).featured());
      problems.add(
          new Problem(ragged(0, 1, 0, 3), ragged(0, 3, 0, 5)).heads(heads[0], heads[1]).type(FP32));
    }
    problems.addAll(Variants.bySize(0, () -> dense(1, 70, 70).heads(16, 1).causal()));
    return tests(Target.all());
  }

  /** Enough tiles, of queries and of keys, for each of an H100's 132 blocks to take several. */
  @TestFactory
  Stream<DynamicTest> manyTiles() {
    SplittableRandom random = new SplittableRandom(2);
    int turn = 0;
    for (int size : Problem.BUILT_SIZES) {
      Side queries = ragged(random.ints(48, -20, 100).map(n -> Math.max(n, 0)).toArray());
      Side keys = ragged(random.ints(48, -30, 170).map(n -> Math.max(n, 0)).toArray());
      Problem even = dense(13, 70, 132).heads(11, 11).causal(turn % 2 == 0);
      Problem uneven = new Problem(queries, keys).heads(6, 6).causal(turn % 2 == 1);
      (turn % 2 == 0 ? even : uneven).bias(Table.NOISE.axes("11qk")).dropout(0.1);
      problems.add(even.size(size).type(Variants.sixteenBit(turn++)));
      problems.add(uneven.size(size).type(Variants.sixteenBit(turn)));
    }
    problems.add(dense(2, 1700, 1700).heads(12, 12).size(32).left(150).right(30).deterministic());
    // More tiles of keys than blocks, all of which add to the same rows of dq.
    problems.add(dense(1, 20, 40_000).heads(1, 1).size(32).deterministic());
    problems.add(dense(1, 40_000, 20).heads(1, 1).size(32));
    // Batches from too small to fill the GPU to large enough, which share a group out differently.
    for (int batch : new int[] {5, 12, 30, 70}) {
      problems.add(dense(batch, 20, 140).heads(24, 2).size(32).causal());
    }
    problems.forEach(Problem::tuned);
    return tests(Target.devices());
  }

  @TestFactory
  Stream<DynamicTest> moreSequencesOrHeadsThanAGridAxisHolds() {
    Side queries = ragged(IntStream.range(0, 80_000).map(b -> b % 3).toArray());
    Side keys = ragged(IntStream.range(0, 80_000).map(b -> b % 4).toArray());
    for (DataType type : List.of(BF16, FP32)) {
      problems.add(new Problem(queries, keys).type(type).heads(1, 1).size(8).causal());
      problems.add(dense(1, 1, 2).type(type).heads(65_536, 65_536).size(8).sinks(0, 1));
    }
    return tests(Target.devices());
  }

  private Stream<DynamicTest> tests(List<Target> targets) {
    return Rig.tests(targets, Variants.backward(problems));
  }
}
