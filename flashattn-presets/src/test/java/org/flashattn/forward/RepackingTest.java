package org.flashattn.forward;

import static org.flashattn.fixtures.Arrangement.EVERY_OTHER_CHANNEL;
import static org.flashattn.fixtures.Arrangement.GAPS_OF_4;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Arrangement.SHIFTED_8_BYTES;
import static org.flashattn.fixtures.Arrangement.SHIFTED_ONE_ELEMENT;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Drafts;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Sizes and layouts that NVIDIA's tuned kernels take only through copies in the workspace. */
@Tag("kernels")
class RepackingTest {
  private final List<Problem> problems = new ArrayList<>();

  @TestFactory
  Stream<DynamicTest> oddHeadSizes() {
    for (int[] sizes : new int[][] {{1, 1}, {100, 100}, {64, 7}, {33, 64}, {300, 571}}) {
      problems.add(
          new Problem(ragged(70, 0, 9).withSpare(2), ragged(140, 3, 0).withSpare(1))
              .sizes(sizes[0], sizes[1]));
      problems.add(new Problem(padded(3, 70, 0), padded(5, 140, 9)).sizes(sizes[0], sizes[1]));
    }
    problems.add(dense(2, 70, 140).size(20).featured().lseGradient().probabilities(PACKED));
    problems.forEach(problem -> problem.heads(4, 2).causal().backward());
    return tests();
  }

  @TestFactory
  Stream<DynamicTest> oddLayouts() {
    for (Arrangement odd :
        List.of(GAPS_OF_4, EVERY_OTHER_CHANNEL, SHIFTED_ONE_ELEMENT, SHIFTED_8_BYTES)) {
      problems.add(
          dense(2, 70, 90)
              .arranged(odd, PACKED, odd, PACKED)
              .backward()
              .gradientsArranged(odd, PACKED, odd, PACKED));
      problems.add(
          dense(2, 70, 90)
              .arranged(PACKED, odd, PACKED, odd)
              .backward()
              .gradientsArranged(PACKED, odd, PACKED, odd));
    }
    return tests();
  }

  @TestFactory
  Stream<DynamicTest> caches() {
    for (int page : new int[] {1, 16, 24}) {
      problems.add(new Problem(ragged(1, 70, 0), paged(page, 300, 90, 9)).causal().sizes(100, 64));
    }
    problems.add(decoding(1, padded(7, 300, 0, 9)).heads(8, 2).size(100).left(40));
    problems.add(decoding(1, paged(16, 300, 9)).heads(4, 2).latent(100, 50));
    problems.add(decoding(7, paged(16, 300, 290)).size(20).drafts(Drafts.BUSHY).sharing(8));
    problems.add(
        decoding(1, paged(16, 300, 9))
            .cache(DataType.INT8, Per.HEAD)
            .arranged(GAPS_OF_4, PACKED, PACKED, SHIFTED_ONE_ELEMENT));
    return tests();
  }

  private Stream<DynamicTest> tests() {
    for (int n = 0; n < problems.size(); n++) {
      problems.get(n).type(Variants.sixteenBit(Integer.bitCount(n))).tuned();
    }
    return Rig.tests(Target.withoutRocm(), problems);
  }
}
