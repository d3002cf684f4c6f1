package org.flashattn.backward;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.ragged;

import java.util.List;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.Cpu;
import org.flashattn.DeviceStream;
import org.flashattn.KernelId;
import org.flashattn.KernelId.Kind;
import org.flashattn.Plan;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.BackwardRig;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.GradientComparison;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryGpu;
import org.flashattn.fixtures.Placed;
import org.flashattn.fixtures.Plans;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.flashattn.fixtures.Workload;
import org.junit.jupiter.api.Tag;

/** The ways to call backward, what they allocate, and their plans. */
class BackwardApiTest {
  @OnEveryDevice
  @Tag("kernels")
  void allocatesGradientsLikeTheInputsAndFreesThem(Target target) {
    Problem problem = new Problem(ragged(70, 9).withSpare(2), ragged(5, 140)).heads(4, 2);
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, problem.sizes(64, 32).sinks(1, 2).backward());
      BackwardRig backward = BackwardRig.after(rig);
      long before = stream.allocatedBytes();

      try (AttentionGradients all =
          problem.attention().backward(stream, rig.inputs, rig.result, backward.resultGradient)) {
        List<Tensor> tensors = List.of(all.q(), all.k(), all.v(), all.sinks());
        assertThat(tensors.stream().map(Tensor::shape))
            .containsExactly(rig.q.shape(), rig.k.shape(), rig.v.shape(), new long[] {4});
        GradientComparison.verify(
            rig.workload, backward.toString(), tensors.stream().map(Tensor::toFloatArray).toList());
      }
      assertThat(stream.allocatedBytes()).isEqualTo(before);
    }
  }

  @OnEveryDevice
  @Tag("kernels")
  void theSinksGradientMayBeLeftOut(Target target) {
    Problem problem = dense(1, 70, 90).sinks(3, 4).backward();
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, problem);
      BackwardRig backward = BackwardRig.after(rig);
      AttentionGradients all = backward.gradients;
      AttentionGradients three = AttentionGradients.of(all.q(), all.k(), all.v());

      problem.attention().backward(stream, rig.inputs, rig.result, backward.resultGradient, three);

      GradientComparison.verify(rig.workload, three);
      assertThat(all.sinks().toFloatArray()).containsOnly(Placed.POISON);
      Expect.badState(three::sinks, "sinks");
    }
  }

  @OnEveryDevice
  @Tag("kernels")
  void theInputsMayBeOneTensor(Target target) {
    Problem problem = dense(1, 140, 140).causal().scale(0.03).backward();
    problem.edit(
        "all equal to q",
        data ->
            List.of(data.k, data.v, data.dOut)
                .forEach(it -> System.arraycopy(data.q.data, 0, it.data, 0, it.data.length)));
    Workload data = new Workload(problem);
    try (DeviceStream stream = target.open()) {
      Tensor x = stream.tensor(BF16, data.q.shape).copyFrom(data.q.data);
      AttentionInputs inputs = AttentionInputs.of(x, x, x);
      AttentionResult result = problem.attention().forward(stream, inputs);
      GradientComparison.verify(
          data, problem.attention().backward(stream, inputs, result, AttentionResult.of(x)));
    }
  }

  @OnEveryDevice
  @Tag("kernels")
  void leavesForwardsOtherOutputsAlone(Target target) {
    Problem problem = dense(1, 70, 90).statistics().probabilities(Arrangement.PACKED).backward();
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, problem);
      BackwardRig backward = BackwardRig.after(rig);
      rig.poison();
      rig.result.output().copyFrom(backward.result.output());
      rig.result.lse().copyFrom(backward.result.lse());

      GradientComparison.verify(
          rig.workload,
          problem.attention().backward(stream, rig.inputs, rig.result, backward.resultGradient));

      AttentionResult result = rig.result;
      for (Tensor other : List.of(result.rowMax(), result.rowSum(), result.probabilities())) {
        assertThat(other.toFloatArray()).containsOnly(Placed.POISON);
      }
    }
  }

  @OnEveryCudaGpu
  void alignedSixteenBitSizesTakeTheTunedKernel(Target target) {
    KernelId tuned = Plans.tuned(Kind.BACKWARD, target.device());
    try (DeviceStream stream = target.open()) {
      for (int size = 8; size <= 256; size += 8) {
        Tensor x = stream.tensor(Variants.sixteenBit(size / 8), 2, 200, 4, size);
        Plan plan = explain(stream, x);
        assertThat(plan.fallbackReason()).as("the reason for %s", x).isEmpty();
        assertThat(plan.kernelIds()).as("the kernels of %s", x).contains(tuned);
      }
    }
  }

  @OnEveryGpu
  void everythingElseTakesTheGeneralKernelAndSaysWhy(Target target) {
    try (DeviceStream stream = target.open()) {
      for (Tensor x : Plans.unfitForTunedKernels(stream)) {
        Plan plan = explain(stream, x);
        assertThat(plan.kernelIds())
            .as("the kernels of %s", x)
            .contains(Plans.general(Kind.BACKWARD));
        assertThat(plan.fallbackReason().orElseThrow()).as("the reason for %s", x).isNotBlank();
      }
    }
  }

  /** The scores would take 512 GiB, and q takes 256 MiB. */
  @OnEveryDevice
  void memoryIsLinearInTheLength(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor x = stream.tensor(BF16, 1, 131_072, 8, 128);
      long forThreads = target.device().isCpu() ? Cpu.threads() * (1L << 20) : 0;
      assertThat(explain(stream, x).workspaceBytes()).isLessThan(16 * x.elements() + forThreads);
    }
  }

  /** For q, k, v and d_out all x. Also checks that explaining allocates nothing. */
  private static Plan explain(DeviceStream stream, Tensor x) {
    try (AttentionResult result =
        AttentionResult.of(
            stream.tensor(x.type(), x.shape()),
            stream.tensor(FP32, x.size(0), x.size(1), x.size(2)))) {
      long before = stream.allocatedBytes();
      AttentionInputs inputs = AttentionInputs.of(x, x, x);
      Plan plan = Attention.causal().explainBackward(stream, inputs, result, AttentionResult.of(x));
      assertThat(stream.allocatedBytes()).isEqualTo(before);
      return plan;
    }
  }
}
