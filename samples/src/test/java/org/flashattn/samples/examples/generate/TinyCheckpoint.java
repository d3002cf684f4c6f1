package org.flashattn.samples.examples.generate;

import com.google.gson.Gson;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.TreeMap;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.internal.safetensors.SafetensorsWriter;

/** A random model whose tokens are bytes. A test may change it before saving it. */
final class TinyCheckpoint {
  static final int LAYERS = 2;
  static final int HIDDEN = 24;
  static final int INNER = 40;
  static final int QUERY_HEADS = 4;
  static final int KEY_HEADS = 2;
  static final int HEAD_SIZE = 16;
  static final int VOCABULARY = 256;
  static final double THETA = 500;
  static final double EPSILON = 1e-3;

  final Map<String, Object> config = new HashMap<>();

  /** A vector is held as one row. */
  final Map<String, float[][]> tensors = new TreeMap<>();

  private final SplittableRandom random = new SplittableRandom(1);

  TinyCheckpoint() {
    config.put("model_type", "llama");
    config.put("num_hidden_layers", LAYERS);
    config.put("hidden_size", HIDDEN);
    config.put("intermediate_size", INNER);
    config.put("num_attention_heads", QUERY_HEADS);
    config.put("num_key_value_heads", KEY_HEADS);
    config.put("head_dim", HEAD_SIZE);
    config.put("vocab_size", VOCABULARY);
    config.put("max_position_embeddings", 400);
    config.put("rope_theta", THETA);
    config.put("rms_norm_eps", EPSILON);
    draw("model.embed_tokens.weight", VOCABULARY, HIDDEN);
    draw("lm_head.weight", VOCABULARY, HIDDEN);
    draw("model.norm.weight", 1, HIDDEN);
    for (int i = 0; i < LAYERS; i++) {
      String layer = "model.layers." + i + ".";
      draw(layer + "input_layernorm.weight", 1, HIDDEN);
      draw(layer + "self_attn.q_proj.weight", QUERY_HEADS * HEAD_SIZE, HIDDEN);
      draw(layer + "self_attn.k_proj.weight", KEY_HEADS * HEAD_SIZE, HIDDEN);
      draw(layer + "self_attn.v_proj.weight", KEY_HEADS * HEAD_SIZE, HIDDEN);
      draw(layer + "self_attn.o_proj.weight", HIDDEN, QUERY_HEADS * HEAD_SIZE);
      draw(layer + "post_attention_layernorm.weight", 1, HIDDEN);
      draw(layer + "mlp.gate_proj.weight", INNER, HIDDEN);
      draw(layer + "mlp.up_proj.weight", INNER, HIDDEN);
      draw(layer + "mlp.down_proj.weight", HIDDEN, INNER);
    }
  }

  /** Gives a bias to each projection whose name has a match for {@code pattern}. */
  void addBiases(String pattern) {
    for (String name : List.copyOf(tensors.keySet())) {
      if (name.matches(".*" + pattern + "_proj.weight")) {
        draw(name.replace("weight", "bias"), 1, tensors.get(name).length);
      }
    }
  }

  /** Makes this a Qwen3, which normalises each head of its queries and keys. */
  void addHeadNorms() {
    config.put("model_type", "qwen3");
    for (int i = 0; i < LAYERS; i++) {
      draw("model.layers." + i + ".self_attn.q_norm.weight", 1, HEAD_SIZE);
      draw("model.layers." + i + ".self_attn.k_norm.weight", 1, HEAD_SIZE);
    }
  }

  private void draw(String name, int rows, int columns) {
    float[][] matrix = new float[rows][columns];
    for (float[] row : matrix) {
      for (int i = 0; i < columns; i++) {
        row[i] = (float) (random.nextGaussian() / Math.sqrt(rows == 1 ? 1 : columns));
      }
    }
    tensors.put(name, matrix);
  }

  Path save(Path folder, int shards) throws IOException {
    Files.createDirectories(folder);
    writeJson(folder.resolve("config.json"), config);
    writeJson(folder.resolve("tokenizer.json"), byteTokenizer());
    Map<String, String> index = new HashMap<>();
    Map<String, Map<String, Tensor>> files = new HashMap<>();
    try (DeviceStream stream = Device.cpu().newStream()) {
      tensors.forEach(
          (name, rows) -> {
            Tensor tensor = stream.tensor(DataType.FP32, rows.length, rows[0].length);
            for (int i = 0; i < rows.length; i++) {
              tensor.select(0, i).copyFrom(rows[i]);
            }
            String file =
                "model" + (shards == 1 ? "" : "-" + index.size() % shards) + ".safetensors";
            index.put(name, file);
            files
                .computeIfAbsent(file, unused -> new HashMap<>())
                .put(name, rows.length == 1 ? tensor.select(0, 0) : tensor);
          });
      for (String file : files.keySet()) {
        SafetensorsWriter.write(folder.resolve(file), files.get(file), Map.of());
      }
    }
    if (shards > 1) {
      writeJson(folder.resolve("model.safetensors.index.json"), Map.of("weight_map", index));
    }
    return folder;
  }

  static void writeJson(Path file, Object content) throws IOException {
    Files.writeString(file, new Gson().toJson(content));
  }

  /** Byte-level BPE writes each unprintable byte as the next character from U+0100 on. */
  private static Map<String, Object> byteTokenizer() {
    Map<String, Integer> vocabulary = new HashMap<>();
    int spare = 256;
    for (int b = 0; b < 256; b++) {
      boolean printable = (b > 32 && b < 127) || (b > 160 && b != 173);
      vocabulary.put(Character.toString(printable ? b : spare++), b);
    }
    Map<String, Object> bytes =
        Map.of("type", "ByteLevel", "add_prefix_space", false, "trim_offsets", false);
    return Map.of(
        "model", Map.of("type", "BPE", "vocab", vocabulary, "merges", List.of()),
        "pre_tokenizer", bytes,
        "decoder", bytes);
  }
}
