package org.flashattn.training;

import static org.bytedeco.pytorch.global.torch.scaled_dot_product_attention;

import org.bytedeco.pytorch.DoubleOptional;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorOptional;
import org.flashattn.Attention;

/** One forward and backward pass: all that differs between the two trainings. */
interface Pass {
  /** Causal attention, with tokens on axis 1 and heads on axis 2. */
  Tensor attend(Tensor q, Tensor k, Tensor v);

  /** The residual stream, as it enters a layer. */
  Tensor enterLayer(Tensor x);

  void backward(Tensor loss);

  /** With PyTorch's own attention. */
  record PyTorch() implements Pass {
    @Override
    public Tensor attend(Tensor q, Tensor k, Tensor v) {
      return scaled_dot_product_attention(
              q.transpose(1, 2),
              k.transpose(1, 2),
              v.transpose(1, 2),
              /* attn_mask= */ new TensorOptional(),
              /* dropout_p= */ 0,
              /* is_causal= */ true,
              /* scale= */ new DoubleOptional(),
              /* enable_gqa= */ true)
          .transpose(1, 2);
    }

    @Override
    public Tensor enterLayer(Tensor x) {
      return x;
    }

    @Override
    public void backward(Tensor loss) {
      loss.backward();
    }
  }

  /** With flashattn. */
  record Flash(AttentionTape tape) implements Pass {
    @Override
    public Tensor attend(Tensor q, Tensor k, Tensor v) {
      return tape.attend(Attention.causal(), q, k, v);
    }

    @Override
    public Tensor enterLayer(Tensor x) {
      return tape.cut(x);
    }

    @Override
    public void backward(Tensor loss) {
      tape.backward(loss);
    }
  }
}
