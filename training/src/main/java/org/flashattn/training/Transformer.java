package org.flashattn.training;

import static org.bytedeco.pytorch.global.torch.embedding;
import static org.bytedeco.pytorch.global.torch.gelu;
import static org.bytedeco.pytorch.global.torch.randn;
import static org.bytedeco.pytorch.global.torch.rms_norm;
import static org.bytedeco.pytorch.global.torch.scaled_dot_product_attention;

import java.util.ArrayList;
import java.util.List;
import org.bytedeco.pytorch.DoubleOptional;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorOptional;
import org.bytedeco.pytorch.TensorVector;

/** A small causal transformer with grouped heads, initialised from PyTorch's generator. */
final class Transformer {
  static final int LAYERS = 2;

  private static final int QUERY_HEADS = 4;
  private static final int KEY_HEADS = 2;
  private static final int HEAD_SIZE = 16;
  private static final int WIDTH = QUERY_HEADS * HEAD_SIZE;
  private static final int HIDDEN = 2 * WIDTH;

  private record Layer(Tensor qkv, Tensor merge, Tensor up, Tensor down) {}

  private final TensorVector parameters = new TensorVector();
  private final List<Layer> layers = new ArrayList<>();
  private final Tensor symbols;
  private final Tensor positions;
  private final Tensor classifier;

  Transformer(int vocabulary, int length) {
    symbols = parameter(vocabulary, WIDTH);
    positions = parameter(length, WIDTH);
    for (int i = 0; i < LAYERS; i++) {
      layers.add(
          new Layer(
              parameter(WIDTH, (QUERY_HEADS + 2 * KEY_HEADS) * HEAD_SIZE),
              parameter(WIDTH, WIDTH),
              parameter(WIDTH, HIDDEN),
              parameter(HIDDEN, WIDTH)));
    }
    classifier = parameter(WIDTH, vocabulary);
  }

  TensorVector parameters() {
    return parameters;
  }

  /** From tokens [B, length] to the logits of their successors, [B, length, vocabulary]. */
  Tensor logits(Tensor tokens) {
    Tensor x = embedding(symbols, tokens).add(positions);
    for (Layer layer : layers) {
      // q, k and v are strided views of one product.
      Tensor heads = normalize(x).matmul(layer.qkv()).unflatten(2, -1, HEAD_SIZE).transpose(1, 2);
      Tensor q = heads.narrow(1, 0, QUERY_HEADS);
      Tensor k = heads.narrow(1, QUERY_HEADS, KEY_HEADS);
      Tensor v = heads.narrow(1, QUERY_HEADS + KEY_HEADS, KEY_HEADS);
      x = x.add(attend(q, k, v).transpose(1, 2).flatten(2, 3).matmul(layer.merge()));
      x = x.add(gelu(normalize(x).matmul(layer.up())).matmul(layer.down()));
    }
    return normalize(x).matmul(classifier);
  }

  private static Tensor attend(Tensor q, Tensor k, Tensor v) {
    return scaled_dot_product_attention(
        q,
        k,
        v,
        /* attn_mask= */ new TensorOptional(),
        /* dropout_p= */ 0,
        /* is_causal= */ true,
        /* scale= */ new DoubleOptional(),
        /* enable_gqa= */ true);
  }

  private static Tensor normalize(Tensor x) {
    return rms_norm(x, WIDTH);
  }

  private Tensor parameter(int rows, int columns) {
    Tensor weights = randn(rows, columns).div(new Scalar(Math.sqrt(rows)));
    weights.requires_grad_(true);
    parameters.push_back(weights);
    return weights;
  }
}
