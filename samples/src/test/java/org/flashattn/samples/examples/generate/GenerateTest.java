package org.flashattn.samples.examples.generate;

import static java.nio.charset.StandardCharsets.UTF_16;
import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.withinPercentage;

import com.google.gson.JsonParser;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;
import org.flashattn.Device;
import org.flashattn.samples.Run;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.MethodSource;

class GenerateTest {
  /** Longer than one pass through the layers. */
  private static final String TEXT = "Größe, 大小 and size 🌈. ".repeat(10);

  private final TinyCheckpoint checkpoint = new TinyCheckpoint();
  private final ReferenceModel reference = new ReferenceModel(checkpoint);
  private int shards = 1;

  @TempDir Path folder;

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void picksTheLikeliestTokens(Device device) throws IOException {
    double[] next = {};
    for (byte token : TEXT.getBytes(UTF_8)) {
      next = reference.next(Byte.toUnsignedInt(token));
    }
    List<String> expected = new ArrayList<>();
    byte[] bytes = new byte[20];
    for (int i = 0; i < bytes.length; i++) {
      List<Double> probabilities = Arrays.stream(next).boxed().toList();
      int token = probabilities.indexOf(Arrays.stream(next).max().orElseThrow());
      expected.add(Integer.toString(token));
      bytes[i] = (byte) token;
      next = reference.next(token);
    }
    String options = "--raw --cache fp32 --max-tokens 20 --device " + device;
    assertThat(run(options + " --ids", TEXT).out().lines()).isEqualTo(expected);
    assertThat(run(options, TEXT).out()).isEqualTo(new String(bytes, UTF_8) + "\n");

    checkpoint.config.put("eos_token_id", List.of(999, Integer.valueOf(expected.get(5))));
    assertThat(run(options + " --ids", TEXT).out().lines())
        .isEqualTo(expected.subList(0, expected.indexOf(expected.get(5)) + 1));
  }

  @ParameterizedTest
  @CsvSource({
    "fp32, 0.01",
    "bf16, 0.5",
    "int8, 1",
    "int8 --dynamic-scales, 1",
    "uint4, 5",
    "uint4 --dynamic-scales, 5"
  })
  void eachCacheStaysNearTheReference(String cache, double percent) throws IOException {
    // Calibration has seen these tokens. Others saturate, by an amount that no tolerance bounds.
    String text = Calibration.TEXT.substring(0, SelfAttention.MAX_TOKENS).repeat(2);
    double expected = reference.perplexity(text.getBytes(UTF_8), 300);
    for (Device device : Device.all()) {
      assertThat(
              perplexity(text, "--perplexity-window 300 --device " + device + " --cache " + cache))
          .isCloseTo(expected, withinPercentage(percent));
    }
  }

  /** Rounding may decide a near tie, so this bounds how much less likely each token is. */
  @ParameterizedTest
  @CsvSource({"bf16, 0.1", "int8, 0.3", "int8 --dynamic-scales, 0.3"})
  void eachCacheDecodesLikelyTokens(String cache, double nats) throws IOException {
    String prompt = Calibration.TEXT.substring(0, 100);
    for (Device device : Device.all()) {
      String options = "--raw --ids --max-tokens 30 --device " + device + " --cache " + cache;
      Run run = run(options, prompt);
      assertThat(run.out()).hasLineCount(30);
      boolean hasCuda = device.toString().startsWith("cuda");
      assertThat(run.err()).contains(hasCuda ? "bf16 on " + device : "fp32 on the CPU");
      ReferenceModel fresh = new ReferenceModel(checkpoint);
      double[] next = {};
      for (byte token : prompt.getBytes(UTF_8)) {
        next = fresh.next(token);
      }
      for (int token : run.out().lines().mapToInt(Integer::parseInt).toArray()) {
        assertThat(Math.log(Arrays.stream(next).max().orElseThrow() / next[token]))
            .isLessThan(nats);
        next = fresh.next(token);
      }
    }
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void mobaWithOnlyItsOwnBlockRestartsTheText(Device device) throws IOException {
    // Rotary scores depend only on distance, so a block on its own is a window on its own.
    assertThat(perplexity(TEXT, "--cache fp32 --select moba --block 64 --top 1 --device " + device))
        .isCloseTo(reference.perplexity(TEXT.getBytes(UTF_8), 64), withinPercentage(0.01));
  }

  @ParameterizedTest
  @CsvSource({"moba, 1", "shared, 0", "grouped, 0"})
  void aSelectionChangesTheTextOnlyIfItDropsBlocks(String kind, int fewest) throws IOException {
    String dense = "--raw --cache fp32 --max-tokens 60 --ids";
    String sparse = dense + " --select " + kind + " --block 64 --top ";
    String expected = run(dense, TEXT).out();
    assertThat(run(sparse + 7, TEXT).out()).hasLineCount(60).isEqualTo(expected);
    assertThat(run(sparse + fewest, TEXT).out()).hasLineCount(60).isNotEqualTo(expected);
  }

  @Test
  void readsShardsTiedEmbeddingsAndBiases() throws IOException {
    shards = 3;
    checkpoint.tensors.remove("lm_head.weight");
    checkpoint.addBiases("");
    checkpoint.config.putAll(
        Map.of("tie_word_embeddings", true, "attention_bias", true, "mlp_bias", true));
    assertMatchesReference();
  }

  @Test
  void readsQwen2() throws IOException {
    checkpoint.addBiases("[qkv]");
    checkpoint.config.putAll(
        Map.of("model_type", "qwen2", "sliding_window", 5, "attention_bias", true));
    assertMatchesReference();
  }

  @Test
  void readsQwen3WithAndWithoutBiases() throws IOException {
    checkpoint.addHeadNorms();
    checkpoint.config.put("sliding_window", 5);
    assertMatchesReference();
    checkpoint.addBiases("[qkvo]");
    checkpoint.config.put("attention_bias", true);
    assertMatchesReference();
  }

  @Test
  void qwen3HasHeadsOf128UnlessItSaysOtherwise() throws IOException {
    checkpoint.addHeadNorms();
    checkpoint.config.remove("head_dim");
    assertThat(run("--raw", "a").err()).contains("config.json implies [512, 24]");
  }

  @Test
  void appliesAWindowAndLinearScaling() throws IOException {
    checkpoint.config.putAll(Map.of("model_type", "mistral", "sliding_window", 5));
    checkpoint.config.put("rope_scaling", Map.of("type", "linear", "factor", 4));
    reference.windows = new int[] {5, 5};
    reference.frequencyScaling = frequency -> frequency / 4;
    assertMatchesReference();
  }

  @ParameterizedTest
  @CsvSource(
      delimiter = '|',
      textBlock =
          """
          mistral   | layer_types: [full_attention, sliding_attention]     | 400 | 5
          mistral   | layer_types: [full_attention, full_attention]        | 400 | 400
          ministral | layer_types: [sliding_attention, full_attention]     | 5   | 400
          qwen2     | use_sliding_window: true, max_window_layers: 1       | 400 | 5
          qwen2     | use_sliding_window: true, max_window_layers: 0       | 5   | 5
          qwen2     | use_sliding_window: true, layer_types: [sliding_attention, full_attention] | 5 | 400
          qwen3     | use_sliding_window: true, max_window_layers: 1       | 400 | 5
          llama     | sliding_window: 400                                  | 400 | 400
          """)
  void givesEachLayerItsWindow(String family, String settings, int first, int second)
      throws IOException {
    if (family.equals("qwen2")) {
      checkpoint.addBiases("[qkv]");
    } else if (family.equals("qwen3")) {
      checkpoint.addHeadNorms();
    }
    checkpoint.config.putAll(Map.of("model_type", family, "sliding_window", 5));
    checkpoint.config.putAll(
        JsonParser.parseString("{" + settings + "}").getAsJsonObject().asMap());
    reference.windows = new int[] {first, second};
    assertMatchesReference();
  }

  @Test
  void aByteOrderMarkIsNoPartOfAFile() throws IOException {
    String text = "one\r\ntwo\uFEFF\n";
    Path file = Files.writeString(folder.resolve("prompt"), "\uFEFF" + text);
    String options = "--raw --cache fp32 --max-tokens 5 --ids";
    Run run = run(options, "--prompt-file", file);
    assertThat(run.err()).contains("Read 12 tokens");
    assertThat(run.out()).isEqualTo(run(options, text).out());
    assertThat(perplexity("\uFEFF" + text, "--cache fp32"))
        .isCloseTo(reference.perplexity(text.getBytes(UTF_8), 50), withinPercentage(0.01));
    for (String name : List.of("config.json", "tokenizer.json")) {
      Files.writeString(folder.resolve(name), "\uFEFF" + Files.readString(folder.resolve(name)));
    }
    Run.of("generate", "--model", folder, "--raw", "--max-tokens", 1, "a").assertSucceeded();
  }

  @Test
  void refusesAPromptThatIsNotUtf8() throws IOException {
    Path file = Files.writeString(folder.resolve("prompt"), "Größe", UTF_16);
    run("--raw --prompt-file", file).assertFailed(1, "is not UTF-8");
  }

  @ParameterizedTest
  @CsvSource({"original_max_position_embeddings, 16", "max_position_embeddings, ", "unused, 64"})
  void appliesLlama3Scaling(String keyOf64, Integer positionsInRope) throws IOException {
    String rope =
        "{rope_type: llama3, rope_theta: 500, factor: 8, low_freq_factor: 1, high_freq_factor: 4,"
            + " original_max_position_embeddings: "
            + positionsInRope
            + "}";
    checkpoint.config.putAll(Map.of(keyOf64, 64, "rope_scaling", Map.of()));
    checkpoint.config.remove("rope_theta");
    checkpoint.config.put("rope_parameters", JsonParser.parseString(rope));
    reference.frequencyScaling =
        frequency -> {
          double wavelength = 2 * Math.PI / frequency;
          double blend = (64 / wavelength - 1) / 3;
          double between = (1 - blend) * frequency / 8 + blend * frequency;
          return wavelength < 16 ? frequency : wavelength > 64 ? frequency / 8 : between;
        };
    assertMatchesReference();
  }

  @Test
  void samplingFollowsTheSeed() throws IOException {
    String options = "--raw --max-tokens 20 --ids --temperature 1 --seed ";
    assertThat(run(options + 1, "a").out())
        .hasLineCount(20)
        .isEqualTo(run(options + 1, "a").out())
        .isNotEqualTo(run(options + 2, "a").out());
  }

  @Test
  void aTinyTopPLeavesOnlyTheLikeliestToken() throws IOException {
    String options = "--raw --max-tokens 20 --ids";
    assertThat(run(options + " --temperature 1 --top-p 1e-9", "a").out())
        .hasLineCount(20)
        .isEqualTo(run(options, "a").out())
        .isNotEqualTo(run(options + " --temperature 1", "a").out());
  }

  @ParameterizedTest
  @CsvSource({"--raw", "--raw --temperature 1"})
  void refusesLogitsThatAreNotFinite(String options) throws IOException {
    checkpoint.tensors.get("lm_head.weight")[200][3] = Float.NaN;
    Run run = run(options, "a");
    assertThat(run.status()).isEqualTo(1);
    assertThat(run.err()).contains("NaN or infinite");
  }

  @Test
  void staysWithinTheModelsPositions() throws IOException {
    Run run = run("--raw --ids", "a".repeat(397));
    assertThat(run.out()).hasLineCount(3);
    assertThat(run.err()).contains("last position");
    run("--raw", "a".repeat(400)).assertFailed(1, "has 400 tokens; expected 1 to 399");
    run("--raw", "").assertFailed(1, "has 0 tokens");
  }

  @ParameterizedTest
  @CsvSource({
    "model_type, gpt2, model_type",
    "model_type, qwen3_moe, model_type",
    "model_type, qwen3, q_norm.weight' is missing",
    "hidden_act, gelu, hidden_act",
    "rope_scaling, {rope_type: yarn}, yarn",
    "rope_scaling, {rope_type: linear}, factor is missing",
    "partial_rotary_factor, 0.5, partial_rotary_factor",
    "quantization_config, {bits: 4}, quantization_config",
    "use_sliding_window, true, use_sliding_window",
    "sliding_window, 5, sliding_window is 5",
    "layer_types, [full_attention], each of 2 layers",
    "layer_types, '[full_attention, linear_attention]', linear_attention",
    "layer_types, '[full_attention, sliding_attention]', no sliding_window",
    "layer_types, full_attention, a list of strings",
    "rope_parameters, {full_attention: {rope_theta: 500}}, one set of parameters",
    "rope_interleaved, true, rope_interleaved",
    "is_causal, false, is_causal",
    "attention_chunk_size, 8, attention_chunk_size",
    "kv_sharing_modes, [reuse], kv_sharing_modes",
    "num_kv_shared_layers, 1, num_kv_shared_layers",
    "per_layer_config, {1: {sliding_window: 5}}, per_layer_config",
    "auto_map, {AutoModelForCausalLM: own.Model}, own code",
    "num_key_value_heads, 3, num_key_value_heads",
    "hidden_size, -1, hidden_size is -1",
    "intermediate_size, 41, 'has shape [40, 24]'",
    "attention_bias, true, q_proj.bias' is missing",
    "num_hidden_layers, 1, is no part of the model"
  })
  void refusesAConfigurationByName(String key, String value, String cause) throws IOException {
    checkpoint.config.put(key, JsonParser.parseString(value));
    Run run = run("--raw", "a");
    assertThat(run.status()).isEqualTo(1);
    assertThat(run.err()).contains(cause).doesNotContain("\tat ");
  }

  @ParameterizedTest
  @CsvSource({
    "--max-tokens 0, 2, --max-tokens is 0",
    "--temperature NaN, 2, --temperature is NaN",
    "--dynamic-scales, 2, --cache is bf16",
    "--top 4, 2, --top needs --select",
    "--select moba --block 100, 2, multiple of 64",
    "--seed 1, 2, --seed needs a --temperature",
    "--seed 1 --temperature 0, 2, --seed needs a --temperature",
    "--top-p 0.9, 2, --top-p needs a --temperature",
    "--temperature 1 --top-p 0, 2, --top-p is 0.0",
    "--temperature 1 --top-p 90, 2, --top-p is 90.0",
    "--temperature 1 --top-p NaN, 2, --top-p is NaN",
    "--chat --raw, 2, not both",
    "--context 100, 2, --context needs --chat",
    "--chat --context 1, 2, --context is 1",
    "--perplexity f --chat, 2, takes no --chat",
    "--chat, 1, no chat template",
    "--perplexity-window 5, 2, needs --perplexity",
    "--perplexity f --ids, 2, takes no --ids",
    "--prompt-file no-such-file, 1, no such file",
    "hello, 1, no chat template; use --raw"
  })
  void reportsAMistakeInOneLine(String options, int status, String cause) throws IOException {
    run(options).assertFailed(status, cause);
  }

  private void assertMatchesReference() throws IOException {
    assertThat(perplexity(TEXT, "--cache fp32 --perplexity-window 50"))
        .isCloseTo(reference.perplexity(TEXT.getBytes(UTF_8), 50), withinPercentage(0.01));
  }

  private double perplexity(String text, String options) throws IOException {
    Run run = run(options, "--perplexity", Files.writeString(folder.resolve("text"), text));
    run.assertSucceeded();
    return Double.parseDouble(run.out().split(" ", -1)[1]);
  }

  private Run run(String options, Object... more) throws IOException {
    Object[] command = {"generate", "--model", checkpoint.save(folder, shards)};
    return Run.of(
        Stream.of(command, options.split(" ", -1), more).flatMap(Arrays::stream).toArray());
  }
}
