package org.flashattn.sparse;

import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Rule.moba;
import static org.flashattn.fixtures.Rule.shared;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.fixtures.Blocks.Heads;
import org.flashattn.fixtures.OnEveryTarget;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Rule;
import org.flashattn.fixtures.SelectionRig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** The choice of blocks, exact and shared, and attention over what was chosen. */
@Tag("kernels")
class SelectionTest {
  /** A list for each query, for each tile of queries, and for each group of heads. */
  private static final List<Supplier<Rule>> RULES =
      List.of(() -> moba(64, 4), () -> shared(64, 1), () -> shared(64, 2).decoding());

  @TestFactory
  Stream<DynamicTest> everyHeadSize() {
    List<Problem> problems = new ArrayList<>();
    for (Supplier<Rule> rule : RULES) {
      for (int queries : new int[] {1, 140}) {
        problems.addAll(
            Variants.bySize(
                problems.size() / 6,
                () -> dense(1, queries, 900).heads(2, 1).selecting(rule.get())));
      }
    }
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> lengthsAroundAMultipleOfTheBlockSize() {
    List<Problem> problems = new ArrayList<>();
    int[] lengths = {639, 640, 641, 0, 1, 63, 64, 65, 127, 128, 129};
    for (Supplier<Rule> rule : RULES) {
      problems.add(decoding(1, paged(16, lengths)).heads(4, 2).size(32).selecting(rule.get()));
      problems.add(decoding(3, padded(130, lengths)).heads(2, 1).size(32).selecting(rule.get()));
      Side tokens = ragged(383, 384, 385, 0, 1, 64);
      problems.add(new Problem(tokens, tokens).heads(1, 1).size(32).selecting(rule.get()));
    }
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> theLowerNumberWinsATie() {
    List<Problem> problems = new ArrayList<>();
    for (Supplier<Rule> rule : RULES) {
      for (int queries : new int[] {1, 130}) {
        for (int blocks : new int[] {12, 150}) {
          problems.add(tied(decoding(queries, paged(32, blocks * 64 + 1)), rule.get(), 3));
        }
        problems.add(tied(dense(1, queries, 1300), rule.get(), 1).type(DataType.FP32));
      }
    }
    problems.add(tied(dense(1, 20, 100 * 64), moba(64, 65), 5).type(DataType.FP16));
    problems.add(tied(dense(1, 1, 1100 * 64), shared(64, 64).decoding(), 40));
    problems.add(tied(dense(1, 17, 1100 * 64), moba(64, 9), 400));
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> anyNumberOfPicks() {
    List<Problem> problems = new ArrayList<>();
    for (int best : new int[] {0, 1, 7, 8, 9, 16, 17, 32, 33, 64}) {
      int keys = (best * 3 / 2 + 4) * 64;
      problems.add(dense(1, 70, keys).heads(1, 1).size(32).selecting(moba(64, best + 1)));
      problems.add(dense(1, 1, keys).heads(2, 1).size(32).selecting(shared(64, best).decoding()));
    }
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> theFirstAndTheNewestBlocksAreAlwaysTaken() {
    List<Problem> problems = new ArrayList<>();
    for (Supplier<Rule> rule : RULES) {
      for (int[] always : new int[][] {{0, 1}, {3, 1}, {0, 4}, {2, 3}, {1000, 1}, {0, 1000}}) {
        problems.add(
            new Problem(ragged(1, 130, 2), ragged(1000, 900, 150))
                .heads(2, 1)
                .size(32)
                .selecting(rule.get().always(always[0], always[1])));
      }
    }
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> shortSequencesAreDense() {
    List<Problem> problems = new ArrayList<>();
    for (Supplier<Rule> rule : RULES) {
      for (int length : new int[] {768, 769}) {
        Side keys = paged(16, length - 1, length, length + 1, 70);
        for (int queries : new int[] {1, 40}) {
          problems.add(
              decoding(queries, keys)
                  .heads(2, 1)
                  .size(32)
                  .selecting(rule.get().denseBelow(length)));
        }
      }
    }
    return Rig.tests(Target.devices(), problems);
  }

  /** There are so many blocks that the unions leave most out. */
  @TestFactory
  Stream<DynamicTest> listsAreUnionsOverTilesAndHeads() {
    List<Problem> problems = new ArrayList<>();
    problems.add(dense(1, 300, 400 * 64).heads(2, 1).size(32).selecting(shared(64, 1)));
    problems.add(dense(1, 129, 60 * 192).heads(2, 1).size(32).selecting(shared(192, 2)));
    // A GPU unites 8,192 blocks at a time.
    problems.add(dense(1, 9, 9000 * 64).heads(1, 1).size(8).selecting(shared(64, 8)));
    for (Heads heads : Heads.values()) {
      problems.add(dense(1, 20, 4000).heads(4, 2).size(32).selecting(shared(64, 1).heads(heads)));
      problems.add(dense(1, 70, 2000).heads(6, 2).size(32).selecting(moba(64, 3).heads(heads)));
    }
    for (int group : new int[] {1, 3, 8, 20, 40}) {
      problems.add(
          decoding(1, paged(64, 5000, 300))
              .heads(group, 1)
              .size(32)
              .selecting(shared(64, 2).decoding().learned(group % 2 == 0)));
    }
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> theDiagonalGivesThePositionsAndTheScaleHasNoSay() {
    List<Problem> problems = new ArrayList<>();
    for (Supplier<Rule> rule : RULES) {
      for (long diagonal : new long[] {-1L << 40, -130, 0, 333, 600, 1L << 40}) {
        problems.add(
            decoding(150, padded(0, 700, 640))
                .heads(2, 1)
                .size(32)
                .diagonal(diagonal)
                .scale(-0.1)
                .selecting(rule.get()));
      }
      problems.add(dense(1, 500, 330).heads(2, 1).size(32).selecting(rule.get()));
    }
    return Rig.tests(Target.devices(), problems);
  }

  @OnEveryTarget
  void scoresThatAreNaNComeLast(Target target) {
    for (Supplier<Rule> rule : RULES) {
      for (int queries : new int[] {1, 40}) {
        // The second sequence has too few other blocks.
        Problem problem = tied(decoding(queries, padded(0, 1300, 330)), rule.get(), 5);
        problem.edit(
            "NaN in most blocks",
            data ->
                data.k.edit(
                    (k, at, token, head) -> k[at] = token / 64 % 4 < 3 ? Float.NaN : k[at]));
        try (DeviceStream stream = target.open()) {
          SelectionRig selection = new Rig(stream, problem).selection;
          selection.run();
          selection.verify();
        }
      }
    }
  }

  /** Gives q and k the numbers -1, 0 and 1, and each block one of a few keys throughout. */
  private static Problem tied(Problem problem, Rule rule, int keys) {
    return problem
        .heads(2, 1)
        .size(32)
        .selecting(rule.exactScores())
        .edit(
            keys + " different keys",
            data -> {
              for (int i = 0; i < data.q.data.length; i++) {
                data.q.data[i] = (float) Math.signum(Math.rint(data.q.data[i]));
              }
              data.k.edit(
                  (k, at, token, head) -> {
                    int kind = Math.floorMod(scramble(token / rule.block), keys);
                    for (int c = 0; c < data.k.channels; c++) {
                      k[at + c] = (float) (Math.floorMod(scramble(kind * 256 + c), 3) - 1);
                    }
                  });
            });
  }

  private static int scramble(int n) {
    int mixed = (n + 1) * 0x9E3779B9;
    return ((mixed ^ (mixed >>> 15)) * 0x85EBCA6B) >> 13;
  }
}
