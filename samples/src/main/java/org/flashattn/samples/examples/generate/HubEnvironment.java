package org.flashattn.samples.examples.generate;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.Optional;

/** The environment variables of Hugging Face's own clients. An empty one counts as not set. */
record HubEnvironment(Map<String, String> variables) {
  Path userCache() {
    return path("XDG_CACHE_HOME", Path.of(System.getProperty("user.home"), ".cache"));
  }

  Path cache() {
    return path("HF_HUB_CACHE", home().resolve("hub"));
  }

  boolean isOffline() {
    return flag("HF_HUB_OFFLINE");
  }

  String endpoint() {
    String endpoint = text("HF_ENDPOINT").orElse("https://huggingface.co").replaceAll("/+$", "");
    if (!endpoint.matches("https?://[^/\\s]+\\S*")) {
      throw new IllegalArgumentException(
          "HF_ENDPOINT is '" + endpoint + "'; expected an http or https address");
    }
    return endpoint;
  }

  /** Returns HF_TOKEN, or else the token that {@code hf auth login} has stored. */
  Optional<String> token() throws IOException {
    if (flag("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
      return Optional.empty();
    }
    String source = "HF_TOKEN";
    String token = text(source).orElse("");
    Path file = path("HF_TOKEN_PATH", home().resolve("token"));
    if (token.isEmpty() && Files.exists(file)) {
      source = file.toString();
      token = TextFile.read(file).strip();
    }
    if (!token.matches("\\p{Graph}*")) {
      throw new IllegalArgumentException(source + " has a space or a character outside ASCII");
    }
    return token.isEmpty() ? Optional.empty() : Optional.of(token);
  }

  private Path home() {
    return path("HF_HOME", userCache().resolve("huggingface"));
  }

  private Path path(String name, Path fallback) {
    String home = System.getProperty("user.home");
    return text(name)
        .map(value -> Path.of(value.matches("~([/\\\\].*)?") ? home + value.substring(1) : value))
        .orElse(fallback);
  }

  private boolean flag(String name) {
    return text(name).orElse("").matches("(?i)1|on|yes|true");
  }

  private Optional<String> text(String name) {
    return Optional.ofNullable(variables.get(name)).map(String::strip).filter(x -> !x.isEmpty());
  }
}
