package org.flashattn.samples.examples.generate;

import static org.flashattn.samples.examples.generate.SelfAttention.MAX_TOKENS;

import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.flashattn.DataType;
import org.flashattn.Tensor;
import org.flashattn.samples.examples.generate.SelfAttention.Heads;

/**
 * The model around attention, for any {@link Arithmetic}. It lasts as long as that one's stream.
 * Every pass uses the same tensors for its activations, so that a graph can repeat one.
 */
final class Llama {
  /** The most tokens whose logits are computed at once. */
  static final int MAX_LOGITS = 64;

  private final Config config;
  private final Arithmetic math;
  private final Tensor embedding;
  private final List<Layer> layers = new ArrayList<>();
  private final Tensor finalNorm;
  private final Tensor unembedding;
  private final Activations all;
  private final Tensor logits;
  private final Tensor tokens;
  private final Tensor pickedOnHost;

  static Llama load(Path folder, Config config, Arithmetic math) throws IOException {
    try (Checkpoint checkpoint = new Checkpoint(folder, math.stream())) {
      Llama model = new Llama(checkpoint, config, math);
      checkpoint.checkAllTaken();
      return model;
    }
  }

  Llama(Weights weights, Config config, Arithmetic math) throws IOException {
    this.config = config;
    this.math = math;
    int hidden = config.hiddenSize();
    embedding = weights.take("model.embed_tokens.weight", tensor(config.vocabulary(), hidden));
    for (int i = 0; i < config.layers(); i++) {
      layers.add(new Layer(weights, i));
    }
    finalNorm = weights.take("model.norm.weight", tensor(hidden));
    String head = "lm_head.weight";
    boolean isTied = config.tiedEmbeddings() && !weights.has(head);
    unembedding = isTied ? embedding : weights.take(head, tensor(embedding.shape()));
    all =
        new Activations(
            tensor(MAX_TOKENS, hidden),
            tensor(MAX_TOKENS, hidden),
            tensor(MAX_TOKENS, queryWidth() + 2 * keyWidth()),
            tensor(MAX_TOKENS, queryWidth()),
            tensor(MAX_TOKENS, 2L * config.feedForwardSize()),
            tensor(MAX_TOKENS, config.feedForwardSize()));
    logits = math.stream().tensor(DataType.FP32, MAX_LOGITS, config.vocabulary());
    tokens = math.stream().tensor(DataType.INT32, MAX_TOKENS);
    pickedOnHost = math.stream().pinnedTensor(DataType.INT32, 1);
  }

  Config config() {
    return config;
  }

  Heads heads() {
    return new Heads(all.q(), all.k(), all.v(), all.attended())
        .map(rows -> rows.reshape(MAX_TOKENS, -1, config.headSize()));
  }

  /** Continues a sequence with a pass of up to {@link SelfAttention#MAX_TOKENS} tokens. */
  void forward(int[] next, SelfAttention attention) {
    for (int token : next) {
      if (token >= config.vocabulary()) {
        throw new IllegalArgumentException(
            "the tokenizer gave token %s, but vocab_size is %s"
                .formatted(token, config.vocabulary()));
      }
    }
    tokens.slice(0, 0, next.length).copyFrom(next);
    attention.extend(next.length);
    run(next.length, attention);
  }

  /** Returns a pass of the token that was last picked. On an NVIDIA GPU, it launches a graph. */
  Runnable decoder(CachedAttention attention) {
    return new Runnable() {
      private Runnable step;

      @Override
      public void run() {
        attention.extend(1);
        if (step == null) {
          step = math.record(() -> Llama.this.run(1, attention));
        }
        step.run();
        attention.markAppended();
      }
    };
  }

  /** Fills an array for each token of the last pass, from an index on, with the next's logits. */
  void logits(int from, float[]... into) {
    Tensor rows = unembed(from, into.length);
    for (int row = 0; row < into.length; row++) {
      rows.select(0, row).copyTo(into[row], 0, config.vocabulary());
    }
  }

  void pick(int token) {
    pickedOnHost.copyFrom(tokens.slice(0, 0, 1).copyFrom(new int[] {token}));
  }

  /** Picks the likeliest token to follow one of the last pass, without waiting for a GPU. */
  void pickLikeliest(int after) {
    math.likeliest(unembed(after, 1), tokens.slice(0, 0, 1));
    pickedOnHost.copyFrom(tokens.slice(0, 0, 1));
  }

  /** Waits for the token that was last picked, but not for the work behind it. */
  int picked() {
    return Logits.require(pickedOnHost.toIntArray()[0]);
  }

  /** Waits for all the work that is queued. */
  void synchronize() {
    math.stream().synchronize();
  }

  private Tensor unembed(int from, int count) {
    Tensor rows = logits.slice(0, 0, count);
    math.multiply(all.normalised().slice(0, from, from + count), unembedding, 0, rows);
    return rows;
  }

  private void run(int count, SelfAttention attention) {
    Activations a = all.first(count);
    math.embed(tokens.slice(0, 0, count), embedding, a.state());
    for (Layer layer : layers) {
      layer.apply(a, attention);
    }
    normalise(a.state(), finalNorm, a.normalised());
  }

  private void normalise(Tensor x, Tensor gain, Tensor y) {
    math.normalise(x, gain, config.normEpsilon(), y);
  }

  private Tensor tensor(long... shape) {
    return math.stream().tensor(math.type(), shape);
  }

  private long queryWidth() {
    return (long) config.queryHeads() * config.headSize();
  }

  private long keyWidth() {
    return (long) config.keyHeads() * config.headSize();
  }

  /** A row for each token. Attention's output is as wide as q, which lies before k and v. */
  private record Activations(
      Tensor state, Tensor normalised, Tensor qkv, Tensor attended, Tensor gateUp, Tensor inner) {
    Activations first(int tokens) {
      return new Activations(
          state.slice(0, 0, tokens),
          normalised.slice(0, 0, tokens),
          qkv.slice(0, 0, tokens),
          attended.slice(0, 0, tokens),
          gateUp.slice(0, 0, tokens),
          inner.slice(0, 0, tokens));
    }

    Tensor q() {
      return qkv.slice(1, 0, attended.size(1));
    }

    Tensor k() {
      return qkv.slice(1, attended.size(1), valuesStart());
    }

    Tensor v() {
      return qkv.slice(1, valuesStart(), qkv.size(1));
    }

    private long valuesStart() {
      return (attended.size(1) + qkv.size(1)) / 2;
    }
  }

  /** One of a checkpoint's projections. */
  private record Part(String name, long outputs) {}

  /** Projections of one input, stacked so that they are one product. */
  private final class Linear {
    private final Tensor weight;

    /** Null if there is none. */
    private final Tensor bias;

    Linear(Weights weights, String prefix, long inputs, boolean hasBias, Part... parts)
        throws IOException {
      long outputs = Arrays.stream(parts).mapToLong(Part::outputs).sum();
      weight = tensor(outputs, inputs);
      bias = hasBias ? tensor(outputs) : null;
      long from = 0;
      for (Part part : parts) {
        long to = from + part.outputs();
        weights.take(prefix + part.name() + "_proj.weight", weight.slice(0, from, to));
        if (hasBias) {
          weights.take(prefix + part.name() + "_proj.bias", bias.slice(0, from, to));
        }
        from = to;
      }
    }

    void set(Tensor x, Tensor y) {
      apply(x, 0, y);
    }

    void add(Tensor x, Tensor y) {
      apply(x, 1, y);
    }

    private void apply(Tensor x, float keep, Tensor y) {
      math.multiply(x, weight, keep, y);
      if (bias != null) {
        math.add(bias, y);
      }
    }
  }

  private final class Layer {
    private final int index;
    private final Tensor attentionNorm;
    private final Linear qkv;
    private final Linear output;
    private final Tensor feedForwardNorm;
    private final Linear gateUp;
    private final Linear down;

    /** Both are null if the model does not normalise its heads. */
    private final Tensor queryNorm;

    private final Tensor keyNorm;

    Layer(Weights weights, int index) throws IOException {
      this.index = index;
      String name = "model.layers." + index + ".";
      int hidden = config.hiddenSize();
      attentionNorm = weights.take(name + "input_layernorm.weight", tensor(hidden));
      String attn = name + "self_attn.";
      Part[] heads = {
        new Part("q", queryWidth()), new Part("k", keyWidth()), new Part("v", keyWidth())
      };
      qkv = new Linear(weights, attn, hidden, config.queryKeyValueBias(), heads);
      output = new Linear(weights, attn, queryWidth(), config.outputBias(), new Part("o", hidden));
      queryNorm = headNorm(weights, attn + "q_norm.weight");
      keyNorm = headNorm(weights, attn + "k_norm.weight");

      feedForwardNorm = weights.take(name + "post_attention_layernorm.weight", tensor(hidden));
      String mlp = name + "mlp.";
      int inner = config.feedForwardSize();
      boolean biased = config.feedForwardBias();
      gateUp =
          new Linear(weights, mlp, hidden, biased, new Part("gate", inner), new Part("up", inner));
      down = new Linear(weights, mlp, inner, biased, new Part("down", hidden));
    }

    private Tensor headNorm(Weights weights, String name) throws IOException {
      return config.queryKeyNorm() ? weights.take(name, tensor(config.headSize())) : null;
    }

    void apply(Activations a, SelfAttention attention) {
      normalise(a.state(), attentionNorm, a.normalised());
      qkv.set(a.normalised(), a.qkv());
      if (config.queryKeyNorm()) {
        normalise(a.q(), queryNorm, a.q());
        normalise(a.k(), keyNorm, a.k());
      }
      attention.attend(index);
      output.add(a.attended(), a.state());

      normalise(a.state(), feedForwardNorm, a.normalised());
      gateUp.set(a.normalised(), a.gateUp());
      math.gate(a.gateUp(), a.inner());
      down.add(a.inner(), a.state());
    }
  }
}
