package org.flashattn.samples.generate;

import com.google.gson.JsonObject;
import com.hubspot.jinjava.Jinjava;
import com.hubspot.jinjava.JinjavaConfig;
import com.hubspot.jinjava.LegacyOverrides;
import com.hubspot.jinjava.interpret.RenderResult;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** Wraps a prompt as a user's message, by the Jinja template that comes with the checkpoint. */
final class ChatTemplate {
  static final String SETTINGS_FILE = "tokenizer_config.json";
  static final String FILE = "chat_template.jinja";

  private ChatTemplate() {}

  static String apply(Path folder, String prompt) throws IOException {
    Settings settings = Settings.readIfPresent(folder.resolve(SETTINGS_FILE));
    Path file = folder.resolve(FILE);
    String template = Files.exists(file) ? Files.readString(file) : templateIn(settings);
    if (template.isEmpty()) {
      throw new IllegalArgumentException(folder + " has no chat template; use --raw");
    }
    Map<String, Object> variables = new HashMap<>();
    variables.put("messages", List.of(Map.of("role", "user", "content", prompt)));
    variables.put("add_generation_prompt", true);
    for (String token : List.of("bos_token", "eos_token", "pad_token", "unk_token")) {
      boolean isObject = settings.json().get(token) instanceof JsonObject;
      variables.put(
          token, isObject ? settings.object(token).text("content", "") : settings.text(token, ""));
    }
    // Jinja drops a template's last line break.
    RenderResult result = engine().renderForResult(template.replaceFirst("\n\\z", ""), variables);
    if (result.hasErrors()) {
      throw new IllegalArgumentException(
          "cannot apply the chat template of %s (%s); format the prompt yourself and use --raw"
              .formatted(folder, result.getErrors().get(0).getMessage()));
    }
    return result.getOutput();
  }

  private static String templateIn(Settings settings) {
    String key = "chat_template";
    if (settings.find(key).filter(value -> !value.isJsonPrimitive()).isPresent()) {
      throw new IllegalArgumentException(
          settings.file() + ": " + key + " is not a single template; use --raw");
    }
    return settings.text(key, "");
  }

  /** Set up as transformers sets up Jinja. The prompt is data, and is never read as a template. */
  private static Jinjava engine() {
    Jinjava engine =
        new Jinjava(
            JinjavaConfig.newBuilder()
                .withTrimBlocks(true)
                .withLstripBlocks(true)
                .withNestedInterpretationEnabled(false)
                .withLegacyOverrides(
                    LegacyOverrides.newBuilder()
                        .withParseWhitespaceControlStrictly(true)
                        .withUseNaturalOperatorPrecedence(true)
                        .withUseTrimmingForNotesAndExpressions(true)
                        .build())
                .build());
    engine.setResourceLocator(
        (name, charset, interpreter) -> {
          throw new IOException("a chat template cannot include " + name);
        });
    return engine;
  }
}
