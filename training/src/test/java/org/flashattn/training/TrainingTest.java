package org.flashattn.training;

import static org.assertj.core.api.Assertions.assertThat;

import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.junit.jupiter.api.AutoClose;
import org.junit.jupiter.api.Test;

class TrainingTest {
  @AutoClose private final TorchBridge bridge = new TorchBridge();

  @Test
  void learnsAsWithPyTorchsAttention() {
    Curves curves = new Curves(Main.STEPS, this::flash);

    assertThat(curves.gap()).isLessThanOrEqualTo(Curves.TOLERANCE);
    assertThat(curves.lastLoss()).isLessThan(Math.log(Training.VOCABULARY) / 10);
  }

  @Test
  void aWrongKeyGradientPartsTheCurves() {
    assertThat(new Curves(20, () -> new HalvedKeyGradient(flash())).agree()).isFalse();
  }

  private Pass flash() {
    return new Pass.Flash(new AttentionTape(bridge));
  }

  private record HalvedKeyGradient(Pass pass) implements Pass {
    @Override
    public Tensor attend(Tensor q, Tensor k, Tensor v) {
      return pass.attend(q, k.add(k.detach()).div(new Scalar(2)), v);
    }

    @Override
    public Tensor enterLayer(Tensor x) {
      return pass.enterLayer(x);
    }

    @Override
    public void backward(Tensor loss) {
      pass.backward(loss);
    }
  }
}
