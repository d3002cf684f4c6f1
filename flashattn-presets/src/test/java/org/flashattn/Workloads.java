package org.flashattn;

import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ForkJoinTask;

/** Draws and solves a list's problems on spare cores, a little ahead of the tests that use them. */
final class Workloads {
  private static final int AHEAD = Math.min(Runtime.getRuntime().availableProcessors(), 8);

  private final List<Problem> problems;
  private final Map<Integer, ForkJoinTask<Workload>> started = new HashMap<>();

  Workloads(List<Problem> problems) {
    this.problems = problems;
  }

  /** Lets go of the workloads before this one. */
  Workload get(int number) {
    started.keySet().removeIf(earlier -> earlier < number);
    for (int n = number; n < Math.min(number + AHEAD, problems.size()); n++) {
      Problem problem = problems.get(n);
      started.computeIfAbsent(n, unused -> ForkJoinTask.adapt(() -> solved(problem)).fork());
    }
    return started.get(number).join();
  }

  private static Workload solved(Problem problem) {
    Workload workload = new Workload(problem);
    if (problem.rule != null) {
      // Its references wait for the choice.
      return workload;
    }
    workload.reference();
    if (problem.hasBackward) {
      workload.gradients();
    }
    return workload;
  }
}
