package org.flashattn.forward;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.BackwardRig;
import org.flashattn.fixtures.Comparison;
import org.flashattn.fixtures.Indices;
import org.flashattn.fixtures.Latent;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Placed;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.flashattn.fixtures.Workload;
import org.flashattn.fixtures.Workloads;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

/** A result depends on the call alone, and not on what ran before. */
@Tag("kernels")
class RepeatabilityTest {
  @ParameterizedTest(name = "{displayName} on {0}")
  @MethodSource("org.flashattn.fixtures.Target#all")
  void repeatsGiveTheSameBits(Target target) {
    for (Problem problem :
        List.of(
            dense(2, 200, 260).size(128).causal(),
            new Problem(ragged(300, 0, 77), ragged(130, 5, 400)).type(FP16).heads(4, 1),
            dense(1, 100, 200).type(FP32).size(20),
            Latent.decoding(16, 1, paged(16, 300, 0, 70)).rotaryQueries(Arrangement.PACKED),
            Latent.decoding(64, 1, paged(64, 200)).cache(Latent.MLA656),
            Latent.listing(32, 2, paged(16, 300), Indices.of(130, Indices.Pattern.SCATTERED)))) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, problem);
        rig.runAndVerify();
        float[] output = rig.output();
        float[] lse = rig.lse();
        for (int repeat = 0; repeat < 3; repeat++) {
          rig.poison();
          rig.call.run();
          assertArrayEquals(output, rig.output(), "out of " + rig);
          assertArrayEquals(lse, rig.lse(), "lse of " + rig);
        }
        AttentionResult allocated = problem.attention().forward(stream, rig.inputs);
        assertArrayEquals(output, allocated.output().toFloatArray(), "forward's out of " + rig);
        assertArrayEquals(lse, allocated.lse().toFloatArray(), "forward's lse of " + rig);
        assertThat(allocated.output().shape()).isEqualTo(rig.result.output().shape());
        assertThat(allocated.lse().shape()).isEqualTo(rig.result.lse().shape());
      }
    }
  }

  /**
   * The NaNs stay behind in every multiprocessor's shared memory, and in the stream's workspace.
   */
  @OnEveryDevice
  void anAllNaNCallLeavesNoTrace(Target target) {
    for (int size : new int[] {64, 128, 192, 256, 72, 20}) {
      Workload data = new Workload(dense(1, 1001, 503).heads(1, 1).size(size));
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, data);
        float[] nans = new float[512 * size];
        Arrays.fill(nans, Float.NaN);
        Tensor keys = stream.tensor(DataType.BF16, 1, 512, 1, size).copyFrom(nans);
        Tensor queries =
            keys.slice(1, 0, 128).broadcast(1, 128, target.device().isCpu() ? 4 : 400, size);
        Tensor values = keys.slice(3, 0, data.problem.valueSize);
        Tensor packed = stream.tensor(DataType.BF16, queries.shape()).copyFrom(queries);

        AttentionResult spoiled = Attention.full().forward(stream, packed, keys, values);
        AttentionResult after = Attention.full().forward(stream, rig.inputs);

        Comparison.verify(data, after);
        assertThat(spoiled.output().toFloatArray()[0]).isNaN();
      }
    }
  }

  /** A latent tile's rows are values too, so stale ones would get into the output. */
  @OnEveryDevice
  void anAllNaNLatentCallLeavesNoTrace(Target target) {
    for (int heads : Latent.HEADS) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, Latent.decoding(heads - 1, 1, paged(16, 3, 70)));
        Tensor nan = stream.tensor(DataType.BF16, 1).copyFrom(new float[] {Float.NaN});
        long[] shape = {1, 128, 1, 576};
        Tensor keys = stream.tensor(DataType.BF16, shape).copyFrom(nan.broadcast(shape));
        int batch = target.device().isCpu() ? 2 : 140;
        Tensor queries = keys.slice(1, 0, heads).transpose(1, 2).broadcast(batch, 1, heads, 576);
        AttentionInputs inputs =
            AttentionInputs.latent(queries, keys.broadcast(batch, 128, 1, 576), 512);

        AttentionResult spoiled = Attention.full().forward(stream, inputs);
        rig.runAndVerify();

        assertThat(spoiled.lse().toFloatArray()[0]).isNaN();
      }
    }
  }

  /** A GPU gets more tiles than it has multiprocessors, so that their order varies. */
  @OnEveryDevice
  void twoHundredRunsGiveTheSameBits(Target target) {
    List<Problem> problems = new ArrayList<>();
    problems.add(
        new Problem(ragged(140, 0, 9), ragged(130, 5, 70)).heads(2, 1).size(32).featured());
    problems.add(dense(1, 70, 140).heads(4, 1).type(FP32).size(12).causal().sinks(1, 2));
    if (!target.device().isCpu()) {
      problems.add(dense(2, 520, 1100).heads(8, 8).size(32).causal());
      problems.addAll(Variants.bySize(0, () -> dense(1, 140, 520).heads(4, 1)));
    }
    for (Problem problem : problems) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, problem.deterministic().backward());
        BackwardRig backward = BackwardRig.after(rig);
        backward.runAndVerify();
        AttentionGradients all = backward.gradients;
        List<Tensor> gradients = new ArrayList<>(List.of(all.q(), all.k(), all.v()));
        if (problem.sinks != null) {
          gradients.add(all.sinks());
        }
        repeat(rig.call, rig::poison, List.of(rig.result.output(), rig.result.lse()), rig);
        repeat(backward.call, backward::poison, gradients, backward);
      }
    }
  }

  @OnEveryDevice
  void anAllNaNBackwardCallLeavesNoTrace(Target target) {
    List<Problem> problems = Variants.bySize(0, () -> dense(1, 1001, 503).heads(1, 1).backward());
    problems.add(dense(1, 1001, 503).heads(1, 1).featured().backward());
    Workloads workloads = new Workloads(problems);
    for (int n = 0; n < problems.size(); n++) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, workloads.get(n));
        runOnNaN(stream, problems.get(n));
        BackwardRig backward = BackwardRig.after(rig);
        runOnNaN(stream, problems.get(n));
        backward.runAndVerify();
      }
    }
  }

  /** Runs the problem's kernels, forward and backward, on every multiprocessor. */
  private static void runOnNaN(DeviceStream stream, Problem problem) {
    Tensor nan = stream.tensor(problem.type, 1).copyFrom(new float[] {Float.NaN});
    long[] shape = {1, 256, stream.device().isCpu() ? 2 : 200, problem.headSize};
    Tensor x = stream.tensor(problem.type, shape).copyFrom(nan.broadcast(shape));
    AttentionInputs inputs = AttentionInputs.of(x, x, x.slice(3, 0, problem.valueSize));
    if (problem.bias != null) {
      inputs = inputs.bias(x.strided(new long[] {1, 1, 256, 256}, new long[] {0, 0, 8, 1}));
    }
    AttentionResult result = problem.attention().forward(stream, inputs);
    Tensor dv = problem.attention().backward(stream, inputs, result, result).v();
    assertThat(dv.select(1, 0).toFloatArray()[0]).isNaN();
  }

  private static void repeat(PreparedCall call, Runnable poison, List<Tensor> outputs, Object rig) {
    List<byte[]> first = outputs.stream().map(Placed::bytesOf).toList();
    for (int run = 1; run < 200; run++) {
      if (run % 50 == 1) {
        poison.run();
      }
      call.run();
      for (int n = 0; n < outputs.size(); n++) {
        int at = Arrays.mismatch(first.get(n), Placed.bytesOf(outputs.get(n)));
        assertThat(at)
            .as("the first changed byte of output %s in run %s of %s", n, run, rig)
            .isEqualTo(-1);
      }
    }
  }
}
