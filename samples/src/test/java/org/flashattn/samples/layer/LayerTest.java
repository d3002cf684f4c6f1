package org.flashattn.samples.layer;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;

import java.util.List;
import java.util.Map;
import org.flashattn.AttentionGradients;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Precision;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

class LayerTest {
  private static final List<LayerShape> SHAPES =
      List.of(
          LayerShape.dense(2, 70, 4, 2, 64, Mask.FULL),
          LayerShape.dense(2, 70, 2, 2, 64, Mask.sliding(9)),
          new LayerShape(List.of(5, 90, 33), 4, 1, 64, Mask.CAUSAL));

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void measuresWhatQuantisationLoses(Device device) {
    try (RandomPool pool = new RandomPool(device);
        DeviceStream stream = device.newStream()) {
      LayerShape shape = LayerShape.dense(2, 200, 4, 2, 64, Mask.CAUSAL);
      Layer layer = Layer.random(stream, shape, DataType.BF16, pool);
      layer.prepare().run();
      assertThat(layer.deviation(4).overall()).isBetween(1e-4, 0x1p-8);
      for (Precision precision : new Precision[] {Precision.INT8, Precision.FP8}) {
        layer.prepareQuantised(precision).run();
        assertThat(layer.check(precision)).isPositive();
        assertThatIllegalStateException().isThrownBy(layer::check);
        Deviation deviation = layer.deviation(4);
        assertThat(deviation.overall()).isBetween(0.02, 0.08).isLessThan(deviation.worstHead());
      }
    }
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void theCheckTellsRightFromWrong(Device device) {
    try (RandomPool numbers = new RandomPool(device);
        DeviceStream stream = device.newStream()) {
      for (LayerShape shape : SHAPES) {
        Layer layer = Layer.random(stream, shape, DataType.BF16, numbers);
        layer.prepare().run();
        assertThat(layer.check()).isStrictlyBetween(0.0, 0.01);
        numbers.fill(layer.k());
        assertThatIllegalStateException().isThrownBy(layer::check).withMessageContaining("wrong");
      }
    }
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void theCheckFollowsTheScoring(Device device) {
    try (RandomPool numbers = new RandomPool(device);
        DeviceStream stream = device.newStream()) {
      LayerShape shape = LayerShape.dense(2, 70, 4, 2, 64, Mask.CAUSAL);
      Layer plain = Layer.random(stream, shape, DataType.FP32, numbers);
      for (Scoring scoring : List.of(Scoring.SOFTCAP, Scoring.ALIBI, Scoring.DROPOUT)) {
        plain.with(scoring).prepare().run();
        assertThat(plain.with(scoring).check()).isLessThan(1e-4);
        assertThatIllegalStateException().isThrownBy(plain::check).withMessageContaining("wrong");
      }
      Layer biased = plain.withBias(numbers);
      biased.prepare().run();
      assertThat(biased.check()).isLessThan(1e-4);
      assertThatIllegalStateException().isThrownBy(plain::check).withMessageContaining("wrong");
    }
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void theCheckOfGradientsTellsRightFromWrong(Device device) {
    try (RandomPool numbers = new RandomPool(device);
        DeviceStream stream = device.newStream()) {
      for (LayerShape shape : SHAPES) {
        BackwardLayer layer = new BackwardLayer(stream, shape, DataType.BF16, numbers);
        AttentionGradients gradients = layer.gradients();
        Map.of("dq", gradients.q(), "dk", gradients.k(), "dv", gradients.v())
            .forEach(
                (name, gradient) -> {
                  layer.prepare(/* deterministic= */ false).run();
                  assertThat(layer.check()).isStrictlyBetween(0.0, 0.01);
                  gradient.copyFrom(tooLarge(gradient.toFloatArray()));
                  assertThatIllegalStateException()
                      .isThrownBy(layer::check)
                      .withMessageContaining("wrong result: " + name);
                });
      }
    }
  }

  private static float[] tooLarge(float[] values) {
    float[] larger = new float[values.length];
    for (int i = 0; i < values.length; i++) {
      larger[i] = 1.05f * values[i];
    }
    return larger;
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void pagedLayersPassTheirCheck(Device device) {
    LayerShape shape = LayerShape.dense(3, 700, 4, 2, 64, Mask.CAUSAL);
    try (RandomPool numbers = new RandomPool(device);
        DeviceStream stream = device.newStream()) {
      for (DataType type :
          List.of(DataType.BF16, DataType.E4M3, DataType.UINT8, DataType.UINT4X2)) {
        for (int queries : new int[] {1, 70}) {
          PagedLayer layer = new PagedLayer(stream, shape, queries, type, numbers);
          layer.prepare().run();
          assertThat(layer.check()).isStrictlyBetween(0.0, 0.01);
        }
      }
    }
  }
}
