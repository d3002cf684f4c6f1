package org.flashattn;

import java.util.Arrays;
import java.util.BitSet;
import java.util.SplittableRandom;
import java.util.stream.IntStream;
import org.flashattn.Workload.Input;

/** A problem's seeded indices. */
final class IndexData {
  /** All are skipped alike, and exact as floats. */
  private static final int[] NEGATIVE = {-1, -1, -2, -65, Integer.MIN_VALUE};

  private final Problem problem;
  private final Indices indices;

  /** By sequence and query, with keys counted from the sequence's first. */
  private final int[][][] lists;

  IndexData(Problem problem, SplittableRandom random) {
    this.problem = problem;
    indices = problem.indices;
    lists = new int[problem.batch()][][];
    int number = 0;
    for (int b = 0; b < lists.length; b++) {
      lists[b] = new int[problem.queries.lengths()[b]][];
      for (int query = 0; query < lists[b].length; query++) {
        lists[b][query] = draw(number++, problem.keys.lengths()[b], random);
      }
    }
  }

  /** How often a query lists each key of its sequence. */
  int[] counts(int sequence, int query) {
    int[] counts = new int[problem.keys.lengths()[sequence]];
    Arrays.stream(lists[sequence][query]).filter(key -> key >= 0).forEach(key -> counts[key]++);
    return counts;
  }

  /** The share of the keys that a list can hold. */
  double density() {
    double keys = Arrays.stream(problem.keys.lengths()).average().orElse(0);
    return keys > indices.entries() ? indices.entries() / keys : 1;
  }

  /** Fills the keys or values that no query lists with NaN. */
  void spoilUnlisted(Input cache) {
    for (int b = 0; b < lists.length; b++) {
      BitSet listed = new BitSet();
      Arrays.stream(lists[b]).flatMapToInt(Arrays::stream).filter(k -> k >= 0).forEach(listed::set);
      for (int key = 0; key < cache.lengths[b]; key++) {
        if (!listed.get(key)) {
          Arrays.fill(cache.data, cache.at(b, key, 0), cache.at(b, key, cache.heads), Float.NaN);
        }
      }
    }
  }

  /** The lists of tokens outside all sequences are full of bad entries. Paging may be null. */
  Tensor upload(DeviceStream stream, Paging paging) {
    int entries = indices.entries();
    long[] shape = problem.queries.shape(1, entries);
    int[] starts = problem.queries.starts();
    float[] all = new float[(int) (shape[0] * shape[1]) * entries];
    Arrays.fill(all, (float) Integer.MAX_VALUE);
    for (int b = 0; b < lists.length; b++) {
      for (int query = 0; query < lists[b].length; query++) {
        for (int n = 0; n < entries; n++) {
          int key = lists[b][query][n];
          int entry = key < 0 || paging == null ? key : paging.slot(b, key);
          all[(starts[b] + query) * entries + n] = (float) entry;
        }
      }
    }
    Placed placed = new Placed(stream, DataType.INT32, shape, indices.arrangement());
    return placed.fill(all).view(problem.queries.isRagged()).select(-2, 0);
  }

  private int[] draw(int number, int keys, SplittableRandom random) {
    int[] list = new int[indices.entries()];
    int[] unused = IntStream.range(0, keys).toArray();
    int left = keys;
    int single = random.nextInt(Math.max(list.length, 1));
    for (int n = 0; n < list.length; n++) {
      boolean holdsKey =
          switch (indices.pattern()) {
            case FULL, REPEATED -> true;
            case SCATTERED -> random.nextInt(3) > 0;
            case GAPS -> (n / Indices.STEP + number) % 3 == 1;
            case SOME_EMPTY -> number % 4 != 1;
            case SINGLE -> n == single;
          };
      if (!holdsKey || left == 0) {
        list[n] = NEGATIVE[random.nextInt(NEGATIVE.length)];
        continue;
      }
      int pick = random.nextInt(left);
      list[n] = unused[pick];
      if (indices.pattern() != Indices.Pattern.REPEATED) {
        unused[pick] = unused[--left];
      }
    }
    return list;
  }
}
