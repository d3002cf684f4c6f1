package org.flashattn.lowbit;

import static org.assertj.core.api.Assertions.assertThat;
import static org.bytedeco.cuda.global.cudart.cudaGraphExecDestroy;
import static org.bytedeco.cuda.global.cudart.cudaGraphLaunch;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT8;
import static org.flashattn.DataType.UINT8;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.badData;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.ragged;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;

import java.util.List;
import java.util.function.Function;
import java.util.function.Supplier;
import org.bytedeco.cuda.cudart.CUgraphExec_st;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Plan;
import org.flashattn.Precision;
import org.flashattn.Quantization;
import org.flashattn.Tensor;
import org.flashattn.cuda.Cuda;
import org.flashattn.fixtures.Corruption;
import org.flashattn.fixtures.EightBit;
import org.flashattn.fixtures.Graphs;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryGpu;
import org.flashattn.fixtures.Plans;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Sharing;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;

/** How calls with an 8-bit q, or with a precision, repeat, fail and are captured. */
@Tag("kernels")
class EightBitCallsTest {
  @OnEveryDevice
  void repeatsAndTheAllocatingCallGiveTheSameBits(Target target) {
    for (Problem problem : bothWays(() -> new Problem(ragged(300, 0, 77), ragged(130, 5, 700)))) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, problem);
        rig.runAndVerify();
        for (int repeat = 0; repeat < 3; repeat++) {
          AttentionResult again = problem.attention().forward(stream, rig.inputs);
          assertThat(again.output().type()).isEqualTo(BF16);
          assertArrayEquals(rig.output(), again.output().toFloatArray(), "out of " + rig);
          assertArrayEquals(rig.lse(), again.lse().toFloatArray(), "lse of " + rig);
        }
      }
    }
  }

  @OnEveryCudaGpu
  void aGraphReadsTheLengthsAtEachLaunch(Target target) {
    for (Problem problem : bothWays(() -> new Problem(Side.dense(2, 140), padded(9, 300, 70)))) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, problem);
        rig.keyExtents.copyFrom(new int[] {5, 0});
        CUgraphExec_st graph = Graphs.capture(stream, rig.call::run);
        Graphs.ok(cudaGraphLaunch(graph, Cuda.stream(stream)));
        rig.keyExtents.copyFrom(problem.keys.lengths());
        rig.poison();
        Graphs.ok(cudaGraphLaunch(graph, Cuda.stream(stream)));
        rig.verify();
        Graphs.ok(cudaGraphExecDestroy(graph));
      }
    }
  }

  @OnEveryDevice
  void badOffsetsAndLengthsEmptyTheirSequence(Target target) {
    corrupt(
        target,
        () -> new Problem(Side.dense(3, 140), padded(0, 140, 0, 9)),
        "k_len",
        rig -> rig.keyExtents.slice(0, 1, 2));
    corrupt(
        target,
        () -> new Problem(ragged(5, 300, 140), ragged(0, 140, 0)),
        "cu_k",
        rig -> rig.keyExtents.slice(0, 3, 4));
    corrupt(
        target,
        () -> new Problem(ragged(0, 140, 0), ragged(5, 140, 70)),
        "cu_q",
        rig -> rig.queryOffsets.slice(0, 3, 4));
  }

  @OnEveryDevice
  void aSequenceBeyondItsScalesIsReported(Target target) {
    try (DeviceStream stream = target.open()) {
      Problem problem = new Problem(ragged(70, 200), ragged(70, 200));
      Rig rig = new Rig(stream, problem.eightBit(EightBit.FP8.inBlocks(64)));
      for (AttentionInputs inputs :
          List.of(
              rig.inputs.queryQuantization(
                  Quantization.of(rig.queryQuantization.scale().slice(1, 0, 3))),
              rig.inputs.keyQuantization(
                  Quantization.of(rig.keyQuantization.scale().slice(1, 0, 3))))) {
        badData(stream, () -> problem.attention().forward(stream, inputs), "sequence 1", "scale");
      }
      rig.runAndVerify();
    }
  }

  @OnEveryDevice
  void raggedTensorsTakeScalesOfTheirOwnRank(Target target) {
    Sharing heads = new Sharing(false, 0, true, false);
    Problem problem =
        new Problem(ragged(70, 9), ragged(90, 40))
            .eightBit(EightBit.INT8.scaled(heads, heads, heads));
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, problem);
      AttentionInputs inputs =
          rig.inputs
              .queryQuantization(Quantization.of(rig.queryQuantization.scale().select(0, 0)))
              .keyQuantization(Quantization.of(rig.keyQuantization.scale().select(0, 0)))
              .valueQuantization(Quantization.of(rig.valueQuantization.scale().select(0, 0)));
      problem.attention().forward(stream, inputs, rig.result);
      rig.verify();
    }
  }

  @OnEveryDevice
  void badTypesAreRefused(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, dense(1, 8, 8).eightBit(EightBit.FP8));
      Attention full = Attention.full();
      Function<DataType, Tensor> of = type -> stream.tensor(type, rig.q.shape());
      refused(rig, full, rig.inputsWith(of.apply(UINT8), rig.k, rig.v), "q ", "uint8");
      refused(rig, full, rig.inputsWith(of.apply(INT8), rig.k, rig.v), "k ", "int8");
      refused(rig, full, rig.inputsWith(rig.q, of.apply(INT8), rig.v), "k ", "e4m3");
      refused(rig, full, rig.inputsWith(rig.q, rig.k, of.apply(BF16)), "v ", "bf16");
      refused(rig, full, rig.inputsWith(of.apply(BF16), rig.k, rig.v), "q_scale");
      for (DataType type : List.of(FP32, E4M3)) {
        badArgument(
            () -> full.forward(stream, rig.inputs, AttentionResult.of(of.apply(type))), "out ");
      }
      badArgument(() -> full.backward(stream, rig.inputs, rig.result, rig.result), "e4m3");
      rig.runAndVerify();
    }
  }

  @OnEveryDevice
  void badScalesAreRefused(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, dense(2, 200, 200).eightBit(EightBit.INT8.inBlocks(64)));
      Attention blocks = Attention.full().scaleBlock(64);
      refused(rig, Attention.full(), rig.inputs, "scale_block");
      for (int tokens : new int[] {0, -64, 96}) {
        refused(rig, Attention.full().scaleBlock(tokens), rig.inputs, "scale_block is " + tokens);
      }
      for (Tensor scale :
          List.of(
              stream.tensor(FP32, 2, 3, 2, 1),
              stream.tensor(FP32, 3, 1, 2, 1),
              stream.tensor(FP32, 2, 1, 2, 32),
              stream.tensor(FP32, 2, 2),
              stream.tensor(BF16, 1, 1, 1, 1))) {
        refused(rig, blocks, rig.inputs.queryQuantization(Quantization.of(scale)), "q_scale");
        refused(rig, blocks, rig.inputs.keyQuantization(Quantization.of(scale)), "k_scale");
        refused(rig, blocks, rig.inputs.valueQuantization(Quantization.of(scale)), "v_scale");
      }
      Tensor one = stream.tensor(FP32, 1, 1, 1, 1);
      Quantization offCentre = Quantization.of(one, one);
      badArgument(() -> rig.inputs.queryQuantization(offCentre), "zero point");
      refused(rig, blocks, rig.inputs.keyQuantization(offCentre), "k_zero");
      refused(rig, blocks, rig.inputs.valueQuantization(offCentre), "v_zero");
      refused(rig, blocks, new Rig(stream, dense(1, 8, 8)).inputs, "scale_block");
      rig.runAndVerify();
    }
  }

  @OnEveryGpu
  void aPlanSaysWhyItTakesTheGeneralKernel(Target target) {
    try (DeviceStream stream = target.open()) {
      for (Problem problem : List.of(dense(1, 70, 70).size(72), dense(1, 70, 70).softcap(30))) {
        Plan plan = new Rig(stream, problem.eightBit(EightBit.FP8)).call.plan();
        assertThat(plan.kernelIds()).doesNotContain(Plans.EIGHT_BIT);
        assertThat(plan.fallbackReason()).as("%s", problem).isPresent();
      }
    }
  }

  /** A problem with codes from the caller, and with codes that the call makes. */
  private static List<Problem> bothWays(Supplier<Problem> problem) {
    return List.of(
        problem.get().eightBit(EightBit.FP8.inBlocks(64)).tuned(),
        problem.get().size(128).precisionAtAnyLength(Precision.INT8));
  }

  /** Overwrites an entry that belongs to an empty sequence, so the right result stays the same. */
  private static void corrupt(
      Target target, Supplier<Problem> shape, String name, Function<Rig, Tensor> entryOf) {
    for (Problem problem : bothWays(shape)) {
      Corruption.corruptOnce(target, problem, name, entryOf, 141);
    }
  }

  private static void refused(
      Rig rig, Attention attention, AttentionInputs inputs, String... parts) {
    badArgument(() -> attention.forward(rig.stream, inputs), parts);
  }
}
