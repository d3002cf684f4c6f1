package org.flashattn.sparse;

import static org.flashattn.fixtures.Blocks.Pattern.ENDS;
import static org.flashattn.fixtures.Blocks.Pattern.HOLES;
import static org.flashattn.fixtures.Blocks.lists;
import static org.flashattn.fixtures.Blocks.mask;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;
import static org.flashattn.fixtures.Variants.sixteenBit;

import java.util.ArrayList;
import java.util.List;
import java.util.function.UnaryOperator;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.Blocks;
import org.flashattn.fixtures.Blocks.Heads;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Attention over block masks and block lists, forward and backward. */
@Tag("kernels")
class BlockSparseTest {
  private static final List<Integer> SIZES = List.of(64, 128, 256);

  /** Lists of single queries, blocks within a GPU's tile, and blocks of whole tiles. */
  private static final List<Blocks> KINDS = List.of(lists(1, 64), mask(16, 64), lists(128, 128));

  @TestFactory
  Stream<DynamicTest> everyBlockShape() {
    List<Problem> problems = new ArrayList<>();
    for (int queries : new int[] {1, 16, 48, 64, 128, 256}) {
      for (int keys : new int[] {64, 128, 192, 256}) {
        int turn = problems.size();
        problems.add(
            dense(1, 270, 2 * keys + 150)
                .heads(2, 1)
                .size(SIZES.get(turn % 3))
                .type(sixteenBit(turn / 3))
                .causal(turn % 5 < 2)
                .blocks(mask(queries, keys).asLists((turn + turn / 4) % 2 == 0)));
      }
    }
    return Rig.tests(Target.devices(), Variants.backward(problems));
  }

  @TestFactory
  Stream<DynamicTest> everyHeadSize() {
    List<Problem> problems = new ArrayList<>();
    for (Blocks blocks : List.of(lists(1, 128), mask(1, 64), lists(32, 64), mask(128, 128))) {
      problems.addAll(
          Variants.bySize(problems.size() / 6, () -> dense(1, 150, 400).causal().blocks(blocks)));
    }
    return Rig.tests(Target.devices(), Variants.backward(problems));
  }

  @TestFactory
  Stream<DynamicTest> rowsAndTilesThatKeepNothing() {
    List<Problem> problems = new ArrayList<>();
    for (Blocks blocks : List.of(lists(1, 64), mask(16, 128), lists(64, 64), mask(128, 128))) {
      Blocks holes = blocks.pattern(HOLES).share(0.7);
      problems.add(dense(1, 530, 600).heads(1, 1).size(128).blocks(holes));
      problems.add(dense(1, 530, 600).causal().sinks(1, -2).statistics().blocks(holes));
      problems.add(dense(2, 140, 200).blocks(blocks.share(0)));
      problems.add(decoding(1, padded(0, 300, 70)).blocks(blocks.share(0)));
    }
    return Rig.tests(Target.devices(), Variants.backward(problems));
  }

  @TestFactory
  Stream<DynamicTest> rowsThatHeadsAndSequencesShare() {
    List<Problem> problems = new ArrayList<>();
    for (Blocks blocks : KINDS) {
      for (Heads heads : Heads.values()) {
        for (int queries : new int[] {1, 3, 130}) {
          Blocks shared = blocks.heads(heads).broadcast(problems.size() % 2 == 0);
          problems.add(dense(2, queries, 330).heads(6, 2).causal().blocks(shared));
        }
      }
    }
    return Rig.tests(Target.devices(), Variants.backward(problems));
  }

  @TestFactory
  Stream<DynamicTest> paddedAndRaggedSequences() {
    List<Problem> problems = new ArrayList<>();
    for (Blocks blocks : KINDS) {
      Side tokens = ragged(129, 0, 1, 300, 64).withSpare(3);
      problems.add(new Problem(tokens, tokens).causal().size(128).blocks(blocks));
      problems.add(new Problem(tokens, padded(140, 0, 70, 513, 256, 63)).blocks(blocks));
      problems.add(decoding(140, padded(0, 385, 0, 127)).heads(2, 1).blocks(blocks));
      problems.add(new Problem(ragged(0, 0), ragged(70, 0)).blocks(blocks));
      problems.add(new Problem(ragged(70, 0), ragged(0, 0)).blocks(blocks));
    }
    return Rig.tests(Target.devices(), Variants.backward(problems));
  }

  @TestFactory
  Stream<DynamicTest> pagedCaches() {
    List<Problem> problems = new ArrayList<>();
    for (int page : new int[] {1, 16, 48, 128, 512}) {
      for (Blocks blocks : KINDS) {
        Side keys = paged(page, 700, 129, 0, 384);
        int size = SIZES.get((problems.size() / 2 + problems.size() / 6) % 3);
        problems.add(decoding(1, keys).heads(4, 1).size(size).blocks(blocks.heads(Heads.GROUP)));
        problems.add(
            new Problem(ragged(150, 1, 2, 4), keys).causal().heads(2, 1).size(size).blocks(blocks));
      }
    }
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> quantisedCaches() {
    List<Problem> problems = new ArrayList<>();
    for (DataType type : CacheFormat.TYPES) {
      for (Blocks blocks : KINDS) {
        for (int queries : new int[] {1, 140}) {
          int turn = problems.size() / 2;
          problems.add(
              decoding(queries, turn % 2 == 0 ? paged(16, 520, 150) : padded(9, 520, 150))
                  .heads(4, 1)
                  .size(turn / 2 % 2 == 0 ? 128 : 64)
                  .type(sixteenBit(turn / 5))
                  .cache(type, Per.PRESENT.get(turn % 4))
                  .blocks(blocks.heads(queries == 1 ? Heads.GROUP : Heads.EACH)));
        }
      }
    }
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> decodingOverManySplits() {
    List<Problem> problems = new ArrayList<>();
    for (Heads heads : Heads.values()) {
      for (Blocks blocks : List.of(lists(1, 64), mask(1, 192), lists(16, 256), mask(128, 64))) {
        int turn = problems.size();
        Problem problem =
            decoding(turn % 3 * 2 + 1, paged(64, 4097, 130))
                .heads(turn % 2 == 0 ? 8 : 20, 1)
                .blocks(blocks.heads(heads).share(0.2).pattern(ENDS));
        problems.add(turn % 5 == 0 ? problem.batchInvariant() : problem);
      }
    }
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> withOtherOptions() {
    List<UnaryOperator<Problem>> options =
        List.of(
            it -> it.causal().left(150),
            it -> it.left(70).right(130).diagonal(40),
            it -> it.causal().diagonal(-70).sinks(1, -2).statistics(),
            it -> it.causal().chunk(200).scale(-0.1),
            it -> it.softcap(5).alibi().lseGradient(),
            it -> it.bias(Table.NOISE).mask(Table.HOLES),
            it -> it.causal().dropout(0.2).probabilities(Arrangement.PACKED));
    List<Problem> problems = new ArrayList<>();
    for (UnaryOperator<Problem> option : options) {
      for (Blocks blocks : KINDS) {
        for (int queries : new int[] {2, 150}) {
          problems.add(option.apply(dense(1, queries, 420).heads(2, 1)).blocks(blocks.share(0.6)));
        }
      }
    }
    return Rig.tests(Target.devices(), Variants.backward(problems));
  }

  @TestFactory
  Stream<DynamicTest> moreBlocksThanAWordOrAThreadBlockHas() {
    List<Problem> problems = new ArrayList<>();
    for (Blocks blocks : List.of(lists(1, 64), mask(16, 64), lists(64, 64), mask(128, 64))) {
      Blocks ends = blocks.pattern(ENDS);
      problems.add(dense(1, 130, 70 * 64 - 5).heads(1, 1).blocks(ends.share(0.55)).backward());
    }
    // The lists themselves have more than 1,024 entries in the last two.
    int keys = 1100 * 64 + 9;
    for (Blocks blocks : List.of(lists(1, 64).share(0.01), mask(16, 64).share(0.01))) {
      problems.add(dense(1, 33, keys).heads(1, 1).size(32).blocks(blocks.pattern(ENDS)).backward());
    }
    problems.add(dense(1, 1, keys).heads(2, 1).size(32).blocks(lists(1, 64).share(0.97)));
    problems.add(dense(1, 17, keys).heads(1, 1).size(32).blocks(lists(16, 64).share(0.97)));
    // The backward pass walks the blocks of queries.
    problems.add(dense(1, 1100 * 16, 130).heads(1, 1).size(32).blocks(mask(16, 64)).backward());
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> moreTilesThanMultiprocessors() {
    List<Problem> problems = new ArrayList<>();
    for (Blocks blocks : List.of(lists(1, 64), mask(64, 64), lists(128, 128))) {
      problems.add(dense(6, 390, 390).heads(6, 6).causal().blocks(blocks.share(0.3)));
    }
    // Some heads of a group leave a tile of keys unused, while the others still add to it.
    for (boolean deterministic : new boolean[] {false, true}) {
      Problem problem = dense(2, 1100, 1100).heads(16, 4).blocks(mask(128, 128).share(0.2));
      problem.deterministic = deterministic;
      problems.add(problem);
    }
    return Rig.tests(Target.devices(), Variants.backward(problems));
  }
}
