package org.flashattn.samples.examples.generate;

import com.google.common.base.Throwables;
import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.LocalDateTime;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/** Makes a prompt of messages, by the Jinja template that comes with the checkpoint. */
final class ChatTemplate {
  static final String SETTINGS_FILE = "tokenizer_config.json";
  static final String FILE = "chat_template.jinja";

  private ChatTemplate() {}

  record Message(String role, String content) {
    /** A template can see the order of the keys. */
    private Map<String, String> toMap() {
      Map<String, String> map = new LinkedHashMap<>();
      map.put("role", role);
      map.put("content", content);
      return map;
    }
  }

  /** Messages are data, and are never read as a template. */
  static String apply(Path folder, List<Message> messages, LocalDateTime now) throws IOException {
    Settings settings = Settings.readIfPresent(folder.resolve(SETTINGS_FILE));
    Path file = folder.resolve(FILE);
    String template = Files.exists(file) ? TextFile.read(file) : templateIn(settings);
    if (template.isEmpty()) {
      throw new IllegalArgumentException(folder + " has no chat template; use --raw");
    }
    Map<String, Object> variables = new HashMap<>(SpecialTokens.read(folder, settings, template));
    variables.put("messages", messages.stream().map(Message::toMap).toList());
    variables.put("add_generation_prompt", true);
    variables.put("tools", JinjaValues.NONE);
    variables.put("documents", JinjaValues.NONE);
    variables.put("strftime_now", now);
    try {
      return Jinja.apply(template, variables);
    } catch (RuntimeException e) {
      throw new IllegalArgumentException(
          "cannot apply the chat template of %s (%s); format the prompt yourself and use --raw"
              .formatted(folder, Throwables.getRootCause(e).getMessage()),
          e);
    }
  }

  private static String templateIn(Settings settings) {
    String key = "chat_template";
    if (!(settings.json().get(key) instanceof JsonArray templates)) {
      return settings.text(key, "");
    }
    for (JsonElement element : templates) {
      if (element instanceof JsonObject json) {
        Settings named = new Settings(settings.file(), json);
        if (named.text("name", "").equals("default")) {
          return named.text("template", "");
        }
      }
    }
    throw new IllegalArgumentException(
        settings.file() + ": " + key + " has no template named default; use --raw");
  }
}
