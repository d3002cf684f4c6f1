package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.E5M2;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.DataType.INT8;
import static org.flashattn.DataType.UINT4X2;
import static org.flashattn.DataType.UINT8;
import static org.flashattn.fixtures.Expect.badArgument;

import java.util.List;
import java.util.Random;
import org.flashattn.Append;
import org.flashattn.AppendInputs;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Quantization;
import org.flashattn.Tensor;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** Fitting scales and zero points to samples. */
@Tag("kernels")
class QuantizationTest {
  @OnEveryDevice
  void theTypesRangeJustCoversEachChannel(Target target) {
    try (DeviceStream stream = target.open()) {
      // Three tokens of one head, stored channels first.
      float[] values = {-10, 20, 0, 30, 90, 45};
      Tensor samples = stream.tensor(BF16, 2, 1, 3).copyFrom(values).transpose(0, 2);

      Quantization nibbles = Quantization.calibrate(stream, UINT4X2, samples);
      assertThat(nibbles.scale().shape()).containsExactly(1, 1, 1, 2);
      assertThat(nibbles.scale().toFloatArray()).containsExactly(2, 4);
      assertThat(nibbles.zero().orElseThrow().toFloatArray()).containsExactly(5, -7.5f);

      Quantization fp8 = Quantization.calibrate(stream, E4M3, samples);
      assertThat(fp8.scale().toFloatArray()).containsExactly(20f / 448, 90f / 448);
      assertThat(fp8.zero()).isEmpty();
    }
  }

  @OnEveryDevice
  void samplesComeBackFromACacheWithinHalfAStep(Target target) {
    int tokens = 50;
    int width = 2 * 8;
    Random random = new Random(2);
    float[] values = new float[tokens * width];
    for (int i = 0; i < values.length; i++) {
      // Channel 0 is always 0 and channel 1 always 3. The others differ in centre and in spread.
      int channel = i % width;
      values[i] =
          channel < 2 ? 3f * channel : (float) (channel - 8 + channel * random.nextGaussian());
    }
    try (DeviceStream stream = target.open()) {
      Tensor samples = stream.tensor(FP32, tokens, 1, 2, 8).copyFrom(values);
      for (DataType type : List.of(INT8, UINT8, UINT4X2, E4M3, E5M2)) {
        Quantization quantization = Quantization.calibrate(stream, type, samples);
        float[] scales = quantization.scale().toFloatArray();
        float[] back = storeAndRead(stream, type, quantization, samples);
        for (int i = 0; i < values.length; i++) {
          float scale = scales[i % width];
          float halfStep =
              switch (type) {
                case E4M3 -> Math.max(Math.abs(values[i]) / 16, scale / 1024);
                case E5M2 -> Math.max(Math.abs(values[i]) / 8, scale / 131_072);
                default -> scale / 2;
              };
          assertThat(back[i])
              .as("%s, element %s", type, i)
              .isCloseTo(values[i], within(1.001f * halfStep));
        }
      }
    }
  }

  @Test
  void readsSamplesThatAreLargerThanTheStagingArea() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      Tensor row = stream.tensor(FP32, 1, 3).copyFrom(new float[] {127, -254, 0});
      Quantization fit = Quantization.calibrate(stream, INT8, row.broadcast(1_000_001, 1, 3));
      assertThat(fit.scale().toFloatArray()).containsExactly(1, 2, 2);
    }
  }

  @Test
  void refusesBadSamplesAndLeaksNothing() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      Tensor nan = stream.tensor(FP32, 1, 2).copyFrom(new float[] {1, Float.NaN});
      Tensor infinite = stream.tensor(BF16, 1, 1).copyFrom(new float[] {Float.NEGATIVE_INFINITY});
      Tensor integers = stream.tensor(INT32, 1, 2);
      long before = stream.allocatedBytes();
      badArgument(() -> Quantization.calibrate(stream, BF16, nan), "stored is BF16");
      badArgument(() -> Quantization.calibrate(stream, INT8, nan), "NaN at element 1");
      badArgument(() -> Quantization.calibrate(stream, E4M3, nan), "NaN at element 1");
      badArgument(() -> Quantization.calibrate(stream, UINT8, infinite), "-Infinity at element 0");
      badArgument(() -> Quantization.calibrate(stream, INT8, integers), "samples is INT32");
      badArgument(() -> Quantization.calibrate(stream, INT8, nan.select(0, 0)), "heads, channels");
      badArgument(() -> Quantization.calibrate(stream, INT8, nan.broadcast(0, 1, 2)), "one token");
      assertThat(stream.allocatedBytes()).isEqualTo(before);
    }
  }

  /** Makes each token a sequence of its own, whose attention is therefore its stored value. */
  private static float[] storeAndRead(
      DeviceStream stream, DataType type, Quantization quantization, Tensor tokens) {
    long[] shape = tokens.shape();
    shape[3] = CacheFormat.elements(type, shape[3]);
    Tensor k = stream.tensor(type, shape);
    Tensor v = stream.tensor(type, shape);
    Tensor lengths = stream.tensor(INT32, shape[0]).copyFrom(new int[(int) shape[0]]);
    Append.plain()
        .run(
            stream,
            AppendInputs.of(tokens, tokens, k, v, lengths)
                .keyQuantization(quantization)
                .valueQuantization(quantization));
    AttentionInputs inputs =
        AttentionInputs.of(tokens, k, v)
            .keyQuantization(quantization)
            .valueQuantization(quantization);
    return Attention.full().scale(0).forward(stream, inputs).output().toFloatArray();
  }
}
