package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;

import java.util.ArrayList;
import java.util.List;
import java.util.function.IntToDoubleFunction;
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

  /** Null unless the keys are paged. */
  final Tensor pageTable;

  /** Null without scales. */
  final Quantization keyQuantization;

  final Quantization valueQuantization;

  /** The buffers of q, k and v. */
  final List<Placed> buffers;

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
    buffers = List.of(place(workload.q, 0), place(workload.k, 1), place(workload.v, 2));
    q = buffers.get(0).view(raggedQueries);
    k = buffers.get(1).view(problem.keys.isRagged());
    v = buffers.get(2).view(problem.keys.isRagged());
    keyQuantization = quantization(workload.k);
    valueQuantization = quantization(workload.v);
    Paging paging = workload.paging;
    pageTable =
        paging == null ? null : ints(stream, paging.table()).reshape(problem.batch(), paging.width);
    queryOffsets = raggedQueries ? ints(stream, workload.q.starts) : null;
    keyExtents =
        problem.keys.form() == Form.DENSE
            ? null
            : ints(stream, problem.keys.isRagged() ? workload.k.starts : problem.keys.lengths());
    inputs = inputsWith(q, k, v);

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
    Comparison comparison = new Comparison(workload, toString());
    float[] output = output();
    comparison.coverage("out", output, problem.valueSize);
    comparison.output(output);
    if (problem.hasLse) {
      float[] sums = lse();
      comparison.coverage("lse", sums, 1);
      comparison.lse(sums);
    }
    if (problem.mustBeTuned) {
      assertThat(call.plan().isTuned()).as("%s is tuned", this).isTrue();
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
    Arrangement arrangement = problem.arrangements.get(number);
    if (input.quantised == null) {
      return new Placed(stream, problem.type, input.shape, arrangement).fill(input.data);
    }
    DataType type = input.quantised.format.type();
    long[] shape = input.shape.clone();
    shape[3] /= Numbers.channelsPerElement(type);
    return new Placed(stream, type, shape, arrangement).fill(input.quantised.bytes);
  }

  private Quantization quantization(Workload.Input input) {
    return input.quantised == null ? null : input.quantised.upload(stream, problem.keys.isRagged());
  }

  private Tensor perHead(IntToDoubleFunction number) {
    float[] numbers = new float[problem.queryHeads];
    for (int head = 0; head < numbers.length; head++) {
      numbers[head] = (float) number.applyAsDouble(head);
    }
    return stream.tensor(DataType.FP32, numbers.length).copyFrom(numbers);
  }

  private Placed placeOutput(DataType type, int channels) {
    long[] shape = problem.queries.shape(problem.queryHeads, channels);
    return new Placed(stream, type, shape, problem.arrangements.get(3));
  }

  /** The call's inputs, with other tensors for q, k and v. */
  AttentionInputs inputsWith(Tensor queries, Tensor keys, Tensor values) {
    AttentionInputs all = AttentionInputs.of(queries, keys, values);
    all = queryOffsets == null ? all : all.queryOffsets(queryOffsets);
    all = keyQuantization == null ? all : all.keyQuantization(keyQuantization);
    all = valueQuantization == null ? all : all.valueQuantization(valueQuantization);
    all = problem.alibi ? all.alibi(perHead(problem::slope)) : all;
    all = problem.sinks == null ? all : all.sinks(perHead(problem::sink));
    return switch (problem.keys.form()) {
      case DENSE -> all;
      case PADDED -> all.keyLengths(keyExtents);
      case RAGGED -> all.keyOffsets(keyExtents);
      case PAGED -> all.keyLengths(keyExtents).pageTable(pageTable);
    };
  }
}
