package org.flashattn.samples.layer;

import java.util.Arrays;
import java.util.BitSet;
import java.util.List;
import java.util.SplittableRandom;
import java.util.stream.IntStream;
import org.flashattn.Tensor;
import org.flashattn.samples.layer.BlockSource.Query;

/** Holds a few queries' choice of blocks, and their output, against the definitions in fp64. */
final class BlockCheck {
  /** Scores count as tied within this share of their usual size, as summaries may be rounded. */
  private static final double TIE = 0.02;

  private final BlockSource source;
  private final int blockSize;

  BlockCheck(BlockSource source, int blockSize) {
    this.source = source;
    this.blockSize = blockSize;
  }

  /** Returns the batch's last query, and two at random. */
  List<Query> sample() {
    int sequences = source.shape().lengths().size();
    int heads = source.shape().queryHeads();
    int rows = (int) source.q().size(1);
    SplittableRandom random = new SplittableRandom(1);
    return List.of(
        new Query(sequences - 1, heads - 1, rows - 1),
        new Query(0, 0, random.nextInt(rows)),
        new Query(random.nextInt(sequences), random.nextInt(heads), random.nextInt(rows)));
  }

  /** Returns the relative error of a query's output over the kept blocks, or throws. */
  double output(Query query, BitSet kept) {
    float[] q = query.in(source.q()).toFloatArray();
    int end = source.shape().mask().endKey(source.position(query), source.length());
    BitSet seen = tokensOf(kept.stream()).get(0, end);
    float[] keys = source.keys().read(query.sequence(), source.keyHead(query), seen);
    float[] values = source.values().read(query.sequence(), source.keyHead(query), seen);
    double[] mean = new double[q.length];
    double sum = 0;
    for (int at = 0; at < keys.length; at += q.length) {
      // Random normal scores are far from overflowing in fp64.
      double weight = Math.exp(dot(q, keys, at) / Math.sqrt(q.length));
      sum += weight;
      for (int d = 0; d < q.length; d++) {
        mean[d] += weight * values[at + d];
      }
    }
    for (int d = 0; d < q.length; d++) {
      mean[d] /= sum;
    }
    return Tolerance.check(query.toString(), query.in(source.out()), mean, 0);
  }

  /** Throws unless a query keeps its own block and its picks, and the newest summary is right. */
  void choice(Query query, BitSet kept, Tensor summaries, int picks) {
    int own = source.position(query) / blockSize;
    requireKept(query, kept, own);
    if (own == 0) {
      return;
    }
    Tensor ofHead = summaries.select(2, source.keyHead(query));
    float[] q = query.in(source.q()).toFloatArray();
    Tensor rows = ofHead.reshape(ofHead.size(0) * ofHead.size(1), q.length);
    summary(query, own - 1, rows.select(0, summaryRow(query, own - 1)));

    float[] all = rows.toFloatArray();
    double[] scores =
        IntStream.range(0, own)
            .mapToDouble(b -> dot(q, all, summaryRow(query, b) * q.length))
            .toArray();
    double[] sorted = Arrays.stream(scores).sorted().toArray();
    double bestLeftOut = own > picks ? sorted[own - picks - 1] : Double.NEGATIVE_INFINITY;
    double margin = TIE * Math.sqrt(dot(q, q, 0) / blockSize);
    IntStream.range(0, own)
        .filter(block -> scores[block] > bestLeftOut + margin)
        .forEach(block -> requireKept(query, kept, block));
  }

  private void summary(Query query, int block, Tensor actual) {
    float[] keys =
        source.keys().read(query.sequence(), source.keyHead(query), tokensOf(IntStream.of(block)));
    double[] mean = new double[keys.length / blockSize];
    for (int i = 0; i < keys.length; i++) {
      mean[i % mean.length] += (double) keys[i] / blockSize;
    }
    Tolerance.check("the summary of block " + block + " for " + query, actual, mean, 0);
  }

  private BitSet tokensOf(IntStream blocks) {
    BitSet tokens = new BitSet();
    blocks.forEach(block -> tokens.set(block * blockSize, (block + 1) * blockSize));
    return tokens;
  }

  /** A summary lies where its block's last key does. */
  private int summaryRow(Query query, int block) {
    int last = (block + 1) * blockSize - 1;
    int perPage = (source.pageSize() + blockSize - 1) / blockSize;
    return source.pageOf().applyAsInt(query.sequence(), last) * perPage
        + last % source.pageSize() / blockSize;
  }

  private static void requireKept(Query query, BitSet kept, int block) {
    if (!kept.get(block)) {
      throw new IllegalStateException("wrong result: " + query + " lacks block " + block);
    }
  }

  private static double dot(float[] query, float[] rows, int at) {
    double dot = 0;
    for (int d = 0; d < query.length; d++) {
      dot += (double) query[d] * rows[at + d];
    }
    return dot;
  }
}
