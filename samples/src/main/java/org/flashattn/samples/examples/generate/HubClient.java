package org.flashattn.samples.examples.generate;

import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.io.PrintWriter;
import java.net.HttpURLConnection;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Objects;
import java.util.Optional;
import org.flashattn.samples.cli.Text;

/** Asks the hub for a model's files. */
final class HubClient {
  private static final int TIMEOUT_MILLIS = 300_000;
  private static final int MAX_REDIRECTS = 8;
  private static final long PROGRESS_NANOS = 2_000_000_000L;

  private final String model;
  private final HubEnvironment environment;
  private final PrintWriter progress;

  /** The model has no such file. */
  @SuppressWarnings("serial")
  static final class NotPublishedException extends IOException {
    NotPublishedException(String message) {
      super(message);
    }
  }

  HubClient(String model, HubEnvironment environment, PrintWriter progress) {
    this.model = model;
    this.environment = environment;
    this.progress = progress;
  }

  /** Returns the main branch's commit, or its name if a mirror does not tell. */
  String mainCommit(String anyFile) throws IOException {
    String commit = request("HEAD", "main", anyFile).getHeaderField("X-Repo-Commit");
    return commit != null && commit.matches(HubCache.COMMIT) ? commit : "main";
  }

  /** Reports {@code folder} as the place where the file will be. */
  void download(String commit, String file, Path into, Path folder) throws IOException {
    HttpURLConnection response = request("GET", commit, file);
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

  private HttpURLConnection request(String method, String revision, String file)
      throws IOException {
    if (environment.isOffline()) {
      throw new IOException(
          "%s of %s is not in %s, and HF_HUB_OFFLINE is set"
              .formatted(file, model, environment.cache()));
    }
    String endpoint = environment.endpoint();
    URI address = URI.create(String.join("/", endpoint, model, "resolve", revision, file));
    HttpURLConnection response = follow(method, address, environment.token());
    int status = response.getResponseCode();
    if (status == HttpURLConnection.HTTP_OK || (method.equals("HEAD") && status / 100 == 3)) {
      return response;
    }
    if (!isAt(address, URI.create(response.getURL().toString()))) {
      // Only the hub can say that a file does not exist, which the cache then remembers.
      response.disconnect();
      throw new IOException(
          "%s, which %s redirects to, answered HTTP %s for %s of %s"
              .formatted(response.getURL().getHost(), endpoint, status, file, model));
    }
    // The hub also answers 404 for a model that the token does not open.
    String code = Objects.toString(response.getHeaderField("X-Error-Code"), "EntryNotFound");
    response.disconnect();
    String message = "%s answered HTTP %s for %s of %s".formatted(endpoint, status, file, model);
    if (List.of(401, 403, 404).contains(status)) {
      message += "; check the name, and set HF_TOKEN if the model is gated or private";
    }
    throw status == HttpURLConnection.HTTP_NOT_FOUND && code.equals("EntryNotFound")
        ? new NotPublishedException(message)
        : new IOException(message);
  }

  private static boolean isAt(URI hub, URI address) {
    return address.resolve("/").equals(hub.resolve("/"));
  }

  /**
   * Follows redirects by hand, so that the token goes to the hub and to no other host. A HEAD
   * request does not leave the hub, since only the hub's headers name the commit.
   */
  private static HttpURLConnection follow(String method, URI first, Optional<String> token)
      throws IOException {
    URI address = first;
    boolean isAtHub = true;
    try {
      for (int hop = 0; hop <= MAX_REDIRECTS; hop++) {
        HttpURLConnection connection = (HttpURLConnection) address.toURL().openConnection();
        connection.setRequestMethod(method);
        connection.setInstanceFollowRedirects(false);
        connection.setConnectTimeout(TIMEOUT_MILLIS / 10);
        connection.setReadTimeout(TIMEOUT_MILLIS);
        if (isAtHub && token.isPresent()) {
          connection.setRequestProperty("Authorization", "Bearer " + token.get());
        }
        boolean isRedirect = connection.getResponseCode() / 100 == 3;
        String location = connection.getHeaderField("Location");
        if (!isRedirect || location == null) {
          return connection;
        }
        address = address.resolve(location);
        isAtHub = isAt(first, address);
        if (!isAtHub && method.equals("HEAD")) {
          return connection;
        }
        connection.disconnect();
        if (!List.of("https", first.getScheme()).contains(address.getScheme())) {
          throw new IOException("redirected to a " + address.getScheme() + " address");
        }
      }
      throw new IOException("too many redirects");
    } catch (IOException e) {
      throw new IOException("cannot download " + first + ": " + e, e);
    }
  }
}
