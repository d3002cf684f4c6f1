package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.flashattn.Problem.Form;
import org.junit.jupiter.api.DynamicTest;

/** A workload on a stream: guarded inputs, poisoned outputs, and the call prepared on them. */
final class Rig {
  final Tensor q;
  final Tensor k;
  final Tensor v;

  /** Null unless the queries are ragged. */
  final Tensor queryOffsets;

  /** The keys' offsets or lengths; null if they are dense. */
  final Tensor keyExtents;

  final AttentionInputs inputs;
  final AttentionResult result;
  final PreparedCall call;

  private final Workload workload;
  private final Problem problem;
  private final DeviceStream stream;
  private final Placed out;
  private final Placed lse;

  Rig(DeviceStream stream, Problem problem) {
    this(stream, new Workload(problem));
  }

  Rig(DeviceStream stream, Workload workload) {
    this.stream = stream;
    this.workload = workload;
    problem = workload.problem;
    boolean raggedQueries = problem.queries.isRagged();
    q = place(workload.q, 0).view(raggedQueries);
    k = place(workload.k, 1).view(problem.keys.isRagged());
    v = place(workload.v, 2).view(problem.keys.isRagged());
    queryOffsets = raggedQueries ? ints(stream, workload.q.starts) : null;
    keyExtents =
        problem.keys.form() == Form.DENSE
            ? null
            : ints(stream, problem.keys.isRagged() ? workload.k.starts : problem.keys.lengths());
    inputs = withLengths(AttentionInputs.of(q, k, v));

    out = placeOutput(problem.type, problem.valueSize);
    lse = placeOutput(DataType.FP32, 1);
    result =
        problem.hasLse
            ? AttentionResult.of(out.view(raggedQueries), lse.view(raggedQueries).select(-1, 0))
            : AttentionResult.of(out.view(raggedQueries));
    poison();
    call = problem.attention().prepare(stream, inputs, result);
  }

  /** A test for each problem on each target. A problem's targets share its data and reference. */
  static Stream<DynamicTest> tests(List<Target> targets, List<Problem> problems) {
    Workload[] latest = {null};
    List<DynamicTest> tests = new ArrayList<>();
    for (Problem problem : problems) {
      Supplier<Workload> workload =
          () -> {
            if (latest[0] == null || latest[0].problem != problem) {
              latest[0] = new Workload(problem);
            }
            return latest[0];
          };
      for (Target target : targets) {
        tests.add(
            DynamicTest.dynamicTest(problem + " on " + target, () -> test(target, workload.get())));
      }
    }
    return tests.stream();
  }

  private static void test(Target target, Workload workload) {
    try (DeviceStream stream = target.open()) {
      new Rig(stream, workload).runAndVerify();
    } catch (RuntimeException e) {
      throw new AssertionError(workload.problem + " on " + target + ": " + e, e);
    }
  }

  static Tensor ints(DeviceStream stream, int... values) {
    return stream.tensor(DataType.INT32, values.length).copyFrom(values);
  }

  void poison() {
    out.poison();
    lse.poison();
  }

  void runAndVerify() {
    call.run();
    verify();
  }

  /** Waits for the stream, and checks both outputs and their guard zones. */
  void verify() {
    if (problem.mustBeTuned) {
      assertThat(call.plan().isTuned()).as("%s is tuned", this).isTrue();
    }
    Comparison comparison = new Comparison(workload, toString());
    float[] output = output();
    comparison.coverage("out", output, problem.valueSize);
    comparison.output(output);
    if (problem.hasLse) {
      float[] sums = lse();
      comparison.coverage("lse", sums, 1);
      comparison.lse(sums);
    }
  }

  /** The output, whose guard zone is checked. */
  float[] output() {
    return out.read(this + ": out");
  }

  /** The log-sum-exp, whose guard zone is checked. */
  float[] lse() {
    return lse.read(this + ": lse");
  }

  @Override
  public String toString() {
    return problem + " on " + stream.device() + " by " + call.plan();
  }

  private Placed place(Workload.Input input, int number) {
    return new Placed(stream, problem.type, input.shape, problem.arrangements.get(number))
        .fill(input.data);
  }

  private Placed placeOutput(DataType type, int channels) {
    long[] shape = problem.queries.shape(problem.queryHeads, channels);
    return new Placed(stream, type, shape, problem.arrangements.get(3));
  }

  private AttentionInputs withLengths(AttentionInputs dense) {
    AttentionInputs all = queryOffsets == null ? dense : dense.queryOffsets(queryOffsets);
    return switch (problem.keys.form()) {
      case DENSE -> all;
      case PADDED -> all.keyLengths(keyExtents);
      case RAGGED -> all.keyOffsets(keyExtents);
    };
  }
}
