package org.flashattn.samples.generate;

import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.OptionalInt;
import java.util.function.DoubleUnaryOperator;
import java.util.stream.IntStream;

/**
 * What config.json says about a model. Settings that this sample does not implement are refused.
 *
 * @param window how many keys a query sees, its own included, if there is a limit
 * @param frequencies the angle per position of each pair of rotated channels
 */
record Config(
    int layers,
    int hiddenSize,
    int feedForwardSize,
    int queryHeads,
    int keyHeads,
    int headSize,
    int vocabulary,
    int maxPositions,
    double normEpsilon,
    boolean tiedEmbeddings,
    boolean queryKeyValueBias,
    boolean outputBias,
    boolean feedForwardBias,
    OptionalInt window,
    List<Double> frequencies) {
  static final String FILE = "config.json";

  static Config read(Path folder) throws IOException {
    Settings json = Settings.read(folder.resolve(FILE));
    String family = json.text("model_type", "");
    if (!List.of("llama", "mistral", "qwen2").contains(family)) {
      throw json.refuse("model_type", "llama, mistral or qwen2");
    }
    refuseUnimplemented(json);
    int hiddenSize = json.count("hidden_size");
    int queryHeads = json.count("num_attention_heads");
    int keyHeads = json.count("num_key_value_heads", queryHeads);
    if (queryHeads % keyHeads != 0) {
      throw json.refuse("num_key_value_heads", "a divisor of num_attention_heads");
    }
    int headSize = json.count("head_dim", hiddenSize / queryHeads);
    if (headSize == 0 || headSize % 2 != 0) {
      throw json.refuse("head_dim", "an even size, and it comes to " + headSize);
    }
    return new Config(
        json.count("num_hidden_layers"),
        hiddenSize,
        json.count("intermediate_size"),
        queryHeads,
        keyHeads,
        headSize,
        json.count("vocab_size"),
        json.count("max_position_embeddings"),
        json.positive("rms_norm_eps", 1e-6),
        json.flag("tie_word_embeddings"),
        json.flag("attention_bias") || family.equals("qwen2"),
        json.flag("attention_bias"),
        json.flag("mlp_bias"),
        family.equals("mistral") ? mistralWindow(json) : OptionalInt.empty(),
        frequencies(json, headSize / 2));
  }

  private static void refuseUnimplemented(Settings json) {
    if (!json.text("hidden_act", "silu").equals("silu")) {
      throw json.refuse("hidden_act", "silu");
    }
    if (json.has("quantization_config")) {
      throw json.refuse("quantization_config", "none: weights must be fp32, fp16 or bf16");
    }
    for (String flag : List.of("rope_interleaved", "use_sliding_window")) {
      if (json.flag(flag)) {
        throw json.refuse(flag, "false");
      }
    }
  }

  /** A null means no window, and a missing key means the first Mistral's. */
  private static OptionalInt mistralWindow(Settings json) {
    String key = "sliding_window";
    return json.keys().contains(key) && !json.has(key)
        ? OptionalInt.empty()
        : OptionalInt.of(json.count(key, 4096));
  }

  private static List<Double> frequencies(Settings json, int pairs) {
    // Version 5 of transformers moved rope_theta and rope_scaling into rope_parameters.
    String key = json.has("rope_scaling") ? "rope_scaling" : "rope_parameters";
    Settings rope = json.object(key);
    for (Settings place : List.of(json, rope)) {
      if (place.positive("partial_rotary_factor", 1) != 1) {
        throw place.refuse("partial_rotary_factor", "1");
      }
    }
    double base = rope.positive("rope_theta", json.positive("rope_theta", 10_000));
    DoubleUnaryOperator scaling =
        switch (rope.text("rope_type", rope.text("type", "default"))) {
          case "default" -> frequency -> frequency;
          case "linear" -> frequency -> frequency / rope.positive("factor");
          case "llama3" -> frequency -> scaleAsLlama3(frequency, rope);
          default -> throw json.refuse(key, "the type default, linear or llama3");
        };
    return IntStream.range(0, pairs)
        .mapToObj(pair -> scaling.applyAsDouble(Math.pow(base, -(double) pair / pairs)))
        .toList();
  }

  /** Slows the pairs that turn few times in the original context, and spares the fast ones. */
  private static double scaleAsLlama3(double frequency, Settings rope) {
    double turns = frequency * rope.count("original_max_position_embeddings") / (2 * Math.PI);
    double low = rope.positive("low_freq_factor");
    double high = rope.positive("high_freq_factor");
    double spared = Math.max(0, Math.min(1, (turns - low) / (high - low)));
    return frequency * (spared + (1 - spared) / rope.positive("factor"));
  }
}
