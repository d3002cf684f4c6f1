package org.flashattn.samples.examples.generate;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.SplittableRandom;
import java.util.function.IntToDoubleFunction;
import java.util.stream.IntStream;
import org.flashattn.Backend;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedClass;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.Arguments;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.MethodSource;
import org.junit.jupiter.params.provider.ValueSource;

/** Each operation against fp64, on the CPU and on any NVIDIA GPU. */
@ParameterizedClass
@MethodSource("devicesAndTypes")
class ArithmeticTest {
  private static final int ROWS = 3;

  private final SplittableRandom random = new SplittableRandom(1);
  private final Device device;
  private final DataType type;
  private DeviceStream stream;
  private Arithmetic math;

  ArithmeticTest(Device device, DataType type) {
    this.device = device;
    this.type = type;
  }

  static List<Arguments> devicesAndTypes() {
    List<Arguments> all = new ArrayList<>(List.of(Arguments.of(Device.cpu(), DataType.FP32)));
    Device best = Device.best();
    if (!best.isCpu() && best.backend() != Backend.ROCM) {
      all.add(Arguments.of(best, DataType.FP32));
      all.add(Arguments.of(best, DataType.BF16));
    }
    return all;
  }

  @BeforeEach
  void open() {
    stream = device.newStream();
    math = device.isCpu() ? new CpuArithmetic() : new CudaArithmetic(stream, type);
  }

  @AfterEach
  void close() {
    math.close();
    stream.close();
  }

  @ParameterizedTest
  @CsvSource({"1, 21, 0", "1, 21, 1", "1, 24, 0", "1, 24, 1", "1, 4104, 1", "5, 21, 0", "5, 24, 1"})
  void multiplies(int rows, int inputs, float keep) {
    int outputs = 37;
    Tensor x = draw(rows, inputs);
    Tensor weight = drawScaled(1 / Math.sqrt(inputs), outputs, inputs);
    Tensor y = draw(rows, outputs);
    float[] xs = x.toFloatArray();
    float[] weights = weight.toFloatArray();
    float[] before = y.toFloatArray();
    math.multiply(x, weight, keep, y);
    assertRounds(
        y,
        i ->
            keep * before[i]
                + IntStream.range(0, inputs)
                    .mapToDouble(
                        j ->
                            (double) xs[i / outputs * inputs + j]
                                * weights[i % outputs * inputs + j])
                    .sum());
  }

  @Test
  void aProductThatKeepsNothingIgnoresWhatYHeld() {
    Tensor y = draw(1, 1).copyFrom(new float[] {Float.NaN});
    math.multiply(drawScaled(0, 1, 8), draw(1, 8), 0, y);
    assertRounds(y, i -> 0);
  }

  @Test
  void embedsTokensAndSurvivesOneThatWasNotFound() {
    int[] tokens = {6, 0, 6, -1};
    Tensor table = draw(7, 300);
    Tensor y = draw(4, 300);
    math.embed(math.stream().tensor(DataType.INT32, 4).copyFrom(tokens), table, y);
    for (int row = 0; row < 3; row++) {
      assertThat(y.select(0, row).toFloatArray())
          .isEqualTo(table.select(0, tokens[row]).toFloatArray());
    }
  }

  @ParameterizedTest
  @CsvSource({
    "3, 2, 70",
    "2, 3, 8999",
    "3, 3, 70",
    "-2, -3, 70",
    "-3, -2, 8999",
    "-0.0, 0, 70",
    "-1, 1e-3, 8999",
    "3, NaN, -1",
    "Infinity, 3, -1",
    "3, -Infinity, -1"
  })
  void findsTheFirstOfTheLikeliest(float at70, float atTheEnd, int expected) {
    float[] values = new float[9000];
    Arrays.fill(values, -5);
    values[70] = at70;
    values[8999] = atTheEnd;
    Tensor token = math.stream().tensor(DataType.INT32, 1);
    math.likeliest(math.stream().tensor(DataType.FP32, 1, 9000).copyFrom(values), token);
    assertThat(token.toIntArray()).containsExactly(expected);
  }

  @Test
  void addsABiasToEachRow() {
    Tensor bias = draw(300);
    Tensor y = draw(ROWS, 300);
    float[] terms = bias.toFloatArray();
    float[] before = y.toFloatArray();
    math.add(bias, y);
    assertRounds(y, i -> (double) before[i] + terms[i % 300]);
  }

  @ParameterizedTest
  @ValueSource(ints = {2, 24, 80, 1024, 2500})
  void normalisesTwoRunsOfEachRowInPlaceAndLeavesTheThird(int length) {
    Tensor rows = draw(ROWS, 3L * length);
    Tensor gain = draw(length);
    float[] before = rows.toFloatArray();
    float[] gains = gain.toFloatArray();
    double[] squares = new double[3 * ROWS];
    for (int i = 0; i < before.length; i++) {
      squares[i / length] += (double) before[i] * before[i] / length;
    }
    Tensor part = rows.slice(1, 0, 2 * length);
    math.normalise(part, gain, 0.1, part);
    assertRounds(
        rows,
        i ->
            i / length % 3 == 2
                ? before[i]
                : before[i] / Math.sqrt(squares[i / length] + 0.1) * gains[i % length]);
  }

  @Test
  void gatesEvenWhereTheExponentialOverflows() {
    Tensor x = draw(ROWS, 600);
    x.select(0, 0).slice(0, 0, 2).copyFrom(new float[] {-200, 200});
    Tensor y = draw(ROWS, 300);
    float[] xs = x.toFloatArray();
    math.gate(x, y);
    assertRounds(
        y,
        i -> {
          int gate = i / 300 * 600 + i % 300;
          return xs[gate] / (1 + Math.exp(-xs[gate])) * xs[gate + 300];
        });
  }

  @Test
  void recordedWorkRunsOnlyWhenAskedAndOnThePresentContents() {
    Tensor bias = draw(2);
    Tensor y = draw(1, 2).copyFrom(new float[] {1, 2});
    Runnable work = math.record(() -> math.add(bias, y));
    bias.copyFrom(new float[] {10, 20});
    work.run();
    work.run();
    assertThat(y.toFloatArray()).containsExactly(21, 42);
  }

  private Tensor draw(long... shape) {
    return drawScaled(1, shape);
  }

  private Tensor drawScaled(double scale, long... shape) {
    Tensor tensor = math.stream().tensor(type, shape);
    float[] values = new float[(int) tensor.elements()];
    for (int i = 0; i < values.length; i++) {
      values[i] = (float) (scale * random.nextGaussian());
    }
    return tensor.copyFrom(values);
  }

  /** Allows the error of sums in fp32, and one rounding to the type. */
  private void assertRounds(Tensor actual, IntToDoubleFunction exact) {
    float[] values = actual.toFloatArray();
    double relative = type == DataType.BF16 ? 0x1p-8 : 1e-6;
    for (int i = 0; i < values.length; i++) {
      double expected = exact.applyAsDouble(i);
      assertThat((double) values[i])
          .as("element %s", i)
          .isCloseTo(expected, within(1e-5 + relative * Math.abs(expected)));
    }
  }
}
