package org.flashattn.samples.examples.generate;

import static java.nio.file.StandardCopyOption.ATOMIC_MOVE;

import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.io.PrintWriter;
import java.net.HttpURLConnection;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.UUID;
import org.flashattn.samples.cli.Text;

/**
 * Downloads a checkpoint from Hugging Face into a cache. Each file appears whole or not at all, and
 * all come from one commit, even if the download is interrupted and taken up later.
 */
final class Hub {
  private static final String NAME = "\\w[\\w.-]*/\\w[\\w.-]*";
  private static final int TIMEOUT_MILLIS = 300_000;
  private static final int MAX_REDIRECTS = 8;
  private static final long PROGRESS_NANOS = 2_000_000_000L;

  private final String model;
  private final String endpoint;
  private final String token;
  private final Path folder;
  private final PrintWriter progress;

  private Hub(String model, Map<String, String> environment, PrintWriter progress) {
    this.model = model;
    this.progress = progress;
    endpoint = variable(environment, "HF_ENDPOINT", "https://huggingface.co").replaceAll("/+$", "");
    token = variable(environment, "HF_TOKEN", "");
    String cache =
        variable(environment, "XDG_CACHE_HOME", System.getProperty("user.home") + "/.cache");
    folder = Path.of(cache, "flashattn", "models", model);
  }

  /** Returns the folder of that name if there is one, and otherwise the downloaded checkpoint. */
  static Path locate(String model, Map<String, String> environment, PrintWriter progress)
      throws IOException {
    if (Files.isDirectory(Path.of(model))) {
      return Path.of(model);
    }
    if (!model.matches(NAME)) {
      throw new IllegalArgumentException(
          "--model is '" + model + "'; expected a folder, or a Hugging Face name as owner/name");
    }
    return new Hub(model, environment, progress).download();
  }

  private static String variable(Map<String, String> environment, String name, String fallback) {
    String value = environment.getOrDefault(name, "").strip();
    return value.isEmpty() ? fallback : value;
  }

  private Path download() throws IOException {
    Path complete = folder.resolve(".complete");
    if (Files.exists(complete)) {
      return folder;
    }
    if (!endpoint.matches("https?://[^/\\s]+\\S*")) {
      throw new IllegalArgumentException(
          "HF_ENDPOINT is '" + endpoint + "'; expected an http or https address");
    }
    if (!token.matches("\\p{Graph}*")) {
      throw new IllegalArgumentException("HF_TOKEN has a space or a character outside ASCII");
    }
    String commit = commit();
    fetch(commit, Config.FILE, true);
    Config.read(folder); // Refuses an unsuitable model before its weights are fetched.
    fetch(commit, Tokenizer.FILE, true);
    for (String file :
        List.of(
            ChatTemplate.SETTINGS_FILE,
            ChatTemplate.FILE,
            SpecialTokens.OLD_FILE,
            GenerateCommand.SETTINGS_FILE,
            Weights.INDEX)) {
      fetch(commit, file, false);
    }
    for (String file : Weights.fileNames(folder)) {
      fetch(commit, file, true);
    }
    Files.writeString(complete, "");
    return folder;
  }

  /** Returns the commit that the main branch had when the download began. */
  private String commit() throws IOException {
    Path pin = folder.resolve(".commit");
    if (!Files.exists(pin)) {
      HttpURLConnection response = request("HEAD", address("main", Config.FILE), false);
      String commit = Objects.toString(response.getHeaderField("X-Repo-Commit"), "");
      if (response.getResponseCode() >= HttpURLConnection.HTTP_BAD_REQUEST) {
        throw refusal(response, Config.FILE);
      }
      Files.createDirectories(folder);
      writeWhole(
          pin, partial -> Files.writeString(partial, commit.matches("\\w+") ? commit : "main"));
    }
    return Files.readString(pin);
  }

  private void fetch(String commit, String file, boolean isRequired) throws IOException {
    Path path = folder.resolve(file);
    if (Files.exists(path)) {
      return;
    }
    HttpURLConnection response = request("GET", address(commit, file), true);
    try {
      if (response.getResponseCode() == HttpURLConnection.HTTP_OK) {
        writeWhole(path, partial -> receive(response, file, partial));
      } else if (isRequired || response.getResponseCode() != HttpURLConnection.HTTP_NOT_FOUND) {
        throw refusal(response, file);
      }
    } finally {
      response.disconnect();
    }
  }

  private URI address(String revision, String file) {
    return URI.create(String.join("/", endpoint, model, "resolve", revision, file));
  }

  /** Follows redirects by hand, so that the token goes to the endpoint and to no other host. */
  private HttpURLConnection request(String method, URI first, boolean follow) throws IOException {
    URI address = first;
    try {
      for (int hop = 0; hop <= MAX_REDIRECTS; hop++) {
        HttpURLConnection connection = (HttpURLConnection) address.toURL().openConnection();
        connection.setRequestMethod(method);
        connection.setInstanceFollowRedirects(false);
        connection.setConnectTimeout(TIMEOUT_MILLIS / 10);
        connection.setReadTimeout(TIMEOUT_MILLIS);
        if (!token.isEmpty() && address.resolve("/").equals(first.resolve("/"))) {
          connection.setRequestProperty("Authorization", "Bearer " + token);
        }
        boolean isRedirect = connection.getResponseCode() / 100 == 3;
        String location = connection.getHeaderField("Location");
        if (!follow || !isRedirect || location == null) {
          return connection;
        }
        connection.disconnect();
        address = address.resolve(location);
        if (!List.of("https", first.getScheme()).contains(address.getScheme())) {
          throw new IOException("redirected to a " + address.getScheme() + " address");
        }
      }
      throw new IOException("too many redirects");
    } catch (IOException e) {
      throw new IOException("cannot download " + first + ": " + e, e);
    }
  }

  private IOException refusal(HttpURLConnection response, String file) throws IOException {
    int status = response.getResponseCode();
    String advice =
        List.of(401, 403, 404).contains(status)
            ? "; check the name, and set HF_TOKEN if the model is gated or private"
            : "";
    return new IOException(
        "%s answered HTTP %s for %s of %s%s".formatted(endpoint, status, file, model, advice));
  }

  private void receive(HttpURLConnection response, String file, Path into) throws IOException {
    long size = response.getContentLengthLong();
    progress.println(
        "Downloading " + file + (size < 0 ? "" : ", " + Text.bytes(size)) + ", to " + folder);
    long received = 0;
    long reported = System.nanoTime();
    byte[] buffer = new byte[1 << 16];
    try (InputStream in = response.getInputStream();
        OutputStream out = Files.newOutputStream(into)) {
      for (int count = in.read(buffer); count >= 0; count = in.read(buffer)) {
        out.write(buffer, 0, count);
        received += count;
        if (System.nanoTime() - reported > PROGRESS_NANOS) {
          reported = System.nanoTime();
          progress.println(
              "  " + Text.bytes(received) + (size > 0 ? ", " + 100 * received / size + "%" : ""));
        }
      }
      if (received < size) {
        throw new IOException("the connection closed early");
      }
    } catch (IOException e) {
      throw new IOException(
          "the download of %s stopped after %s: %s"
              .formatted(file, Text.bytes(received), Text.reason(e)),
          e);
    }
  }

  private interface Filler {
    void fill(Path file) throws IOException;
  }

  private static void writeWhole(Path path, Filler filler) throws IOException {
    Path partial = path.resolveSibling("." + UUID.randomUUID() + ".partial");
    partial.toFile().deleteOnExit();
    try {
      filler.fill(partial);
      Files.move(partial, path, ATOMIC_MOVE);
    } finally {
      Files.deleteIfExists(partial);
    }
  }
}
