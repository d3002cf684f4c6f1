package org.flashattn.samples.examples.generate;

import com.google.gson.JsonElement;
import java.io.IOException;
import java.nio.file.Path;
import java.util.List;
import java.util.OptionalInt;
import java.util.function.DoubleUnaryOperator;
import java.util.stream.IntStream;

/**
 * What config.json says about a model. Settings that this sample does not implement are refused.
 *
 * @param queryKeyNorm whether each head of the queries and keys is normalised before it is rotated
 * @param windows for each layer, how many keys a query sees, its own included, if there is a limit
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
    boolean queryKeyNorm,
    List<OptionalInt> windows,
    List<Double> frequencies) {
  static final String FILE = "config.json";

  static Config read(Path folder) throws IOException {
    Settings json = Settings.read(folder.resolve(FILE));
    String family = json.text("model_type", "");
    if (!List.of("llama", "mistral", "ministral", "qwen2", "qwen3").contains(family)) {
      throw json.refuse("model_type", "llama, mistral, ministral, qwen2 or qwen3");
    }
    refuseUnimplemented(json);
    int hiddenSize = json.count("hidden_size");
    int queryHeads = json.count("num_attention_heads");
    int keyHeads = json.count("num_key_value_heads", queryHeads);
    if (queryHeads % keyHeads != 0) {
      throw json.refuse("num_key_value_heads", "a divisor of num_attention_heads");
    }
    boolean isQwen3 = family.equals("qwen3");
    int headSize = json.count("head_dim", isQwen3 ? 128 : hiddenSize / queryHeads);
    if (headSize == 0 || headSize % 2 != 0) {
      throw json.refuse("head_dim", "an even size, and it comes to " + headSize);
    }
    int layers = json.count("num_hidden_layers");
    boolean isLlama = family.equals("llama");
    boolean attentionBias = (isLlama || isQwen3) && json.flag("attention_bias");
    return new Config(
        layers,
        hiddenSize,
        json.count("intermediate_size"),
        queryHeads,
        keyHeads,
        headSize,
        json.count("vocab_size"),
        json.count("max_position_embeddings"),
        json.positive("rms_norm_eps", 1e-6),
        json.flag("tie_word_embeddings"),
        attentionBias || family.equals("qwen2"),
        attentionBias,
        isLlama && json.flag("mlp_bias"),
        isQwen3,
        Windows.read(json, family, layers),
        frequencies(json, headSize / 2));
  }

  private static void refuseUnimplemented(Settings json) {
    if (!json.text("hidden_act", "silu").equals("silu")) {
      throw json.refuse("hidden_act", "silu");
    }
    if (json.has("quantization_config")) {
      throw json.refuse("quantization_config", "none: weights must be fp32, fp16 or bf16");
    }
    if (json.flag("rope_interleaved")) {
      throw json.refuse("rope_interleaved", "false");
    }
    if (json.has("is_causal") && !json.flag("is_causal")) {
      throw json.refuse("is_causal", "true");
    }
    // These change attention in transformers, whatever the family.
    for (String key :
        List.of(
            "attention_chunk_size",
            "kv_sharing_modes",
            "num_kv_shared_layers",
            "per_layer_config")) {
      if (json.has(key)) {
        throw json.refuse(key, "none");
      }
    }
    if (json.object("auto_map").has("AutoModelForCausalLM")) {
      throw json.refuse("auto_map", "no AutoModelForCausalLM: a model's own code cannot be run");
    }
  }

  private static List<Double> frequencies(Settings json, int pairs) {
    // Version 5 of transformers moved rope_theta and rope_scaling into rope_parameters.
    String key = json.object("rope_scaling").keys().isEmpty() ? "rope_parameters" : "rope_scaling";
    Settings rope = json.object(key);
    if (rope.json().asMap().values().stream().anyMatch(JsonElement::isJsonObject)) {
      throw json.refuse(key, "one set of parameters for all layers");
    }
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
          case "llama3" ->
              frequency -> scaleAsLlama3(frequency, originalPositions(json, rope), rope);
          default -> throw json.refuse(key, "the type default, linear or llama3");
        };
    return IntStream.range(0, pairs)
        .mapToObj(pair -> scaling.applyAsDouble(Math.pow(base, -(double) pair / pairs)))
        .toList();
  }

  private static int originalPositions(Settings json, Settings rope) {
    String key = "original_max_position_embeddings";
    return json.count(key, rope.count(key, json.count("max_position_embeddings")));
  }

  /** Slows the pairs that turn few times in the original context, and spares the fast ones. */
  private static double scaleAsLlama3(double frequency, int positions, Settings rope) {
    double turns = frequency * positions / (2 * Math.PI);
    double low = rope.positive("low_freq_factor");
    double high = rope.positive("high_freq_factor");
    double spared = Math.max(0, Math.min(1, (turns - low) / (high - low)));
    return frequency * (spared + (1 - spared) / rope.positive("factor"));
  }
}
