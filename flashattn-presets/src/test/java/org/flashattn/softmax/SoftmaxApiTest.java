package org.flashattn.softmax;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;
import static org.bytedeco.cuda.global.cudart.cudaGraphExecDestroy;
import static org.bytedeco.cuda.global.cudart.cudaGraphLaunch;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.badState;
import static org.flashattn.fixtures.Expect.nullArgument;
import static org.flashattn.fixtures.Graphs.ok;

import java.util.ArrayList;
import java.util.List;
import org.bytedeco.cuda.cudart.CUgraphExec_st;
import org.flashattn.AttentionResult;
import org.flashattn.Cpu;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.Softmax;
import org.flashattn.SoftmaxResult;
import org.flashattn.Tensor;
import org.flashattn.cuda.Cuda;
import org.flashattn.fixtures.Graphs;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Scores;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Test;

/** {@link Softmax}'s shapes, refusals and repeatability. */
class SoftmaxApiTest {
  private static final Softmax FULL = Softmax.full();

  @Test
  void optionsAreValues() {
    Softmax softmax = Softmax.causal().scale(0.5).diagonal(3);
    assertThat(softmax)
        .isEqualTo(Softmax.causal().diagonal(3).scale(0.5))
        .hasSameHashCodeAs(Softmax.causal().diagonal(3).scale(0.5))
        .isNotEqualTo(softmax.diagonal(4))
        .hasToString("causal, scale=0.5, diagonal=3");
  }

  @OnEveryDevice
  void anyRankAndBroadcastScores(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor row = stream.tensor(FP32, 2).copyFrom(new float[] {0, (float) Math.log(3)});
      SoftmaxResult one = Softmax.causal().apply(stream, row);
      assertThat(one.lse().shape()).isEmpty();
      SoftmaxResult longer = FULL.extend(stream, one, row);
      assertThat(longer.probabilities().toFloatArray())
          .containsExactly(new float[] {0.125f, 0.375f, 0.125f, 0.375f}, within(1e-6f));

      // No two of the seven outer axes can be merged.
      long[] shape = {2, 3, 2, 3, 2, 3, 2, 2};
      Tensor probs = stream.tensor(FP32, shape).transpose(0, 6).transpose(1, 5).transpose(2, 4);
      probs.copyFrom(new float[(int) probs.elements()]);
      FULL.apply(
          stream, row.strided(shape, new long[] {0, 0, 0, 0, 0, 0, 0, 1}), SoftmaxResult.of(probs));
      float[] actual = probs.toFloatArray();
      for (int i = 0; i < actual.length; i++) {
        assertThat(actual[i]).isCloseTo(i % 2 == 0 ? 0.25f : 0.75f, within(1e-6f));
      }
    }
  }

  @OnEveryDevice
  void noRows(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor scores = stream.tensor(BF16, 2, 4, 0, 5);
      SoftmaxResult result = Softmax.causal().apply(stream, scores);
      assertThat(FULL.extend(stream, result, scores).probabilities().shape())
          .containsExactly(2, 4, 0, 10);
      AttentionResult product = FULL.matmul(stream, scores, stream.tensor(FP16, 2, 5, 2, 8));
      assertThat(product.output().shape()).containsExactly(2, 0, 4, 8);
      assertThat(Softmax.merge(stream, product).lse().shape()).containsExactly(0, 4);
      stream.synchronize();
    }
  }

  @OnEveryDevice
  void refusesBadRows(Target target) {
    try (DeviceStream s = target.open()) {
      Tensor scores = s.tensor(BF16, 3, 8);
      Tensor lse = s.tensor(FP32, 3);
      SoftmaxResult old = SoftmaxResult.of(s.tensor(BF16, 3, 4), lse);
      Tensor integers = s.tensor(INT32, 3);
      long allocated = s.allocatedBytes();
      nullArgument(() -> FULL.apply(s, null), "scores");
      nullArgument(() -> FULL.apply(s, scores, null), "into");
      nullArgument(() -> FULL.apply(null, scores), "stream");
      badArgument(() -> FULL.apply(s, integers), "scores has type int32");
      AttentionResult endless =
          AttentionResult.of(
              scores.slice(0, 0, 1).broadcast(1L << 40, 8), lse.slice(0, 0, 1).broadcast(1L << 40));
      badArgument(() -> Softmax.merge(s, endless), "outs", "number of parts");
      badArgument(() -> FULL.apply(s, lse.select(0, 0)), "scores has shape []", "rank 1 or more");
      badArgument(() -> FULL.scale(Double.NaN).apply(s, scores), "scale is");
      badArgument(() -> FULL.diagonal(Long.MIN_VALUE).apply(s, scores), "diagonal is");
      assertThat(s.allocatedBytes()).isEqualTo(allocated);

      badArgument(() -> FULL.apply(s, scores, old), "probs has shape [3, 4]; expected [3, 8]");
      SoftmaxResult wide = SoftmaxResult.of(s.tensor(FP32, 3, 8));
      badArgument(() -> FULL.apply(s, scores, wide), "probs has type fp32; expected bf16");
      badState(wide::lse, "has no lse");
      SoftmaxResult fewer = SoftmaxResult.of(scores, lse.slice(0, 0, 2));
      badArgument(() -> FULL.apply(s, scores, fewer), "lse has shape [2]; expected [3]");
      badArgument(() -> FULL.extend(s, SoftmaxResult.of(scores), scores), "old_lse is missing");
      badArgument(() -> FULL.extend(s, old, scores.slice(0, 0, 2)), "old_probs has shape [3, 4]");
      badArgument(() -> FULL.extend(s, old, wide.probabilities()), "old_probs has type bf16");
      badArgument(() -> FULL.extend(s, old, scores, old), "expected [3, 12]");
    }
  }

  @OnEveryDevice
  void refusesEveryOverlapButWorkInPlace(Target target) {
    try (DeviceStream s = target.open()) {
      Tensor buffer = s.tensor(FP32, 4, 12);
      Tensor square = buffer.slice(1, 0, 4);
      for (Tensor probs : List.of(buffer.slice(1, 1, 5), square.transpose(0, 1))) {
        badArgument(() -> FULL.apply(s, square, SoftmaxResult.of(probs)), "probs overlaps scores");
      }
      Tensor repeated = buffer.slice(0, 0, 1).broadcast(4, 12);
      badArgument(() -> FULL.apply(s, repeated, SoftmaxResult.of(repeated)), "do not overlap");
      SoftmaxResult inScores = SoftmaxResult.of(s.tensor(FP32, 4, 4), square.select(1, 0));
      badArgument(() -> FULL.apply(s, square, inScores), "lse overlaps scores");

      Tensor lses = s.tensor(FP32, 5);
      Tensor lse = lses.slice(0, 0, 4);
      SoftmaxResult old = SoftmaxResult.of(square, lse);
      SoftmaxResult all = SoftmaxResult.of(buffer, lse);
      Tensor rest = buffer.slice(1, 4, 12);
      badArgument(() -> FULL.extend(s, old, buffer.slice(1, 3, 11), all), "probs overlaps scores");
      SoftmaxResult late = SoftmaxResult.of(buffer.slice(1, 1, 5), lse);
      badArgument(() -> FULL.extend(s, late, rest, all), "probs overlaps old_probs");
      SoftmaxResult shifted = SoftmaxResult.of(buffer, lses.slice(0, 1, 5));
      badArgument(() -> FULL.extend(s, old, rest, shifted), "lse overlaps old_lse");

      AttentionResult parts = AttentionResult.of(buffer, lse);
      AttentionResult across = AttentionResult.of(buffer.reshape(48).slice(0, 6, 18));
      badArgument(() -> Softmax.merge(s, parts, across), "out overlaps outs");
      AttentionResult sliding =
          AttentionResult.of(buffer.strided(new long[] {4, 12}, new long[] {6, 1}), lse);
      badArgument(() -> Softmax.merge(s, sliding, across), "outs has", "do not overlap");
      AttentionResult inOuts =
          AttentionResult.of(s.tensor(FP32, 12), square.select(0, 0).select(0, 0));
      badArgument(() -> Softmax.merge(s, parts, inOuts), "lse overlaps outs");
    }
  }

  @OnEveryDevice
  void refusesBadProductsAndMerges(Target target) {
    try (DeviceStream s = target.open()) {
      Tensor scores = s.tensor(BF16, 1, 4, 5, 5);
      Tensor v = s.tensor(BF16, 1, 5, 4, 8);
      Tensor lse = s.tensor(FP32, 1, 5, 4);
      badArgument(() -> FULL.matmul(s, scores.select(0, 0), v), "scores has shape", "rank 4");
      badArgument(() -> FULL.matmul(s, scores, v.slice(1, 0, 4)), "v has shape", "keys of scores");
      badArgument(() -> FULL.matmul(s, scores, v.slice(2, 0, 3)), "v has 3 heads", "divisor");
      badArgument(() -> FULL.matmul(s, scores, s.tensor(BF16, 1, 5, 1, 577)), "head size is 577");
      badArgument(() -> FULL.matmul(s, scores, v, AttentionResult.of(v)), "out overlaps v");
      AttentionResult wide = AttentionResult.of(s.tensor(FP32, 1, 5, 4, 8));
      badArgument(() -> FULL.matmul(s, scores, v, wide), "out has type fp32; expected bf16");
      badArgument(
          () -> FULL.matmul(s, scores, v, wide.withStatistics(lse, lse)), "row_max", "matmul");

      badArgument(() -> Softmax.merge(s, AttentionResult.of(v)), "lses is missing");
      badArgument(() -> Softmax.merge(s, AttentionResult.of(scores, lse)), "lses has shape");
      Tensor vector = lse.reshape(20);
      badArgument(() -> Softmax.merge(s, AttentionResult.of(vector, vector)), "rank 2 or more");
    }
  }

  @Test
  void theNumberOfThreadsChangesNoBit() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      Chain chain = new Chain(stream);
      Cpu.setThreads(1);
      chain.run();
      List<float[]> expected = chain.results();
      for (int threads : new int[] {2, 7}) {
        Cpu.setThreads(threads);
        Chain again = new Chain(stream);
        again.run();
        assertThat(again.results()).containsExactlyElementsOf(expected);
      }
    } finally {
      Cpu.setThreads(0);
    }
  }

  @OnEveryCudaGpu
  void aGraphGivesTheSameBits(Target target) {
    try (DeviceStream stream = target.open()) {
      Chain direct = new Chain(stream);
      direct.run();
      Chain captured = new Chain(stream);
      CUgraphExec_st graph = Graphs.capture(stream, captured::run);
      try {
        for (int replay = 0; replay < 2; replay++) {
          ok(cudaGraphLaunch(graph, Cuda.stream(stream)));
          assertThat(captured.results()).containsExactlyElementsOf(direct.results());
        }
      } finally {
        ok(cudaGraphExecDestroy(graph));
      }
    }
  }

  /** Prepared calls of every operation, on short and long rows. Each reads what the last wrote. */
  private static final class Chain {
    private final List<PreparedCall> calls = new ArrayList<>();
    private final List<Tensor> outputs = new ArrayList<>();
    private final DeviceStream stream;

    Chain(DeviceStream stream) {
      this.stream = stream;
      Scores drawn = new Scores(FP32, 1, 4, 300, 500);
      Tensor scores = stream.tensor(FP32, drawn.shape).copyFrom(drawn.values);
      Softmax sharp = Softmax.causal().scale(30);
      for (long rows : new long[] {1200, 10, 1}) {
        SoftmaxResult result = SoftmaxResult.of(output(rows, 600_000 / rows), output(rows));
        calls.add(sharp.prepare(stream, scores.reshape(rows, 600_000 / rows), result));
        scores = result.probabilities();
      }
      SoftmaxResult old = SoftmaxResult.of(scores, outputs.get(outputs.size() - 1));
      Tensor longer = output(1, 1_200_000);
      calls.add(sharp.prepareExtend(stream, old, scores, SoftmaxResult.of(longer)));
      Tensor v = longer.slice(1, 0, 8000).reshape(1, 500, 1, 16);
      AttentionResult product = AttentionResult.of(output(1, 300, 4, 16), output(1, 300, 4));
      calls.add(sharp.prepareMatmul(stream, outputs.get(0).reshape(drawn.shape), v, product));
      AttentionResult parts =
          AttentionResult.of(product.output().reshape(2, 600, 16), product.lse().reshape(2, 600));
      calls.add(Softmax.prepareMerge(stream, parts, AttentionResult.of(output(600, 16))));
    }

    void run() {
      calls.forEach(PreparedCall::run);
    }

    List<float[]> results() {
      return outputs.stream().map(Tensor::toFloatArray).toList();
    }

    private Tensor output(long... shape) {
      Tensor tensor = stream.tensor(FP32, shape);
      outputs.add(tensor);
      return tensor;
    }
  }
}
