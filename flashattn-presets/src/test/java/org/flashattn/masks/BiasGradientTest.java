package org.flashattn.masks;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.ragged;
import static org.flashattn.fixtures.Table.HOLES;
import static org.flashattn.fixtures.Table.NOISE;
import static org.flashattn.fixtures.Table.RUNS;

import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.Cpu;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.BackwardRig;
import org.flashattn.fixtures.Blocks;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.RangeTable;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** The gradient of the bias. */
@Tag("kernels")
class BiasGradientTest {
  private final List<Problem> problems = new ArrayList<>();

  /** An axis with a stride of 0 has its full extent, and is not summed. */
  @TestFactory
  Stream<DynamicTest> everyBroadcast() {
    for (int n = 0; n < 16; n++) {
      Table bias = HOLES.axes(Table.marking(n, '1')).fp32(n % 3 == 0);
      problems.add(dense(2, 70, 136).heads(2, 1).type(Variants.sixteenBit(n)).size(32).bias(bias));
      problems.add(dense(2, 40, 70).type(FP32).size(8).causal().bias(NOISE.axes(bias.axes())));
      problems.add(dense(2, 9, 20).size(8).bias(NOISE.axes(Table.marking(n, '0'))));
    }
    return run();
  }

  @TestFactory
  Stream<DynamicTest> withOtherOptions() {
    Table shared = NOISE.axes("1hqk");
    problems.add(dense(2, 70, 200).size(32).featured().bias(shared).lseGradient());
    problems.add(dense(2, 70, 200).size(32).softcap(2).scale(-0.4).bias(shared));
    problems.add(dense(2, 150, 300).size(16).bias(RUNS.axes("1hqk")).left(120));
    problems.add(dense(2, 150, 300).size(16).bias(shared).ranges(RangeTable.of(2, "b1q")));
    problems.add(dense(2, 70, 150).size(16).bias(Table.farRows(-Float.MAX_VALUE)));
    problems.add(dense(1, 300, 520).size(16).bias(shared).blocks(Blocks.mask(128, 128)));
    problems.add(dense(1, 70, 300).size(16).bias(shared).blocks(Blocks.mask(16, 64)));
    problems.add(dense(2, 40, 70).type(FP32).sizes(200, 136).bias(shared));
    problems.add(dense(2, 40, 300).type(FP32).size(8).bias(RUNS.axes("b11k")).spoilHidden());
    return run();
  }

  /** The bias is longer than any sequence, and its gradient is 0 past their ends. */
  @TestFactory
  Stream<DynamicTest> lengthsOnTheDevice() {
    for (String axes : List.of("bhqk", "1hqk", "b11k", "11q1")) {
      Table bias = NOISE.axes(axes);
      problems.add(
          new Problem(ragged(70, 0, 9, 20).withSpare(4), padded(30, 70, 5, 137, 0)).bias(bias));
      problems.add(new Problem(padded(9, 3, 40), ragged(100, 7).withSpare(6)).bias(bias));
      problems.add(new Problem(ragged(0, 0).withSpare(4), ragged(0, 0)).bias(bias));
    }
    problems.forEach(problem -> problem.size(16));
    return run();
  }

  @OnEveryDevice
  void sumsRepeatOnAnyNumberOfThreads(Target target) {
    int threads = Cpu.threads();
    int tokens = Target.isEmulated(target.device()) ? 40 : 400;
    try (DeviceStream stream = target.open()) {
      for (String axes : List.of("1hqk", "111k", "11q1")) {
        Problem problem = dense(3, tokens, tokens).size(16).causal().bias(NOISE.axes(axes));
        BackwardRig rig =
            BackwardRig.after(new Rig(stream, problem.deterministic().biasGradient()));
        rig.runAndVerify();
        float[] first = rig.gradients.bias().toFloatArray();
        for (int count : new int[] {1, 3, 8}) {
          Cpu.setThreads(count);
          rig.poison();
          rig.call.run();
          assertThat(rig.gradients.bias().toFloatArray()).isEqualTo(first);
        }
      }
    } finally {
      Cpu.setThreads(threads);
    }
  }

  /** Two equal scores, with values of 0 and 4, give dS = P * (v - out) = -1 and 1 in each row. */
  @OnEveryDevice
  void isAllocatedOnRequest(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor q = stream.tensor(BF16, 1, 3, 1, 1).copyFrom(new float[3]);
      Tensor v = stream.tensor(BF16, 1, 2, 1, 1).copyFrom(new float[] {0, 4});
      AttentionInputs plain = AttentionInputs.of(q, v, v);
      AttentionInputs inputs = plain.bias(stream.tensor(BF16, 1, 1, 1, 2).copyFrom(new float[2]));
      Attention attention = Attention.full();
      Attention asking = attention.biasGradient();
      AttentionResult result = asking.forward(stream, inputs);
      AttentionResult ones =
          AttentionResult.of(stream.tensor(BF16, q.shape()).copyFrom(new float[] {1, 1, 1}));

      AttentionGradients with = asking.backward(stream, inputs, result, ones);
      assertThat(with.bias().shape()).containsExactly(1, 1, 1, 2);
      assertThat(with.bias().toFloatArray()).containsExactly(new float[] {-3, 3}, within(1e-5f));

      AttentionGradients without = attention.backward(stream, inputs, result, ones);
      Expect.badState(without::bias, "d_bias", "biasGradient");
      Expect.badArgument(() -> asking.backward(stream, plain, result, ones), "bias is missing");
      Expect.badArgument(
          () -> asking.backward(stream, inputs, result, ones, without), "d_bias is missing");
      for (Tensor bad : List.of(stream.tensor(BF16, 1, 1, 1, 2), stream.tensor(FP32, 1, 1, 3, 2))) {
        Expect.badArgument(
            () -> attention.backward(stream, inputs, result, ones, without.withBias(bad)),
            "d_bias has");
      }
      Expect.badArgument(
          () -> attention.backward(stream, inputs.bias(with.bias()), result, ones, with),
          "d_bias overlaps bias");
    }
  }

  private Stream<DynamicTest> run() {
    problems.forEach(Problem::biasGradient);
    return Rig.tests(Target.all(), problems);
  }
}
