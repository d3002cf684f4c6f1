package org.flashattn.forward;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.SplittableRandom;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Types, head sizes, lengths, and the forms that a batch takes. */
@Tag("kernels")
class ShapesTest {
  /** Around the multiples of 16, 32, 64, 80, 128 and 192 at which the GPU's tiles end. */
  private static final int[] EDGES = {
    1, 16, 31, 33, 63, 64, 65, 79, 80, 81, 127, 128, 129, 160, 161, 191, 192, 193, 256, 257, 385
  };

  private final List<Problem> problems = new ArrayList<>();

  @TestFactory
  Stream<DynamicTest> typesAndHeadSizes() {
    int[] sizes = {
      1, 3, 8, 16, 17, 32, 40, 64, 72, 96, 100, 128, 136, 160, 192, 200, 256, 264, 576
    };
    for (DataType type : List.of(FP16, BF16, FP32)) {
      for (int size : sizes) {
        problems.add(
            dense(2, 67, 141).type(type).sizes(size, size).heads(2, 1).causal(size % 3 == 1));
      }
      for (int[] pair : new int[][] {{192, 128}, {576, 512}, {64, 128}, {128, 64}, {7, 300}}) {
        problems.add(dense(1, 131, 150).type(type).sizes(pair[0], pair[1]).causal());
      }
    }
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> lengthsAtTileEdges() {
    for (int size : Problem.BUILT_SIZES) {
      for (int i = 0; i < EDGES.length; i++) {
        int other = EDGES[(5 * i + size / 64) % EDGES.length];
        boolean even = i % 2 == 0;
        problems.add(
            dense(1, EDGES[i], other).type(even ? BF16 : FP16).size(size).causal(i % 3 == 0));
        problems.add(dense(1, EDGES[i], EDGES[i]).type(even ? FP16 : BF16).size(size).causal());
      }
    }
    problems.forEach(problem -> problem.heads(1, 1));
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> nothingToDo() {
    for (DataType type : List.of(BF16, FP32)) {
      problems.add(dense(2, 130, 0).type(type));
      problems.add(dense(2, 0, 70).type(type));
      problems.add(dense(0, 0, 0).type(type));
      problems.add(new Problem(ragged(0, 0), ragged(3, 4)).type(type));
      problems.add(new Problem(ragged(0, 0).withSpare(5), ragged(3, 4)).type(type));
      problems.add(new Problem(ragged(3, 200), ragged(0, 0)).type(type).causal());
      problems.add(new Problem(Side.dense(2, 9), padded(100, 0, 0)).type(type));
    }
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> paddedAndRaggedBatchesAmongNaN() {
    Side queries = ragged(1, 200, 0, 129, 64, 0, 7).withSpare(3);
    int[] keys = {81, 200, 5, 257, 0, 0, 128};
    for (int size : new int[] {32, 64, 128, 192, 256, 72, 20}) {
      for (boolean causal : new boolean[] {false, true}) {
        List<Problem> forms =
            List.of(
                new Problem(Side.dense(4, 70), padded(43, 1, 130, 0, 257)),
                new Problem(queries, ragged(keys).withSpare(9)),
                new Problem(queries, padded(0, keys)),
                new Problem(Side.dense(7, 5), ragged(keys)),
                new Problem(ragged(70, 130, 3), ragged(90, 140, 65)).spoil(1));
        DataType type = size == 20 ? FP32 : causal == (size % 128 == 0) ? BF16 : FP16;
        forms.forEach(form -> problems.add(form.type(type).size(size).heads(2, 1).causal(causal)));
      }
    }
    problems.add(new Problem(ragged(5, 0, 140), Side.dense(3, 100)).causal());
    problems.add(dense(3, 70, 90).spoil(1));
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> groupedHeads() {
    for (int[] heads : new int[][] {{8, 1}, {6, 2}, {14, 2}, {5, 5}, {33, 1}}) {
      problems.add(dense(2, 70, 90).heads(heads[0], heads[1]).causal());
      problems.add(dense(3, 1, 300).heads(heads[0], heads[1]).type(FP16).size(128));
      problems.add(
          new Problem(ragged(0, 1, 0, 3), ragged(0, 3, 0, 5)).heads(heads[0], heads[1]).type(FP32));
    }
    return Rig.tests(Target.all(), problems);
  }

  /** Under a band, the heads of a group may share tiles, except those at a sequence's end. */
  @TestFactory
  Stream<DynamicTest> groupedHeadsOverWholeTiles() {
    for (int size : new int[] {64, 256}) {
      for (int group : new int[] {2, 3, 5}) {
        problems.add(dense(1, 300, 330).heads(2 * group, 2).size(size).causal());
      }
      problems.add(dense(1, 520, 520).heads(3, 1).size(size).left(70).right(10).scoreOptions());
      problems.add(dense(1, 260, 260).heads(3, 1).type(FP16).size(size).causal().featured());
      problems.add(
          new Problem(ragged(257, 3, 256), ragged(90, 5, 300)).heads(3, 1).size(size).causal());
    }
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> withoutLse() {
    problems.add(dense(2, 130, 200).causal().withoutLse());
    problems.add(dense(1, 200, 3).type(FP16).size(128).causal().withoutLse());
    problems.add(new Problem(ragged(70, 5), ragged(0, 90)).type(FP32).withoutLse());
    return Rig.tests(Target.all(), problems);
  }

  /** Enough tiles that each of an H100's 132 persistent blocks takes three or more. */
  @TestFactory
  Stream<DynamicTest> manyTiles() {
    SplittableRandom random = new SplittableRandom(1);
    for (int size : Problem.BUILT_SIZES) {
      for (boolean causal : new boolean[] {false, true}) {
        // Causal calls with more queries than keys have tiles with no work between the others.
        Side queries = ragged(random.ints(64, -20, 210).map(n -> Math.max(n, 0)).toArray());
        Side keys = ragged(random.ints(64, -40, 330).map(n -> Math.max(n, 0)).toArray());
        DataType type = causal == (size % 128 == 0) ? BF16 : FP16;
        problems.add(
            dense(9, size == 64 ? 200 : 135, 270)
                .heads(23, 1)
                .size(size)
                .type(type)
                .causal(causal));
        problems.add(new Problem(queries, keys).heads(8, 2).size(size).type(type).causal(causal));
      }
    }
    problems.add(dense(2, 1700, 1700).heads(24, 8).left(150).right(30));
    problems.add(dense(5, 900, 140).heads(16, 16).causal());
    problems.forEach(Problem::tuned);
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> moreSequencesOrHeadsThanAGridAxisHolds() {
    Side queries = ragged(IntStream.range(0, 80_000).map(b -> b % 3).toArray());
    Side keys = ragged(IntStream.range(0, 80_000).map(b -> b % 4).toArray());
    for (DataType type : List.of(BF16, FP32)) {
      problems.add(new Problem(queries, keys).type(type).heads(1, 1).size(8).causal());
      problems.add(dense(70_000, 1, 2).type(type).heads(1, 1).size(8));
      problems.add(dense(1, 1, 2).type(type).heads(65_536, 2).size(8));
    }
    return Rig.tests(Target.devices(), problems);
  }
}
