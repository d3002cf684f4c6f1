package org.flashattn.samples.examples.generate;

import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonPrimitive;
import java.io.IOException;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;

/** Finds the tokens that a chat template knows by name, such as bos_token, as transformers does. */
final class SpecialTokens {
  /** Where checkpoints kept them before tokenizer_config.json had added_tokens_decoder. */
  static final String OLD_FILE = "special_tokens_map.json";

  private SpecialTokens() {}

  static Map<String, String> read(Path folder, Settings settings, String template)
      throws IOException {
    Map<String, String> tokens = new HashMap<>();
    addAll(settings, tokens);
    if (!settings.has("added_tokens_decoder")) {
      addAll(Settings.readIfPresent(folder.resolve(OLD_FILE)), tokens);
    }
    for (String name : defaulted(settings.text("tokenizer_class", ""))) {
      if (template.contains(name) && !tokens.containsKey(name)) {
        throw settings.refuse(name, "a token or null, since the chat template uses it");
      }
    }
    tokens.values().removeIf(Objects::isNull);
    return tokens;
  }

  /** Lists the tokens that a class has defaults for, which transformers applies only at times. */
  private static List<String> defaulted(String tokenizerClass) {
    return switch (tokenizerClass.replaceFirst("Fast$", "")) {
      case "LlamaTokenizer", "CodeLlamaTokenizer", "GPT2Tokenizer" ->
          List.of("bos_token", "eos_token", "unk_token");
      case "Qwen2Tokenizer" -> List.of("eos_token", "unk_token", "pad_token");
      default -> List.of();
    };
  }

  private static void addAll(Settings settings, Map<String, String> tokens) {
    for (String key : settings.keys()) {
      JsonElement value = settings.json().get(key);
      if (key.endsWith("_token")) {
        add(key, value, tokens);
      } else if (key.equals("extra_special_tokens") && value instanceof JsonObject extra) {
        extra.asMap().forEach((name, token) -> add(name, token, tokens));
      }
    }
  }

  /** Gives null to what is no token: a null, or a flag such as add_bos_token. */
  private static void add(String name, JsonElement value, Map<String, String> tokens) {
    JsonElement content = value instanceof JsonObject token ? token.get("content") : value;
    tokens.put(
        name, content instanceof JsonPrimitive text && text.isString() ? text.getAsString() : null);
  }
}
