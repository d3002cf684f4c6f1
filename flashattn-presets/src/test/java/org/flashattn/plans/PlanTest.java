package org.flashattn.plans;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.KernelId.Kind.DECODE;
import static org.flashattn.KernelId.Kind.FORWARD;
import static org.flashattn.fixtures.Plans.unfitForTunedKernels;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;

import java.util.List;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.Backend;
import org.flashattn.Cpu;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.KernelId;
import org.flashattn.KernelId.Kind;
import org.flashattn.Plan;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Drafts;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryGpu;
import org.flashattn.fixtures.Plans;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;

/** Which kernel a call takes, and how much memory. */
class PlanTest {
  @OnEveryGpu
  void alignedSixteenBitSizesTakeTheTunedKernel(Target target) {
    try (DeviceStream stream = target.open()) {
      for (DataType type : List.of(FP16, BF16)) {
        Tensor rows = stream.tensor(type, 2, 100, 4, 256);
        for (int size = 8; size <= 256; size += 8) {
          Tensor x = rows.slice(3, 0, size);
          assertTuned(stream, x, x);
        }
        assertTuned(stream, rows.slice(3, 0, 192), rows.slice(3, 128, 256));
        Tensor headsFirst = stream.tensor(type, 2, 4, 100, 64).transpose(1, 2);
        assertTuned(stream, headsFirst, headsFirst);
      }
    }
  }

  @OnEveryCudaGpu
  void oddAndWideSixteenBitRowsTakeTunedKernels(Target target) {
    try (DeviceStream stream = target.open()) {
      for (Tensor x : Plans.oddOrWide(stream)) {
        Plan plan = Attention.causal().explain(stream, AttentionInputs.of(x, x, x));
        assertThat(plan.fallbackReason()).as("the reason for %s", x).isEmpty();
      }
    }
  }

  @OnEveryGpu
  void everythingElseTakesTheGeneralKernelAndSaysWhy(Target target) {
    try (DeviceStream stream = target.open()) {
      for (Tensor x : unfitForTunedKernels(stream)) {
        Plan plan = Attention.causal().explain(stream, AttentionInputs.of(x, x, x));
        assertThat(plan.isTuned()).as("%s is tuned: %s", x, plan).isFalse();
        assertThat(plan.kernelIds()).as("the kernels of %s", x).contains(Plans.general(FORWARD));
        assertThat(plan.fallbackReason().orElseThrow()).as("the reason for %s", x).isNotBlank();
      }
    }
  }

  @OnEveryGpu
  void fewQueriesTakeTheDecodingKernelUnlessTheCallIsSmall(Target target) {
    for (Side keys : List.of(Side.dense(2, 300), padded(0, 300, 9), paged(16, 300, 9))) {
      boolean isSmall = target.device().backend() == Backend.SM90 && keys.form() != Side.Form.PAGED;
      for (int queries : new int[] {1, 4}) {
        for (int group : new int[] {1, 16}) {
          assertThat(tunedKinds(target, decoding(queries, keys).heads(group, 1)))
              .containsOnly(isSmall ? FORWARD : DECODE);
        }
      }
    }
  }

  @OnEveryGpu
  void longerSixteenBitPromptsTakeTheForwardKernel(Target target) {
    for (Side keys : List.of(padded(0, 300, 9), paged(16, 300, 9), paged(256, 300, 9))) {
      for (int queries : new int[] {17, 200}) {
        assertThat(tunedKinds(target, decoding(queries, keys).featured().chunk(64).statistics()))
            .containsOnly(FORWARD);
      }
    }
  }

  @OnEveryGpu
  void aMixedBatchTakesBoth(Target target) {
    for (Side keys : List.of(padded(0, 300, 9), paged(16, 300, 9))) {
      assertThat(tunedKinds(target, new Problem(Side.ragged(200, 1), keys)))
          .containsOnly(FORWARD, DECODE);
    }
  }

  @OnEveryGpu
  void quantisedCachesTakeTunedKernels(Target target) {
    for (DataType type : CacheFormat.TYPES) {
      for (Per scales : Per.PRESENT) {
        Side keys = paged(16, 90, 9);
        assertThat(tunedKinds(target, decoding(1, keys).cache(type, scales))).containsOnly(DECODE);
        for (DataType queries : List.of(BF16, FP16)) {
          assertThat(tunedKinds(target, decoding(70, keys).cache(type, scales).type(queries)))
              .startsWith(FORWARD);
        }
      }
    }
  }

  @OnEveryGpu
  void cachesThatCannotBeDecodedAreGatheredOrSayWhyNot(Target target) {
    Side keys = paged(16, 90, 9);
    CacheFormat int8 = CacheFormat.of(DataType.INT8, Per.HEAD);
    CacheFormat tokenZeros = new CacheFormat(DataType.UINT8, Per.TOKEN, Per.TOKEN);
    assertThat(plan(target, decoding(1, keys).cache(int8, int8).type(FP32)).fallbackReason())
        .isPresent();
    for (Problem problem :
        List.of(
            decoding(1, keys).cache(int8, int8).size(72),
            decoding(1, keys).cache(int8, CacheFormat.of(DataType.E4M3, Per.HEAD)),
            decoding(1, keys).cache(tokenZeros, tokenZeros))) {
      Plan plan = plan(target, problem);
      if (target.device().backend() == Backend.ROCM) {
        assertThat(plan.fallbackReason()).as("the reason for %s", problem).isPresent();
      } else {
        assertThat(plan.kernelIds())
            .as("the kernels of %s", problem)
            .extracting(KernelId::kind)
            .containsExactly(Kind.GATHER, FORWARD);
      }
    }
  }

  @OnEveryCudaGpu
  void chunksDraftsAndSharedPrefixesTakeTheKernelForChunks(Target target) {
    for (Problem problem :
        List.of(
            decoding(128, paged(16, 32768)).heads(4, 1),
            decoding(8, paged(16, 8192, 8192, 8192, 8192)).heads(16, 2).size(128),
            decoding(7, paged(16, 300, 9)).drafts(Drafts.BUSHY),
            decoding(1, paged(16, 600, 600)).sharing(32))) {
      assertThat(tunedKinds(target, problem)).as("%s", problem).containsExactly(Kind.CHUNK);
    }
  }

  @OnEveryDevice
  void preparedCallsShareTheWorkspaceThatExplainGives(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor x = stream.tensor(BF16, 1, 300, 2, 64);
      AttentionInputs inputs = AttentionInputs.of(x, x, x);
      AttentionResult into = AttentionResult.of(stream.tensor(BF16, x.shape()));
      long before = stream.allocatedBytes();

      Plan plan = Attention.causal().explain(stream, inputs);
      assertThat(stream.allocatedBytes()).isEqualTo(before);
      for (int i = 0; i < 2; i++) {
        PreparedCall call = Attention.causal().prepare(stream, inputs, into);
        assertThat(Plans.areAlike(call.plan(), plan)).as("%s is %s", call.plan(), plan).isTrue();
        assertThat(stream.allocatedBytes()).isEqualTo(before + plan.workspaceBytes());
      }
    }
  }

  /** The scores would take 512 GiB. */
  @OnEveryDevice
  void noScoreMatrixIsStored(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor x = stream.tensor(BF16, 1, 131_072, 8, 128);
      Plan plan = Attention.causal().explain(stream, AttentionInputs.of(x, x, x));
      long limit = target.device().isCpu() ? Cpu.threads() * (1L << 20) : 64L << 20;
      assertThat(plan.workspaceBytes()).isLessThan(limit);
    }
  }

  private static Plan plan(Target target, Problem problem) {
    try (DeviceStream stream = target.open()) {
      return problem.attention().explain(stream, new Rig(stream, problem).inputs);
    }
  }

  private static List<Kind> tunedKinds(Target target, Problem problem) {
    Plan plan = plan(target, problem);
    assertThat(plan.fallbackReason()).as("the reason for %s", problem).isEmpty();
    return Plans.attentionKinds(plan);
  }

  private static void assertTuned(DeviceStream stream, Tensor keys, Tensor values) {
    AttentionInputs inputs = AttentionInputs.of(keys, keys, values);
    assertThat(Attention.causal().explain(stream, inputs).isTuned()).isTrue();
    // Invariance keeps so small a call from the kernel for short sequences.
    Plan plan = Attention.causal().batchInvariant().explain(stream, inputs);
    assertThat(plan.fallbackReason()).as("the reason for %s", keys).isEmpty();
    assertThat(plan.isTuned()).isTrue();
    assertThat(plan.kernelIds())
        .as("the kernels of %s", keys)
        .contains(Plans.tuned(FORWARD, stream.device()));
  }
}
