package org.flashattn.numerics;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.Supplier;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.fixtures.Blocks;
import org.flashattn.fixtures.Drafts;
import org.flashattn.fixtures.Indices;
import org.flashattn.fixtures.Latent;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Problem.RowChoice;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/**
 * Scores that strain an online softmax. A kernel that subtracts a stale maximum overflows when
 * later scores outgrow it, and has to notice and recover in just the rows concerned.
 */
@Tag("kernels")
class LogitsTest {
  private static final RowChoice ALL = (query, head) -> true;
  private static final RowChoice SOME = (query, head) -> head % 3 == 1 && (query + head) % 47 == 0;
  private static final RowChoice SOME_HEADS = (query, head) -> head % 7 == 2;

  /** A jump is spread over this many channels, so that fp16 can hold the factors of 1e9. */
  private static final int JUMP_CHANNELS = 8;

  private final List<Problem> problems = new ArrayList<>();

  @TestFactory
  Stream<DynamicTest> risingAndFalling() {
    for (int size : new int[] {64, 128, 36}) {
      for (DataType type : List.of(FP16, BF16)) {
        // e^20 is beyond fp16's range, and e^300 beyond fp32's.
        for (int rise : new int[] {3, 10, 20, 80, 300, -20, -300}) {
          problems.add(rising(dense(1, 40, 900).heads(1, 1).type(type).size(size), rise, ALL));
        }
      }
    }
    problems.add(rising(dense(1, 40, 900).type(FP32), 10, ALL));
    problems.add(rising(dense(1, 200, 600).type(FP16).causal().left(300), 60, SOME));
    problems.add(rising(dense(1, 40, 900).type(FP16).scale(-0.125), 20, ALL));
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> jumping() {
    for (DataType type : List.of(FP16, BF16, FP32)) {
      for (double jump : new double[] {15, 300, 1e9, -1e9}) {
        problems.add(jumping(dense(1, 100, 600).type(type), 570, jump, SOME));
        problems.add(jumping(dense(1, 100, 400).type(type).size(128).causal(), 333, jump, SOME));
        problems.add(jumping(dense(1, 20, 300).type(type), 0, jump, ALL));
      }
    }
    return Rig.tests(Target.all(), problems);
  }

  /**
   * The first weight is just finite. Rescaling for the second underflows, and must not erase it.
   */
  @TestFactory
  Stream<DynamicTest> jumpingTwice() {
    for (int size : new int[] {64, 128, 256}) {
      for (DataType type : List.of(FP16, BF16)) {
        Supplier<Problem> problem = () -> dense(1, 40, 700).heads(1, 1).size(size).type(type);
        for (int second : new int[] {170, 300, 690}) {
          problems.add(twoHighKeys(problem.get().batchInvariant(), second));
        }
        problems.add(twoHighKeys(problem.get().dropout(0.1), 170));
        problems.add(twoHighKeys(problem.get().drafts(Drafts.BUSHY).causal(), 170));
      }
    }
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> underSoftcapsAndBlocks() {
    Blocks blocks = Blocks.mask(256, 128).pattern(Blocks.Pattern.ENDS);
    for (int size : new int[] {64, 128, 256}) {
      for (DataType type : List.of(FP16, BF16)) {
        Supplier<Problem> problem = () -> dense(1, 100, 700).type(type).size(size);
        problems.add(rising(problem.get().softcap(30), 60, ALL));
        problems.add(jumping(problem.get().softcap(500), 570, 300, SOME));
        problems.add(jumping(problem.get().blocks(blocks).causal().left(400), 650, 300, ALL));
      }
    }
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> extremeValues() {
    for (int rise : new int[] {8, 20, 60}) {
      problems.add(hugeValues(rising(dense(1, 40, 700), rise, ALL)));
      problems.add(hugeValues(rising(dense(1, 100, 700).size(128).causal(), rise, SOME)));
    }
    problems.add(
        rising(dense(1, 40, 700).type(FP16), 9, ALL)
            .edit("values near fp16's limit", data -> data.v.multiply(10_000)));
    for (DataType type : List.of(FP16, BF16, FP32)) {
      problems.add(constant(dense(1, 3, 200).type(type).size(256), 64, -64, 1));
      problems.add(constant(dense(1, 3, 65_536).type(type).heads(1, 1).size(16), 0, 1, 2));
    }
    return Rig.tests(Target.all(), problems);
  }

  /** A persistent block that has recovered in one tile has to go on to its others unharmed. */
  @TestFactory
  Stream<DynamicTest> inSomeRowsOfManyTiles() {
    problems.add(rising(manyTiles(FP16, 64), 20, SOME));
    problems.add(rising(manyTiles(FP16, 128).causal(), 20, SOME));
    problems.add(rising(manyTiles(BF16, 128), 4, SOME));
    problems.add(hugeValues(rising(manyTiles(BF16, 128), 40, SOME)));
    problems.add(jumping(manyTiles(BF16, 64).causal(), 390, 300, SOME));
    problems.add(jumping(manyTiles(BF16, 128), 390, 1e9, SOME));
    problems.add(jumping(manyTiles(FP16, 192).causal(), 300, 1e9, SOME));
    problems.add(jumping(manyTiles(BF16, 256), 390, 300, SOME));
    int[] queries = IntStream.range(0, 30).map(b -> b * 53 % 200).toArray();
    int[] keys = IntStream.range(0, 30).map(b -> b * 97 % 500).toArray();
    problems.add(
        jumping(new Problem(ragged(queries), ragged(keys)).heads(14, 2).size(128), 270, 500, SOME));
    problems.forEach(problem -> problem.tuned().watch(SOME));
    return Rig.tests(Target.devices(), problems);
  }

  /** Batch invariance leaves a short sequence to one worker, which then meets the whole rise. */
  @TestFactory
  Stream<DynamicTest> whileDecoding() {
    for (DataType type : List.of(FP16, BF16)) {
      for (int queries : new int[] {1, 3}) {
        Supplier<Problem> problem =
            () ->
                Problem.decoding(queries, Side.paged(16, 500))
                    .heads(4, 1)
                    .type(type)
                    .batchInvariant();
        for (int rise : new int[] {5, 20, 300, -300}) {
          problems.add(rising(problem.get(), rise, ALL));
        }
        problems.add(jumping(problem.get().size(128), 333, 1e9, SOME_HEADS));
        problems.add(jumping(problem.get().size(256), 0, -1e9, ALL));
      }
    }
    return Rig.tests(Target.all(), problems);
  }

  /** The edits go to the rotary channels, which are in no value. */
  @TestFactory
  Stream<DynamicTest> overLatentCaches() {
    for (int heads : Latent.HEADS) {
      for (DataType type : List.of(FP16, BF16)) {
        Supplier<Problem> problem =
            () -> Latent.decoding(heads, 1, Side.paged(64, 200)).type(type).tuned();
        problems.add(rising(problem.get(), type == FP16 ? 20 : 300, ALL));
        problems.add(jumping(problem.get(), 170, type == FP16 ? 1e9 : 300, SOME_HEADS));
      }
    }
    problems.add(rising(Latent.decoding(16, 2, Side.paged(64, 200)).type(FP16), -300, ALL));
    problems.add(jumping(Latent.decoding(64, 1, Side.paged(64, 130)), 0, -1e9, ALL));
    problems.add(jumping(Latent.decoding(64, 1, Side.paged(64, 130)), 3, 1e9, SOME_HEADS));
    problems.add(rising(Latent.decoding(5, 1, Side.paged(64, 200)).type(FP32), 80, ALL));
    Indices indices = Indices.of(200, Indices.Pattern.SCATTERED);
    problems.add(rising(Latent.listing(64, 1, Side.paged(64, 200), indices), 300, SOME_HEADS));
    return Rig.tests(Target.all(), problems);
  }

  /** With more tiles than a GPU has workers, each worker meets the rise within its own keys. */
  @TestFactory
  Stream<DynamicTest> overManyLatentSequences() {
    Side keys = Side.paged(64, IntStream.range(0, 20).map(b -> 200).toArray());
    problems.add(rising(Latent.decoding(64, 8, keys).type(FP16), 60, SOME_HEADS).thinning(31));
    return Rig.tests(Target.devices(), problems);
  }

  private static Problem manyTiles(DataType type, int size) {
    return dense(7, size == 64 ? 200 : 135, 410).heads(29, 1).type(type).size(size);
  }

  /** In the given rows, makes the scores grow by {@code rise} from the first key to the last. */
  private static Problem rising(Problem problem, double rise, RowChoice rows) {
    double perKey = rise / 8 / problem.effectiveScale() / problem.keys.lengths()[0];
    int c = firstEdited(problem);
    return problem.edit(
        "scores rise by " + rise + describe(rows),
        data -> {
          data.q.edit((q, at, query, head) -> q[at + c] = rows.contain(query, head) ? 8 : 0);
          data.k.edit((k, at, key, head) -> k[at + c] = (float) (key * perKey));
        });
  }

  /** All scores are 0, but for 85.5 at key 130 and 88 at another. */
  private static Problem twoHighKeys(Problem problem, int second) {
    return problem
        .scale(1)
        .edit(
            "two high keys, the second at " + second,
            data -> {
              data.q.edit(
                  (q, at, query, head) -> {
                    Arrays.fill(q, at, at + problem.headSize, 0);
                    q[at] = 1;
                  });
              data.k.edit(
                  (k, at, key, head) -> k[at] = key == 130 ? 85.5f : key == second ? 88 : 0);
            });
  }

  /** In the given rows, adds {@code jump} to one key's score. */
  private static Problem jumping(Problem problem, int spike, double jump, RowChoice rows) {
    float factor = (float) Math.sqrt(Math.abs(jump) / problem.effectiveScale() / JUMP_CHANNELS);
    float signed = jump < 0 ? -factor : factor;
    int first = firstEdited(problem);
    int end = first + JUMP_CHANNELS;
    return problem.edit(
        "key " + spike + " jumps by " + jump + describe(rows),
        data -> {
          data.q.edit(
              (q, at, query, head) ->
                  Arrays.fill(q, at + first, at + end, rows.contain(query, head) ? signed : 0));
          data.k.edit(
              (k, at, key, head) ->
                  Arrays.fill(k, at + first, at + end, key == spike ? factor : 0));
        });
  }

  private static int firstEdited(Problem problem) {
    return problem.isLatent ? problem.valueSize : 0;
  }

  /** Values whose weighted sum fits fp32 only while no weight is far above 1. */
  private static Problem hugeValues(Problem problem) {
    return problem.edit("values near 1e35", data -> data.v.multiply(1e35f));
  }

  private static Problem constant(Problem problem, float q, float k, float v) {
    return problem.edit(
        "q = %s, k = %s, v = %s".formatted(q, k, v),
        data -> {
          data.q.fill(q);
          data.k.fill(k);
          data.v.fill(v);
        });
  }

  private static String describe(RowChoice rows) {
    return rows.equals(ALL) ? "" : " in some rows";
  }
}
