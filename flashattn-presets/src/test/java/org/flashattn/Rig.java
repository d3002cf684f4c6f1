package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;

import java.util.ArrayList;
import java.util.List;
import java.util.function.IntToDoubleFunction;
import java.util.stream.Stream;
import org.flashattn.Side.Form;
import org.flashattn.testkit.Mla656;
import org.junit.jupiter.api.DynamicTest;

/** A workload on a stream: guarded inputs, poisoned outputs, and the call prepared on them. */
final class Rig {
  final Tensor q;
  final Tensor k;

  /** Null if the problem is latent. */
  final Tensor v;

  /** Null if q is whole. */
  final Tensor rotaryQueries;

  /** Null unless the queries are ragged. */
  final Tensor queryOffsets;

  /** Null unless the queries are padded. */
  final Tensor queryLengths;

  /** The keys' offsets or lengths; null if they are dense. */
  final Tensor keyExtents;

  /** Null unless the keys are paged. */
  final Tensor pageTable;

  /** Null without scales. */
  final Quantization queryQuantization;

  final Quantization keyQuantization;
  final Quantization valueQuantization;

  /** Each null unless the problem has it. */
  final Tensor bias;

  final Tensor mask;
  final Tensor blocks;
  final Tensor indices;
  final SelectionRig selection;

  /** The buffers of q, k and any v. */
  final List<Placed> buffers = new ArrayList<>();

  final AttentionInputs inputs;
  final AttentionResult result;
  final PreparedCall call;
  final Workload workload;
  final DeviceStream stream;

  private final Problem problem;
  private final List<Placed> outputs = new ArrayList<>();
  private final Placed out;
  private final Placed lse;

  /** Each null unless the problem asks for it. */
  private final Placed rowMax;

  private final Placed rowSum;
  private final Placed probabilities;

  Rig(DeviceStream stream, Problem problem) {
    this(stream, new Workload(problem));
  }

  Rig(DeviceStream stream, Workload workload) {
    this.stream = stream;
    this.workload = workload;
    problem = workload.problem;
    boolean raggedQueries = problem.queries.isRagged();
    if (problem.rotaryQueries == null) {
      buffers.add(place(workload.q, 0));
      rotaryQueries = null;
    } else {
      int rest = problem.headSize - problem.valueSize;
      buffers.add(placePart(0, problem.valueSize, problem.arrangements.get(0)));
      rotaryQueries = placePart(problem.valueSize, rest, problem.rotaryQueries).view(raggedQueries);
    }
    buffers.add(place(workload.k, 1));
    if (!problem.isLatent) {
      buffers.add(place(workload.v, 2));
    }
    q = buffers.get(0).view(raggedQueries);
    k = buffers.get(1).view(problem.keys.isRagged());
    v = problem.isLatent ? null : buffers.get(2).view(problem.keys.isRagged());
    queryQuantization = quantization(workload.q);
    keyQuantization = quantization(workload.k);
    valueQuantization = problem.isLatent ? null : quantization(workload.v);
    Paging paging = workload.paging;
    pageTable =
        paging == null ? null : ints(stream, paging.table()).reshape(problem.batch(), paging.width);
    queryOffsets = raggedQueries ? ints(stream, workload.q.starts) : null;
    queryLengths = problem.queries.isPadded() ? ints(stream, problem.queries.lengths()) : null;
    keyExtents =
        problem.keys.form() == Form.DENSE
            ? null
            : ints(stream, problem.keys.isRagged() ? workload.k.starts : problem.keys.lengths());
    bias = workload.bias == null ? null : workload.bias.upload(stream);
    mask = workload.mask == null ? null : workload.mask.upload(stream);
    blocks = problem.blocks == null ? null : workload.blocks.upload(stream);
    indices = problem.indices == null ? null : workload.indices.upload(stream, paging);
    AttentionInputs given = inputsWith(q, k, v);
    selection = problem.rule == null ? null : new SelectionRig(stream, workload, given);
    inputs = selection == null ? given : given.blockLists(selection.lists);

    out = placeOutput(problem.type, problem.valueSize);
    lse = placeOutput(DataType.FP32, 1);
    rowMax = problem.hasStatistics ? placeOutput(DataType.FP32, 1) : null;
    rowSum = problem.hasStatistics ? placeOutput(DataType.FP32, 1) : null;
    probabilities =
        problem.probabilities == null
            ? null
            : placeOutput(problem.type, Table.fullShape(problem), problem.probabilities);
    result = gatherOutputs();
    poison();
    call = problem.attention().prepare(stream, inputs, result);
  }

  /** A test for each problem on each target. A problem's targets share its data and reference. */
  static Stream<DynamicTest> tests(List<Target> targets, List<Problem> all) {
    List<Problem> problems = Sample.of(all);
    Workloads workloads = new Workloads(problems);
    List<DynamicTest> tests = new ArrayList<>();
    for (int n = 0; n < problems.size(); n++) {
      int number = n;
      for (Target target : targets) {
        tests.add(
            DynamicTest.dynamicTest(
                problems.get(n) + " on " + target, () -> test(target, workloads.get(number))));
      }
    }
    return tests.stream();
  }

  /** Runs and checks the forward call, and the backward one if any. Returns their plans. */
  static List<Plan> test(Target target, Workload workload) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, workload);
      rig.runAndVerify();
      if (!workload.problem.hasBackward) {
        return List.of(rig.call.plan());
      }
      BackwardRig backward = new BackwardRig(rig);
      backward.runAndVerify();
      return List.of(rig.call.plan(), backward.call.plan());
    } catch (RuntimeException e) {
      throw new AssertionError(workload.problem + " on " + target + ": " + e, e);
    }
  }

  static Tensor ints(DeviceStream stream, int... values) {
    return stream.tensor(DataType.INT32, values.length).copyFrom(values);
  }

  void poison() {
    outputs.forEach(Placed::poison);
  }

  void runAndVerify() {
    if (selection != null) {
      selection.run();
      selection.verify();
    }
    call.run();
    verify();
  }

  /** Waits for the stream, and checks all outputs and their guard zones. */
  void verify() {
    Comparison comparison = new Comparison(workload, toString(), Approximation.of(this));
    float[] output = output();
    comparison.coverage("out", output, problem.valueSize);
    comparison.output(output);
    if (problem.hasLse) {
      float[] sums = lse();
      comparison.coverage("lse", sums, 1);
      comparison.lse(sums);
    }
    if (problem.hasStatistics) {
      float[] maxima = rowMax.read(this + ": row_max");
      float[] sums = rowSum.read(this + ": row_sum");
      comparison.coverage("row_max", maxima, 1);
      comparison.coverage("row_sum", sums, 1);
      comparison.statistics(maxima, sums);
    }
    if (probabilities != null) {
      comparison.probabilities(probabilities.read(this + ": probs"));
    }
    if (problem.mustBeTuned && problem.queries.tokens() > 0) {
      requireTuned();
    }
  }

  private void requireTuned() {
    boolean quantises = problem.precision == Precision.INT8 || problem.precision == Precision.FP8;
    if (stream.device().backend() == Backend.SM90 && (quantises || problem.eightBit != null)) {
      assertThat(call.plan().kernel()).as("%s", this).contains(Approximation.KERNEL);
    } else if (problem.isLatent && problem.valueSize == Mla656.LATENT) {
      requireLatentKernel();
    } else if (problem.eightBit == null) {
      assertThat(call.plan().isTuned()).as("%s is tuned", this).isTrue();
    }
  }

  private void requireLatentKernel() {
    Backend backend = stream.device().backend();
    assertThat(call.plan().isTuned()).as("%s is tuned", this).isTrue();
    if (backend != Backend.CPU) {
      assertThat(call.plan().kernel()).as("%s", this).contains("latent");
    }
    if (backend == Backend.SM90 && problem.queryHeads >= 64) {
      assertThat(call.plan().kernel()).as("%s", this).contains("wgmma");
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
    if (input.codes != null) {
      return new Placed(stream, input.codes.type, input.shape, arrangement).fill(input.codes.bytes);
    }
    if (input.quantised == null) {
      return new Placed(stream, problem.type, input.shape, arrangement).fill(input.data);
    }
    CacheFormat format = input.quantised.format;
    long[] shape = input.shape.clone();
    shape[3] = CacheFormat.elements(format.type(), shape[3]);
    return new Placed(stream, format.type(), shape, arrangement).fill(input.quantised.bytes);
  }

  /** Places some of q's channels. */
  private Placed placePart(int first, int channels, Arrangement arrangement) {
    long[] shape = problem.queries.shape(problem.queryHeads, channels);
    return new Placed(stream, problem.type, shape, arrangement)
        .fill(workload.q.channels(first, channels));
  }

  private Quantization quantization(Workload.Input input) {
    if (input.codes != null) {
      return input.codes.upload(stream);
    }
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
    return placeOutput(type, shape, problem.arrangements.get(3));
  }

  private Placed placeOutput(DataType type, long[] shape, Arrangement arrangement) {
    Placed output = new Placed(stream, type, shape, arrangement);
    outputs.add(output);
    return output;
  }

  private AttentionResult gatherOutputs() {
    Tensor output = out.view(problem.queries.isRagged());
    AttentionResult all =
        problem.hasLse ? AttentionResult.of(output, perRow(lse)) : AttentionResult.of(output);
    all = rowMax == null ? all : all.withStatistics(perRow(rowMax), perRow(rowSum));
    return probabilities == null ? all : all.withProbabilities(probabilities.view(false));
  }

  private Tensor perRow(Placed statistic) {
    return statistic.view(problem.queries.isRagged()).select(-1, 0);
  }

  /** The call's inputs, with other tensors for q, k and v. */
  AttentionInputs inputsWith(Tensor queries, Tensor keys, Tensor values) {
    AttentionInputs all =
        problem.isLatent
            ? AttentionInputs.latent(queries, keys, problem.valueSize)
            : AttentionInputs.of(queries, keys, values);
    all = rotaryQueries == null ? all : all.rotaryQueries(rotaryQueries);
    all = indices == null ? all : all.indices(indices);
    all = queryOffsets == null ? all : all.queryOffsets(queryOffsets);
    all = queryLengths == null ? all : all.queryLengths(queryLengths);
    all = queryQuantization == null ? all : all.queryQuantization(queryQuantization);
    all = keyQuantization == null ? all : all.keyQuantization(keyQuantization);
    all = valueQuantization == null ? all : all.valueQuantization(valueQuantization);
    all = problem.alibi ? all.alibi(perHead(problem::slope)) : all;
    all = problem.sinks == null ? all : all.sinks(perHead(problem::sink));
    all = bias == null ? all : all.bias(bias);
    all = mask == null ? all : all.mask(mask);
    if (blocks != null) {
      all = problem.blocks.areLists() ? all.blockLists(blocks) : all.blockMask(blocks);
    }
    return switch (problem.keys.form()) {
      case DENSE -> all;
      case PADDED -> all.keyLengths(keyExtents);
      case RAGGED -> all.keyOffsets(keyExtents);
      case PAGED -> all.keyLengths(keyExtents).pageTable(pageTable);
    };
  }
}
