package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/** The backward call of a rig that has run: guarded inputs, and poisoned gradients. */
final class BackwardRig {
  private static final List<String> NAMES = List.of("dq", "dk", "dv", "d_sinks");

  /** A copy of the forward result, with NaN at the tokens of no sequence. */
  final AttentionResult result;

  final AttentionResult resultGradient;
  final AttentionGradients gradients;
  final PreparedCall call;

  private final Workload workload;
  private final Problem problem;
  private final DeviceStream stream;
  private final List<Placed> outputs = new ArrayList<>();

  BackwardRig(Rig forward) {
    workload = forward.workload;
    problem = workload.problem;
    stream = forward.stream;
    Arrangement ofResult = problem.arrangements.get(3);
    result =
        AttentionResult.of(
            likeOut(withNaN(forward.output(), problem.valueSize), ofResult),
            likeLse(withNaN(forward.lse(), 1), ofResult));

    Arrangement ofGradient = problem.gradientArrangements.get(0);
    Tensor dOut = likeOut(workload.dOut.data, ofGradient);
    resultGradient =
        workload.dLse == null
            ? AttentionResult.of(dOut)
            : AttentionResult.of(dOut, likeLse(workload.dLse.data, ofGradient));

    AttentionGradients three =
        AttentionGradients.of(
            output(workload.q, 1).view(problem.queries.isRagged()),
            output(workload.k, 2).view(problem.keys.isRagged()),
            output(workload.v, 3).view(problem.keys.isRagged()));
    gradients = problem.sinks == null ? three : three.withSinks(sinksOutput());
    poison();
    call =
        problem
            .attention()
            .prepareBackward(stream, forward.inputs, result, resultGradient, gradients);
  }

  /** Runs and checks the forward call, and prepares the backward one. */
  static BackwardRig after(Rig forward) {
    forward.runAndVerify();
    return new BackwardRig(forward);
  }

  void poison() {
    outputs.forEach(Placed::poison);
  }

  void runAndVerify() {
    call.run();
    verify();
  }

  /** Waits for the stream, and checks the gradients and their guard zones. */
  void verify() {
    GradientComparison.verify(workload, toString(), read());
    if (problem.mustBeTuned && Target.tunesBackward(stream.device())) {
      assertThat(call.plan().isTuned()).as("%s is tuned", this).isTrue();
    }
  }

  /** The gradients, whose guard zones are checked. */
  List<float[]> read() {
    List<float[]> values = new ArrayList<>();
    for (Placed output : outputs) {
      values.add(output.read(this + ": " + NAMES.get(values.size())));
    }
    return values;
  }

  @Override
  public String toString() {
    return problem + " on " + stream.device() + " by " + call.plan();
  }

  private float[] withNaN(float[] values, int channels) {
    float[] owned = new float[values.length];
    Arrays.fill(owned, Float.NaN);
    int perToken = problem.queryHeads * channels;
    for (int b = 0; b < problem.batch(); b++) {
      int first = workload.q.starts[b] * perToken;
      System.arraycopy(values, first, owned, first, workload.q.lengths[b] * perToken);
    }
    return owned;
  }

  private Tensor likeOut(float[] values, Arrangement arrangement) {
    return input(problem.type, problem.valueSize, values, arrangement);
  }

  private Tensor likeLse(float[] values, Arrangement arrangement) {
    return input(DataType.FP32, 1, values, arrangement).select(-1, 0);
  }

  private Tensor input(DataType type, int channels, float[] values, Arrangement arrangement) {
    long[] shape = problem.queries.shape(problem.queryHeads, channels);
    return new Placed(stream, type, shape, arrangement)
        .fill(values)
        .view(problem.queries.isRagged());
  }

  private Placed output(Workload.Input input, int number) {
    return keep(
        new Placed(stream, problem.type, input.shape, problem.gradientArrangements.get(number)));
  }

  private Tensor sinksOutput() {
    long[] shape = {1, 1, problem.queryHeads, 1};
    Placed placed = new Placed(stream, DataType.FP32, shape, problem.gradientArrangements.get(1));
    return keep(placed).view(true).select(0, 0).select(1, 0);
  }

  private Placed keep(Placed output) {
    outputs.add(output);
    return output;
  }
}
