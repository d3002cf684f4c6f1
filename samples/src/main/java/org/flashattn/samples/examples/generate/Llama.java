package org.flashattn.samples.examples.generate;

import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.UnaryOperator;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/** The model around attention, in fp32 on the CPU. Activations are row-major, a row a token. */
final class Llama {
  private final Config config;
  private final Blas blas;
  private final Tensor embedding;
  private final List<Layer> layers = new ArrayList<>();
  private final float[] finalNorm;
  private final Tensor unembedding;

  /** Loads the weights, which last as long as the stream. */
  Llama(Path folder, Config config, DeviceStream cpu) throws IOException {
    this.config = config;
    blas = new Blas(cpu);
    try (Weights weights = new Weights(folder, cpu)) {
      long[] shape = {config.vocabulary(), config.hiddenSize()};
      embedding = weights.take("model.embed_tokens.weight", shape);
      for (int i = 0; i < config.layers(); i++) {
        layers.add(new Layer(weights, i));
      }
      finalNorm = weights.take("model.norm.weight", config.hiddenSize()).toFloatArray();
      String head = "lm_head.weight";
      unembedding =
          config.tiedEmbeddings() && !weights.has(head) ? embedding : weights.take(head, shape);
      weights.checkAllTaken();
    }
  }

  Config config() {
    return config;
  }

  /** Continues a sequence with some tokens, and returns the final hidden state of each. */
  float[][] forward(int[] tokens, SelfAttention attention) {
    int width = config.hiddenSize();
    float[][] states = new float[tokens.length][];
    for (int first = 0; first < tokens.length; first += SelfAttention.MAX_TOKENS) {
      int count = Math.min(SelfAttention.MAX_TOKENS, tokens.length - first);
      float[] x = new float[count * width];
      for (int i = 0; i < count; i++) {
        System.arraycopy(embed(tokens[first + i]), 0, x, i * width, width);
      }
      attention.extend(count);
      for (Layer layer : layers) {
        layer.apply(x, attention);
      }
      float[] normalised = normalise(x, finalNorm);
      for (int i = 0; i < count; i++) {
        states[first + i] = Arrays.copyOfRange(normalised, i * width, (i + 1) * width);
      }
    }
    return states;
  }

  /** Returns, for each hidden state, the logits of the token that follows. */
  float[][] logits(float[]... states) {
    int width = config.hiddenSize();
    float[] x = new float[states.length * width];
    for (int i = 0; i < states.length; i++) {
      System.arraycopy(states[i], 0, x, i * width, width);
    }
    float[] all = blas.multiply(x, unembedding);
    int size = config.vocabulary();
    float[][] logits = new float[states.length][];
    Arrays.setAll(logits, i -> Arrays.copyOfRange(all, i * size, (i + 1) * size));
    return logits;
  }

  private float[] embed(int token) {
    if (token >= config.vocabulary()) {
      throw new IllegalArgumentException(
          "the tokenizer gave token %s, but vocab_size is %s"
              .formatted(token, config.vocabulary()));
    }
    return embedding.select(0, token).toFloatArray();
  }

  /** RMS normalisation of each row, which is as long as the gain. */
  private float[] normalise(float[] x, float[] gain) {
    float[] y = new float[x.length];
    for (int row = 0; row < x.length; row += gain.length) {
      double squares = 0;
      for (int i = 0; i < gain.length; i++) {
        squares += (double) x[row + i] * x[row + i];
      }
      float scale = (float) (1 / Math.sqrt(squares / gain.length + config.normEpsilon()));
      for (int i = 0; i < gain.length; i++) {
        y[row + i] = x[row + i] * scale * gain[i];
      }
    }
    return y;
  }

  /** Adds {@code term} to x, over and over if x is longer. */
  private static void add(float[] x, float[] term) {
    for (int start = 0; start < x.length; start += term.length) {
      for (int i = 0; i < term.length; i++) {
        x[start + i] += term[i];
      }
    }
  }

  private final class Linear {
    private final Tensor weight;

    /** Null if there is none. */
    private final float[] bias;

    Linear(Weights weights, String name, long inputs, long outputs, boolean hasBias)
        throws IOException {
      weight = weights.take(name + "_proj.weight", outputs, inputs);
      bias = hasBias ? weights.take(name + "_proj.bias", outputs).toFloatArray() : null;
    }

    float[] apply(float[] x) {
      float[] y = blas.multiply(x, weight);
      if (bias != null) {
        add(y, bias);
      }
      return y;
    }
  }

  private final class Layer {
    private final int index;
    private final float[] attentionNorm;
    private final Linear query;
    private final Linear key;
    private final Linear value;
    private final Linear output;
    private final UnaryOperator<float[]> queryNorm;
    private final UnaryOperator<float[]> keyNorm;
    private final float[] feedForwardNorm;
    private final Linear gate;
    private final Linear up;
    private final Linear down;

    Layer(Weights weights, int index) throws IOException {
      this.index = index;
      String name = "model.layers." + index + ".";
      int hidden = config.hiddenSize();
      long queries = (long) config.queryHeads() * config.headSize();
      long keys = (long) config.keyHeads() * config.headSize();
      boolean biased = config.queryKeyValueBias();
      attentionNorm = weights.take(name + "input_layernorm.weight", hidden).toFloatArray();
      query = new Linear(weights, name + "self_attn.q", hidden, queries, biased);
      key = new Linear(weights, name + "self_attn.k", hidden, keys, biased);
      value = new Linear(weights, name + "self_attn.v", hidden, keys, biased);
      output = new Linear(weights, name + "self_attn.o", queries, hidden, config.outputBias());
      queryNorm = headNorm(weights, name + "self_attn.q_norm.weight");
      keyNorm = headNorm(weights, name + "self_attn.k_norm.weight");

      int inner = config.feedForwardSize();
      feedForwardNorm =
          weights.take(name + "post_attention_layernorm.weight", hidden).toFloatArray();
      gate = new Linear(weights, name + "mlp.gate", hidden, inner, config.feedForwardBias());
      up = new Linear(weights, name + "mlp.up", hidden, inner, config.feedForwardBias());
      down = new Linear(weights, name + "mlp.down", inner, hidden, config.feedForwardBias());
    }

    private UnaryOperator<float[]> headNorm(Weights weights, String name) throws IOException {
      if (!config.queryKeyNorm()) {
        return UnaryOperator.identity();
      }
      float[] gain = weights.take(name, config.headSize()).toFloatArray();
      return heads -> normalise(heads, gain);
    }

    void apply(float[] x, SelfAttention attention) {
      float[] h = normalise(x, attentionNorm);
      float[] q = queryNorm.apply(query.apply(h));
      float[] k = keyNorm.apply(key.apply(h));
      add(x, output.apply(attention.attend(index, q, k, value.apply(h))));

      h = normalise(x, feedForwardNorm);
      float[] gates = gate.apply(h);
      float[] inner = up.apply(h);
      for (int i = 0; i < inner.length; i++) {
        inner[i] *= gates[i] / (1 + (float) Math.exp(-gates[i]));
      }
      add(x, down.apply(inner));
    }
  }
}
