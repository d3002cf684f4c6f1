package org.flashattn.training;

import static org.assertj.core.api.Assertions.assertThat;

import org.junit.jupiter.api.Test;

class TrainingTest {
  @Test
  void learnsAsWithPyTorchsAttention() {
    Curves curves = new Curves(Main.STEPS);

    assertThat(curves.calls()).isEqualTo(Main.STEPS * Transformer.LAYERS);
    assertThat(curves.gap()).isLessThanOrEqualTo(Curves.TOLERANCE);
    assertThat(curves.lastLoss()).isLessThan(Math.log(Training.VOCABULARY) / 10);
  }
}
