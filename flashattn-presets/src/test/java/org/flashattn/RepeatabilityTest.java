package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.Problem.Side.ragged;
import static org.flashattn.Problem.dense;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;

import java.util.Arrays;
import java.util.List;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

/** A result depends on the call alone, and not on what ran before. */
@Tag("kernels")
class RepeatabilityTest {
  @ParameterizedTest(name = "{displayName} on {0}")
  @MethodSource("org.flashattn.Target#all")
  void repeatsGiveTheSameBits(Target target) {
    for (Problem problem :
        List.of(
            dense(2, 200, 260).size(128).causal(),
            new Problem(ragged(300, 0, 77), ragged(130, 5, 400)).type(FP16).heads(4, 1),
            dense(1, 100, 200).type(FP32).size(20))) {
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
}
