package org.flashattn.samples.layer;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;

import java.util.List;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

class LayerTest {
  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void theCheckTellsRightFromWrong(Device device) {
    List<LayerShape> shapes =
        List.of(
            LayerShape.dense(2, 70, 4, 2, 64, Mask.FULL),
            LayerShape.dense(2, 70, 2, 2, 64, Mask.sliding(9)),
            new LayerShape(List.of(5, 90, 33), 4, 1, 64, Mask.CAUSAL));
    try (RandomPool numbers = new RandomPool(device);
        DeviceStream stream = device.newStream()) {
      for (LayerShape shape : shapes) {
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
      for (Scoring scoring : List.of(Scoring.SOFTCAP, Scoring.ALIBI)) {
        plain.with(scoring).prepare().run();
        assertThat(plain.with(scoring).check()).isLessThan(1e-4);
        assertThatIllegalStateException().isThrownBy(plain::check).withMessageContaining("wrong");
      }
    }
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
