package org.flashattn.samples.check;

import java.util.Arrays;
import java.util.BitSet;
import java.util.stream.IntStream;
import org.flashattn.Tensor;
import org.flashattn.testkit.Rows;
import org.flashattn.testkit.Vectors;

/**
 * Holds a query's choice of blocks against the definition.
 *
 * @param shape the layer's sizes
 * @param q its queries
 * @param store its keys
 * @param summaries the mean key of each block, as the library made them
 * @param blockSize the keys in a block
 * @param picks how many blocks before its own a query picks
 */
public record SelectionCheck(
    Shape shape, Tensor q, KeyStore store, Tensor summaries, int blockSize, int picks) {
  /** Scores count as tied within this share of their usual size, as summaries may be rounded. */
  private static final double TIE = 0.02;

  /** Throws unless a query keeps its own block and its picks, and the newest summary is right. */
  public void check(Place place, BitSet keptBlocks) {
    int own = place.position() / blockSize;
    requireKept(place, keptBlocks, own);
    if (own == 0) {
      return;
    }
    Tensor ofHead = summaries.select(2, shape.keyHeadOf(place.head()));
    Tensor rows = ofHead.reshape(ofHead.size(0) * ofHead.size(1), shape.headSize());
    checkSummary(place, own - 1, rows.select(0, summaryRow(place, own - 1)));

    double[] query = Vectors.widen(place.in(q, shape).toFloatArray());
    Rows all = Rows.packed(rows.toFloatArray(), query.length);
    double[] scores = new double[own];
    Arrays.setAll(scores, block -> Vectors.dot(query, all.get(summaryRow(place, block))));
    double[] sorted = Arrays.stream(scores).sorted().toArray();
    double bestLeftOut = own > picks ? sorted[own - picks - 1] : Double.NEGATIVE_INFINITY;
    double margin = TIE * Math.sqrt(Vectors.dot(query, query) / blockSize);
    IntStream.range(0, own)
        .filter(block -> scores[block] > bestLeftOut + margin)
        .forEach(block -> requireKept(place, keptBlocks, block));
  }

  private void checkSummary(Place place, int block, Tensor actual) {
    BitSet tokens = new BitSet();
    tokens.set(block * blockSize, (block + 1) * blockSize);
    Rows keys = store.keys(place.sequence(), shape.keyHeadOf(place.head()), tokens);
    double[] mean = new double[shape.headSize()];
    tokens.stream()
        .mapToObj(keys::get)
        .forEach(key -> Arrays.setAll(mean, c -> mean[c] + key[c] / blockSize));
    Tolerance.check("the summary of block " + block + " for " + place, actual, mean);
  }

  /** A summary lies where its block's last key does. */
  private int summaryRow(Place place, int block) {
    int slot = store.slotOf(place.sequence(), (block + 1) * blockSize - 1);
    int pageSize = store.pageSize();
    return slot / pageSize * (int) summaries.size(1) + slot % pageSize / blockSize;
  }

  private static void requireKept(Place place, BitSet keptBlocks, int block) {
    if (!keptBlocks.get(block)) {
      throw new IllegalStateException("wrong result: " + place + " lacks block " + block);
    }
  }
}
