package org.flashattn;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import java.util.function.UnaryOperator;

/** Copies of a problem that take different kernels. */
final class Variants {
  private Variants() {}

  /** For each tuned kernel: every built size in both types, plain and with features. */
  static List<Problem> tuned(UnaryOperator<Problem> features, Supplier<Problem> problem) {
    List<Problem> problems = new ArrayList<>();
    for (int size : Problem.BUILT_SIZES) {
      for (DataType type : List.of(FP16, BF16)) {
        problems.add(problem.get().size(size).type(type).tuned());
        problems.add(features.apply(problem.get().size(size).type(type).tuned()));
      }
    }
    return problems;
  }

  /** For the tuned kernel of each built size, with the types in turn, and for the general one. */
  static List<Problem> bySize(int turn, Supplier<Problem> problem) {
    List<Problem> problems = new ArrayList<>();
    for (int size : Problem.BUILT_SIZES) {
      problems.add(problem.get().size(size).type(sixteenBit(turn + problems.size())).tuned());
    }
    problems.add(problem.get().size(12).type(DataType.FP32));
    return problems;
  }

  /** Two of {@link #bySize}'s tuned problems, which change with the turn, and the general one. */
  static List<Problem> some(int turn, Supplier<Problem> problem) {
    List<Problem> all = bySize(turn, problem);
    int sizes = Problem.BUILT_SIZES.size();
    return List.of(all.get(turn % sizes), all.get((turn + 3) % sizes), all.get(sizes));
  }

  /**
   * Asks for the gradients of all, and for those of half to be deterministic, in a pattern that has
   * no period and so follows no other choice that a list makes in turn.
   */
  static List<Problem> backward(List<Problem> problems) {
    for (int n = 0; n < problems.size(); n++) {
      problems.get(n).backward().deterministic |= Integer.bitCount(n) % 2 == 1;
    }
    return problems;
  }

  static DataType sixteenBit(int turn) {
    return turn % 2 == 0 ? BF16 : FP16;
  }
}
