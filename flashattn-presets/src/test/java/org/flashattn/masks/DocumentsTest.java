package org.flashattn.masks;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.INT32;

import java.util.Arrays;
import java.util.List;
import java.util.stream.IntStream;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DeviceStream;
import org.flashattn.Ranges;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

/**
 * NVIDIA GPUs run long batches of packed documents as ragged ones, if the ranges are just that. All
 * scores are 0 here, so a row's output is the mean of the values that it sees, and those share its
 * gradient evenly.
 */
@Tag("kernels")
class DocumentsTest {
  private static final int TOKENS = 1100;
  private static final int ROWS = 2 * TOKENS;
  private static final int SIZE = 8;

  @Tag("racecheck")
  @ParameterizedTest(name = "{displayName} on {0}")
  @MethodSource("org.flashattn.fixtures.Target#hardware")
  void withPaddingAfterThem(Target target) {
    try (DeviceStream stream = target.open()) {
      verify(stream, boundsOf(stream, 300, 1, 470, 129));
    }
  }

  @ParameterizedTest(name = "{displayName} on {0}")
  @MethodSource("org.flashattn.fixtures.Target#hardware")
  void whenTheyAreShortOrOneBoundIsOff(Target target) {
    try (DeviceStream stream = target.open()) {
      verify(stream, boundsOf(stream, IntStream.generate(() -> 11).limit(100).toArray()));
      for (int token : new int[] {0, 299, 300, 301, 500, 899, 900, TOKENS, ROWS - 1}) {
        for (int bound = 0; bound < 2; bound++) {
          int[] bounds = boundsOf(stream, 300, 1, 470, 129);
          bounds[2 * token + bound] += 2;
          verify(stream, bounds);
        }
      }
    }
  }

  /** The second sequence is one document. */
  private static int[] boundsOf(DeviceStream stream, int... lengths) {
    return Ranges.documents(stream, TOKENS, lengths, new int[] {TOKENS}).toIntArray();
  }

  private static void verify(DeviceStream stream, int[] bounds) {
    float[] values = new float[ROWS * SIZE];
    for (int i = 0; i < values.length; i++) {
      values[i] = valueOf(i / SIZE);
    }
    Tensor zeros = stream.tensor(FP16, 2, TOKENS, 1, SIZE).copyFrom(new float[values.length]);
    Tensor v = stream.tensor(FP16, zeros.shape()).copyFrom(values);
    AttentionInputs inputs =
        AttentionInputs.of(zeros, zeros, v)
            .ranges(stream.tensor(INT32, 2, 1, TOKENS, 1, 2).copyFrom(bounds));
    for (boolean causal : List.of(false, true)) {
      float[] out = new float[values.length];
      float[] lse = new float[ROWS];
      double[] shares = new double[ROWS];
      for (int row = 0; row < ROWS; row++) {
        int end = Math.min(bounds[2 * row + 1], causal ? row % TOKENS + 1 : TOKENS);
        int count = Math.max(end - bounds[2 * row], 0);
        double sum = 0;
        for (int key = bounds[2 * row]; key < end; key++) {
          sum += valueOf(row / TOKENS * TOKENS + key);
          shares[row / TOKENS * TOKENS + key] += valueOf(row) / count;
        }
        Arrays.fill(out, row * SIZE, (row + 1) * SIZE, (float) (sum / Math.max(count, 1)));
        lse[row] = (float) Math.log(count);
      }
      float[] dv = new float[values.length];
      for (int i = 0; i < dv.length; i++) {
        dv[i] = (float) shares[i / SIZE];
      }
      Attention attention = causal ? Attention.causal() : Attention.full();
      try (AttentionResult result = attention.forward(stream, inputs);
          AttentionGradients gradients =
              AttentionGradients.of(spoilt(stream), spoilt(stream), spoilt(stream))) {
        attention.backward(stream, inputs, result, AttentionResult.of(v), gradients);
        assertThat(gradients.q().toFloatArray()).containsOnly(new float[] {0}, within(0f));
        assertThat(gradients.k().toFloatArray()).containsOnly(new float[] {0}, within(0f));
        assertThat(gradients.v().toFloatArray()).containsExactly(dv, within(2e-2f));
        assertThat(result.output().toFloatArray()).containsExactly(out, within(4e-3f));
        assertThat(result.lse().toFloatArray()).containsExactly(lse, within(1e-4f));
      }
    }
  }

  private static Tensor spoilt(DeviceStream stream) {
    float[] numbers = new float[ROWS * SIZE];
    Arrays.fill(numbers, Float.NaN);
    return stream.tensor(FP16, 2, TOKENS, 1, SIZE).copyFrom(numbers);
  }

  private static float valueOf(int token) {
    return token % 331 / 128f;
  }
}
