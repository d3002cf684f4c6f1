package org.flashattn.sparse;

import static org.flashattn.fixtures.Blocks.shortLists;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.Blocks;
import org.flashattn.fixtures.Blocks.Heads;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Single queries that keep few blocks, which a GPU regroups by block instead of walking. */
@Tag("kernels")
class ShortListsTest {
  @TestFactory
  Stream<DynamicTest> everyHeadSizeAndBlockSize() {
    List<Problem> problems = new ArrayList<>();
    for (int size : new int[] {32, 40, 64, 128, 192, 256}) {
      for (int block : new int[] {64, size > 64 ? 128 : 192}) {
        int turn = problems.size();
        problems.add(
            dense(1, 150, 8 * block - 9)
                .heads(2, 1)
                .size(size)
                .type(Variants.sixteenBit(turn + turn / 2))
                .causal(turn % 3 == 0)
                .blocks(shortLists(block)));
      }
    }
    return withGradients(problems);
  }

  @TestFactory
  Stream<DynamicTest> everyLayout() {
    List<Problem> problems = new ArrayList<>();
    Side tokens = ragged(129, 0, 1, 520, 64).withSpare(3);
    for (Heads heads : Heads.values()) {
      Blocks blocks = shortLists(64).heads(heads);
      problems.add(dense(2, 70, 800).heads(6, 2).blocks(blocks.broadcast(heads != Heads.ALL)));
      problems.add(new Problem(tokens, tokens).causal().heads(2, 1).blocks(blocks));
      problems.add(new Problem(tokens, padded(140, 0, 70, 513, 700, 63)).blocks(blocks));
    }
    for (Arrangement odd : List.of(Arrangement.HEADS_FIRST, Arrangement.ALIGNED_GAPS)) {
      problems.add(
          dense(2, 70, 520)
              .arranged(odd, odd, odd, odd)
              .gradientsArranged(odd, odd, odd, odd)
              .blocks(shortLists(64).arranged(odd)));
    }
    return withGradients(problems);
  }

  @TestFactory
  Stream<DynamicTest> overPages() {
    List<Problem> problems = new ArrayList<>();
    for (int page : new int[] {1, 16, 48, 256}) {
      Side keys = paged(page, 1000, 129, 0, 640);
      problems.add(decoding(40, keys).heads(2, 1).left(500).blocks(shortLists(64)));
      problems.add(
          new Problem(ragged(150, 1, 20, 4), keys).causal().heads(4, 2).blocks(shortLists(128)));
    }
    problems.add(decoding(140, paged(16, 300, 70)).batchInvariant().blocks(Blocks.lists(1, 64)));
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> withBandsSinksAndStatistics() {
    return withGradients(
        Stream.of(
                dense(1, 300, 800).causal().left(250),
                dense(1, 300, 800).left(270).right(130).diagonal(240),
                dense(1, 600, 800).causal().diagonal(-70).sinks(1, -2).statistics(),
                dense(1, 300, 800).causal().chunk(300).scale(-0.1),
                dense(1, 300, 800).lseGradient().statistics())
            .map(problem -> problem.heads(2, 1).blocks(shortLists(64)))
            .toList());
  }

  /** The first has more queries for a block, and the second more entries, than a GPU's batch. */
  @TestFactory
  Stream<DynamicTest> crowdedBlocksAndLongLists() {
    return withGradients(
        List.of(
            dense(1, 2500, 256).heads(4, 1).size(32).blocks(shortLists(64).share(1)),
            dense(1, 40, 160 * 64).heads(1, 1).size(32).blocks(shortLists(64).share(0.3))));
  }

  /** Not deterministic ones, for which the blocks are walked. */
  private static Stream<DynamicTest> withGradients(List<Problem> problems) {
    problems.forEach(Problem::backward);
    return Rig.tests(Target.devices(), problems);
  }
}
