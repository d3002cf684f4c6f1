package org.flashattn.testkit;

import static java.lang.Double.NEGATIVE_INFINITY;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;

import java.util.stream.IntStream;
import org.assertj.core.data.Offset;
import org.junit.jupiter.api.Test;

/** Rows that are small enough to work out on paper. */
class ForwardTest {
  private static final Offset<Double> EXACT = within(1e-12);
  private static final double[] ONE = {1};

  @Test
  void theOutputIsAWeightedMean() {
    Rows keys = Rows.packed(new float[] {0, 1}, 1);
    AttentionRow row = new Query(ONE, keys, KeyRange.all(2)).scale(Math.log(3)).attend();
    VectorSum out = row.output(Rows.packed(new float[] {-4, 8}, 1));
    assertThat(out.value()[0]).isCloseTo(5, EXACT);
    assertThat(out.magnitude()[0]).isCloseTo(7, EXACT);
    assertThat(row.softmax().lse()).isCloseTo(Math.log(4), EXACT);
    assertThat(row.softmax().max()).isCloseTo(Math.log(3), EXACT);
    assertThat(row.softmax().sum()).isCloseTo(4.0 / 3, EXACT);
  }

  @Test
  void theSoftcapComesBeforeTheBiasAndAlibi() {
    Rows keys = Rows.computed(1, key -> new double[] {1e6});
    Query query = new Query(ONE, keys, new KeyRange(3, 4)).softcap(2).bias(key -> 10 * key);
    assertThat(query.alibi(0.5, 7).attend().softmax().lse()).isCloseTo(2 + 30 - 2, EXACT);
  }

  @Test
  void aDraftStandsAtItsDepthAndSeesItsAncestors() {
    DraftTree tree = new DraftTree(new int[] {-1, 0, 0, 1, 2}, 8);
    assertThat(IntStream.range(0, 8).map(tree::keyPosition))
        .containsExactly(0, 1, 2, 3, 4, 4, 5, 5);
    assertThat(IntStream.range(0, 8).filter(key -> tree.sees(Window.CAUSAL, 4, key)))
        .containsExactly(0, 1, 2, 3, 5, 7);
    assertThat(IntStream.range(0, 8).filter(key -> tree.sees(new Window(3, 0, 0), 4, key)))
        .containsExactly(2, 3, 5, 7);
    Query query = new Query(ONE, Rows.packed(new float[8], 1), new KeyRange(5, 6));
    query.alibi(0.5, tree.queryPosition(4)).keyPositions(tree::keyPosition);
    assertThat(query.attend().softmax().lse()).isCloseTo(-0.5, EXACT);
  }

  @Test
  void hiddenKeysMayHoldNan() {
    Rows rows = Rows.packed(new float[] {Float.NaN, Float.NaN, 3, Float.NaN}, 1);
    Query query = new Query(ONE, rows, new KeyRange(1, 4)).mask(key -> key != 1);
    AttentionRow row = query.bias(key -> key == 3 ? NEGATIVE_INFINITY : 0).attend();
    assertThat(row.output(rows).value()).containsExactly(3);
    assertThat(row.backward(rows, new double[] {3}, ONE, 0).dq().value()).containsExactly(0);
  }

  @Test
  void aRowThatSeesNothingLeavesAllToItsSink() {
    double[] hidden = {NEGATIVE_INFINITY};
    assertThat(RowSoftmax.of(hidden).probabilities()).containsExactly(0);
    assertThat(RowSoftmax.of(hidden).lse()).isEqualTo(NEGATIVE_INFINITY);
    assertThat(RowSoftmax.of(hidden, 2).lse()).isEqualTo(2);
    assertThat(RowSoftmax.of(hidden, 2).sinkProbability()).isEqualTo(1);
  }

  @Test
  void aKnownLseGivesAPartOfTheRow() {
    Rows keys = Rows.packed(new float[] {1, 2, 3}, 1);
    AttentionRow whole = new Query(ONE, keys, KeyRange.all(3)).attend();
    AttentionRow part = new Query(ONE, keys, new KeyRange(1, 2)).attendGiven(whole.softmax().lse());
    assertThat(part.probability(1)).isCloseTo(whole.probability(1), EXACT);
  }

  @Test
  void windowsAndChunksIntersect() {
    assertThat(Window.FULL.keysSeenFrom(-5, 20)).isEqualTo(KeyRange.all(20));
    assertThat(Window.CAUSAL.keysSeenFrom(-1, 20).size()).isZero();
    assertThat(new Window(3, Long.MAX_VALUE, 0).keysSeenFrom(9, 20)).isEqualTo(new KeyRange(6, 20));
    assertThat(new Window(3, 2, 8).keysSeenFrom(9, 20)).isEqualTo(new KeyRange(8, 12));
    assertThat(new Window(3, 2, 8).keysSeenFrom(15, 20)).isEqualTo(new KeyRange(12, 16));
  }
}
