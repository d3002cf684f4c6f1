package org.flashattn;

import java.util.BitSet;
import java.util.List;
import java.util.Optional;
import java.util.StringJoiner;

/** Gathers a tensor's wrong elements, to say how far off they are and over which indices. */
final class Mismatches {
  private static final int MOST_RANGES = 8;

  private final String name;
  private final List<String> axes;
  private final List<BitSet> indices;
  private long count;
  private String first;
  private String worst;
  private double worstExcess;

  Mismatches(String name, String... axes) {
    this.name = name;
    this.axes = List.of(axes);
    indices = this.axes.stream().map(axis -> new BitSet()).toList();
  }

  static boolean isOff(double actual, double expected, double bound) {
    return actual != expected && !(Math.abs(actual - expected) <= bound);
  }

  void add(float actual, double expected, double bound, int... at) {
    double excess = Math.abs(actual - expected) / bound;
    if (count == 0 || excess > worstExcess) {
      worst = describe(actual, "%.6g within %.2g".formatted(expected, bound), at);
      worstExcess = excess;
    }
    record(at);
  }

  void addNonNumber(float actual, int... at) {
    if (count == 0) {
      worst = describe(actual, "a number", at);
    }
    record(at);
  }

  /** Nothing if no element is wrong. */
  Optional<String> report() {
    if (count == 0) {
      return Optional.empty();
    }
    StringJoiner where = new StringJoiner("; ");
    for (int axis = 0; axis < axes.size(); axis++) {
      where.add(axes.get(axis) + " " + ranges(indices.get(axis)));
    }
    String beside = worst.equals(first) ? "" : ". The worst, " + worst;
    return Optional.of("%s %s%s. %s are off, over %s".formatted(name, first, beside, count, where));
  }

  /** The context begins the failure's message. */
  void requireNone(String context) {
    report()
        .ifPresent(
            report -> {
              throw new AssertionError(context + ": " + report);
            });
  }

  private void record(int[] at) {
    first = count++ == 0 ? worst : first;
    for (int axis = 0; axis < at.length; axis++) {
      indices.get(axis).set(at[axis]);
    }
  }

  private String describe(float actual, String expected, int[] at) {
    StringJoiner place = new StringJoiner(", ");
    for (int axis = 0; axis < at.length; axis++) {
      place.add(axes.get(axis) + " " + at[axis]);
    }
    return "at %s is %s; expected %s"
        .formatted(place, actual == Placed.POISON ? "unwritten" : actual, expected);
  }

  private static String ranges(BitSet set) {
    StringJoiner text = new StringJoiner(",");
    int from = set.nextSetBit(0);
    for (int n = 0; from >= 0 && n < MOST_RANGES; n++) {
      int end = set.nextClearBit(from);
      text.add(end == from + 1 ? String.valueOf(from) : from + "-" + (end - 1));
      from = set.nextSetBit(end);
    }
    return text + (from < 0 ? "" : " and more up to " + (set.length() - 1));
  }
}
