package org.flashattn;

import java.util.Arrays;
import java.util.SplittableRandom;
import org.flashattn.Side.Form;

/**
 * The description of a bias or a mask: a [batch, heads, queries, keys] tensor.
 *
 * @param axes "bhqk", with 1 for an axis of that extent, and 0 for one of that stride
 * @param isFp32 whether a bias is fp32 whatever q's type
 * @param far what stands at the struck entries of {@link Content#FAR_ROWS}
 */
record Table(Content content, String axes, Arrangement arrangement, boolean isFp32, float far) {
  static final Table NOISE = new Table(Content.NOISE, "bhqk", Arrangement.ALIGNED_GAPS, false, 0);
  static final Table HOLES = new Table(Content.HOLES, "bhqk", Arrangement.ALIGNED_GAPS, false, 0);

  /** What the entries are. A mask is false where a bias would be negative infinity. */
  enum Content {
    NOISE,
    /** Hides single keys, whole rows, the first tiles of some rows, and a whole tile. */
    HOLES,
    /** Has one large number all along some rows, and at the first keys of some others. */
    FAR_ROWS
  }

  /** An fp32 bias with that number, as a left-padded batch has it. */
  static Table farRows(float far) {
    return new Table(Content.FAR_ROWS, "11qk", Arrangement.PACKED, true, far);
  }

  /** Whether an entry is among those that are hidden, or far, in long runs. */
  static boolean isStruck(int query, int key) {
    return query % 11 == 3 || (query % 5 == 1 && key < 130);
  }

  float draw(SplittableRandom random, int query, int key) {
    boolean struck = isStruck(query, key);
    if (content == Content.FAR_ROWS && struck) {
      return far;
    }
    if (content == Content.HOLES
        && (struck || (query / 128 == 1 && key / 128 == 1) || random.nextInt(4) == 0)) {
      return Float.NEGATIVE_INFINITY;
    }
    return (float) random.nextDouble(-2, 2);
  }

  /** The shape without broadcasts. It may exceed the lengths that are on the device. */
  static long[] fullShape(Problem problem) {
    return new long[] {
      problem.batch(), problem.queryHeads, extent(problem.queries), extent(problem.keys)
    };
  }

  Table axes(String axes) {
    return new Table(content, axes, arrangement, isFp32, far);
  }

  Table arranged(Arrangement arrangement) {
    return new Table(content, axes, arrangement, isFp32, far);
  }

  Table fp32(boolean isFp32) {
    return new Table(content, axes, arrangement, isFp32, far);
  }

  /** The full shape, with 1 for the axes that have one of the given marks. */
  long[] shape(Problem problem, String marks) {
    long[] shape = fullShape(problem);
    Arrays.setAll(shape, axis -> marks.indexOf(axes.charAt(axis)) < 0 ? shape[axis] : 1);
    return shape;
  }

  @Override
  public String toString() {
    String name = content == Content.FAR_ROWS ? content + " of " + far : content.toString();
    return "%s [%s] %s%s".formatted(name, axes, arrangement, isFp32 ? " fp32" : "");
  }

  private static int extent(Side side) {
    int longest = Arrays.stream(side.lengths()).max().orElse(0);
    return longest + (side.form() == Form.DENSE ? 0 : side.spare() / 2);
  }
}
