package org.flashattn;

import java.util.Arrays;
import java.util.SplittableRandom;
import org.flashattn.Side.Form;

/**
 * The description of a bias or a mask: a [batch, heads, queries, keys] tensor.
 *
 * @param axes "bhqk", with 1 for an axis of that extent, and 0 for one of that stride
 * @param isFp32 whether a bias is fp32 whatever q's type
 */
record Table(Content content, String axes, Arrangement arrangement, boolean isFp32) {
  static final Table NOISE = new Table(Content.NOISE, "bhqk", Arrangement.ALIGNED_GAPS, false);
  static final Table HOLES = new Table(Content.HOLES, "bhqk", Arrangement.ALIGNED_GAPS, false);
  static final Table FAR_ROWS = new Table(Content.FAR_ROWS, "11qk", Arrangement.PACKED, true);

  /** What the entries are. A mask is false where a bias would be negative infinity. */
  enum Content {
    NOISE,
    /** Hides single keys, whole rows, the first tiles of some rows, and a whole tile. */
    HOLES,
    /** Has -1e9 all along some rows, and at the first keys of some others. */
    FAR_ROWS;

    float draw(SplittableRandom random, int query, int key) {
      boolean struck = isStruck(query) || (query % 5 == 1 && key < 130);
      if (this == FAR_ROWS && struck) {
        return -1e9f;
      }
      if (this == HOLES
          && (struck || (query / 128 == 1 && key / 128 == 1) || random.nextInt(4) == 0)) {
        return Float.NEGATIVE_INFINITY;
      }
      return (float) random.nextDouble(-2, 2);
    }
  }

  /** Whether all of a query's row is hidden, or far. */
  static boolean isStruck(int query) {
    return query % 11 == 3;
  }

  /** The shape without broadcasts. It may exceed the lengths that are on the device. */
  static long[] fullShape(Problem problem) {
    return new long[] {
      problem.batch(), problem.queryHeads, extent(problem.queries), extent(problem.keys)
    };
  }

  Table axes(String axes) {
    return new Table(content, axes, arrangement, isFp32);
  }

  Table arranged(Arrangement arrangement) {
    return new Table(content, axes, arrangement, isFp32);
  }

  Table fp32(boolean isFp32) {
    return new Table(content, axes, arrangement, isFp32);
  }

  /** The full shape, with 1 for the axes that have one of the given marks. */
  long[] shape(Problem problem, String marks) {
    long[] shape = fullShape(problem);
    Arrays.setAll(shape, axis -> marks.indexOf(axes.charAt(axis)) < 0 ? shape[axis] : 1);
    return shape;
  }

  @Override
  public String toString() {
    return "%s [%s] %s%s".formatted(content, axes, arrangement, isFp32 ? " fp32" : "");
  }

  private static int extent(Side side) {
    int longest = Arrays.stream(side.lengths()).max().orElse(0);
    return longest + (side.form() == Form.DENSE ? 0 : side.spare() / 2);
  }
}
