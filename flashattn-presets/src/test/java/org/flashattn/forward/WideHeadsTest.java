package org.flashattn.forward;

import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.INT8;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Head sizes over 256, which have kernels of their own on NVIDIA GPUs. */
@Tag("kernels")
class WideHeadsTest {
  private static final int[][] SIZES = {{264, 264}, {512, 512}, {576, 512}, {128, 384}, {576, 576}};

  private static final List<UnaryOperator<Problem>> OPTIONS =
      List.of(
          problem -> problem.causal(false).left(20).right(70),
          problem -> problem.softcap(5).sinks(1, -2),
          problem -> problem.chunk(48).scale(-0.05),
          problem -> problem.diagonal(-30).statistics(),
          problem -> problem.batchInvariant().probabilities(Arrangement.PACKED));

  private final List<Problem> problems = new ArrayList<>();

  /** A ragged batch without a cache takes the kernel for prompts at any length. */
  @TestFactory
  Stream<DynamicTest> promptsAndTheirGradients() {
    inEverySize(
        () ->
            new Problem(ragged(129, 0, 64, 1).withSpare(2), ragged(200, 3, 0, 65))
                .heads(2, 1)
                .causal()
                .backward());
    inEverySize(() -> new Problem(padded(3, 70, 0), padded(130, 140, 9)).backward().lseGradient());
    withEveryOption(() -> new Problem(ragged(193), ragged(270)).heads(2, 1).causal().backward());
    return tests();
  }

  @TestFactory
  Stream<DynamicTest> decodingWithSplitKeys() {
    inEverySize(() -> decoding(1, paged(16, 700, 0, 9)).heads(8, 2));
    withEveryOption(() -> decoding(2, padded(5, 1100, 17)).heads(7, 1));
    problems.add(decoding(1, paged(1, 300, 9)).heads(80, 1).size(512).thinning(7));
    problems.add(decoding(1, paged(24, 300, 9)).heads(4, 2).latent(320, 256));
    return tests();
  }

  /** Its sequences take the kernels for decoding, for chunks and for prompts. */
  @TestFactory
  Stream<DynamicTest> aMixedBatchOverPages() {
    for (int page : new int[] {1, 16, 24, 256}) {
      problems.add(
          new Problem(ragged(1, 9, 140), paged(page, 300, 70, 150))
              .heads(32, 2)
              .size(512)
              .causal()
              .thinning(61));
    }
    return tests();
  }

  @TestFactory
  Stream<DynamicTest> quantisedCaches() {
    for (DataType type : List.of(E4M3, INT8)) {
      for (Per scales : Per.PRESENT) {
        problems.add(
            decoding(3, paged(16, 300, 9)).heads(6, 2).sizes(512, 272).cache(type, scales));
      }
    }
    for (DataType type : CacheFormat.TYPES) {
      problems.add(
          new Problem(ragged(1, 70), paged(16, 140, 90)).causal().size(512).cache(type, Per.TOKEN));
    }
    problems.add(decoding(1, paged(16, 140)).size(576).cache(E4M3, Per.HEAD));
    return tests();
  }

  /** Every head's queries take a whole block, so many heads make the rounds short. */
  @TestFactory
  Stream<DynamicTest> gradientsOverSeveralRounds() {
    problems.add(dense(1, 1, 1200).heads(1024, 1).sizes(264, 8).backward().deterministic());
    return tests();
  }

  private void inEverySize(Supplier<Problem> problem) {
    for (int[] sizes : SIZES) {
      problems.add(problem.get().sizes(sizes[0], sizes[1]));
    }
  }

  private void withEveryOption(Supplier<Problem> problem) {
    OPTIONS.forEach(option -> problems.add(option.apply(problem.get().size(512))));
  }

  private Stream<DynamicTest> tests() {
    for (int n = 0; n < problems.size(); n++) {
      problems.get(n).type(Variants.sixteenBit(n)).tuned();
    }
    return Rig.tests(Target.withoutRocm(), problems);
  }
}
