package org.flashattn.samples.examples.generate;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIOException;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpHandler;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CopyOnWriteArrayList;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/** Against two servers on the loopback interface: a hub, and the storage that it redirects to. */
class HubTest {
  private static final String SHARD = "model-1.safetensors";

  private final List<HttpServer> servers = new ArrayList<>();
  private final List<String> served = new CopyOnWriteArrayList<>();
  private final StringWriter progress = new StringWriter();
  private volatile boolean cutsOff;
  private String hub;
  private String storage;

  @TempDir Path remote;
  @TempDir Path cache;

  @BeforeEach
  void start() throws IOException {
    new TinyCheckpoint().save(remote, 2);
    storage = serve(this::answerAsStorage);
    hub = serve(this::answerAsHub);
  }

  @AfterEach
  void stop() {
    servers.forEach(server -> server.stop(0));
  }

  @Test
  void downloadsOnce() throws IOException {
    Path folder = locate("owner/tiny", "secret");
    assertThat(folder.resolve(SHARD)).hasSameBinaryContentAs(remote.resolve(SHARD));
    assertThat(progress.toString()).contains(SHARD);
    served.clear();
    assertThat(locate("owner/tiny", "")).isEqualTo(folder);
    assertThat(served).isEmpty();
  }

  @Test
  void keepsOnlyWholeFilesAndFetchesTheRestLater() throws IOException {
    cutsOff = true;
    assertThatIOException()
        .isThrownBy(() -> locate("owner/tiny", "secret"))
        .withMessageContaining(SHARD);
    assertThat(cache.resolve("flashattn/models/owner/tiny"))
        .isDirectoryNotContaining("glob:**{.partial," + SHARD + "}");
    cutsOff = false;
    served.clear();
    locate("owner/tiny", "secret");
    assertThat(served).containsExactly(SHARD);
  }

  @Test
  void refusesAModelBeforeFetchingItsWeights() throws IOException {
    Files.writeString(remote.resolve("config.json"), "{\"model_type\": \"bert\"}");
    assertThatIllegalArgumentException()
        .isThrownBy(() -> locate("owner/tiny", "secret"))
        .withMessageContaining("bert");
    assertThat(served).containsExactly("config.json");
  }

  @Test
  void refusesAShardOutsideTheFolder() throws IOException {
    TinyCheckpoint.writeJson(
        remote.resolve("model.safetensors.index.json"),
        Map.of("weight_map", Map.of("x", "../a.safetensors")));
    assertThatIllegalArgumentException()
        .isThrownBy(() -> locate("owner/tiny", "secret"))
        .withMessageContaining("same folder");
  }

  @Test
  void asksForAToken() {
    assertThatIOException()
        .isThrownBy(() -> locate("owner/tiny", ""))
        .withMessageContainingAll("401", "HF_TOKEN");
    assertThat(cache).isEmptyDirectory();
  }

  @ParameterizedTest
  @ValueSource(strings = {"tiny", "../tiny", "owner/..", "/no/such/folder"})
  void refusesWhatIsNeitherAFolderNorAName(String model) {
    assertThatIllegalArgumentException()
        .isThrownBy(() -> locate(model, ""))
        .withMessageContaining("expected a folder");
  }

  private Path locate(String model, String token) throws IOException {
    return Hub.locate(
        model,
        Map.of("HF_ENDPOINT", hub + "/", "HF_TOKEN", token, "XDG_CACHE_HOME", cache.toString()),
        new PrintWriter(progress, true));
  }

  private String serve(HttpHandler handler) throws IOException {
    InetAddress loopback = InetAddress.getByAddress(new byte[] {127, 0, 0, 1});
    HttpServer server = HttpServer.create(new InetSocketAddress(loopback, 0), 0);
    server.createContext("/", handler);
    server.start();
    servers.add(server);
    return "http://127.0.0.1:" + server.getAddress().getPort();
  }

  /** Gives files only by their commit, and only with the token. */
  private void answerAsHub(HttpExchange exchange) throws IOException {
    try (exchange) {
      String file = exchange.getRequestURI().getPath().replace("/owner/tiny/resolve/c0ffee/", "");
      exchange.getResponseHeaders().add("X-Repo-Commit", "c0ffee");
      exchange.getResponseHeaders().add("Location", storage + "/" + file);
      boolean isAllowed =
          "Bearer secret".equals(exchange.getRequestHeaders().getFirst("Authorization"));
      exchange.sendResponseHeaders(isAllowed ? 302 : 401, -1);
    }
  }

  /** Refuses a request that has a token. */
  private void answerAsStorage(HttpExchange exchange) throws IOException {
    try (exchange) {
      String name = exchange.getRequestURI().getPath().substring(1);
      if (exchange.getRequestHeaders().containsKey("Authorization")) {
        exchange.sendResponseHeaders(400, -1);
      } else if (name.contains("/") || !Files.exists(remote.resolve(name))) {
        exchange.sendResponseHeaders(404, -1);
      } else {
        served.add(name);
        byte[] bytes = Files.readAllBytes(remote.resolve(name));
        exchange.sendResponseHeaders(200, bytes.length);
        exchange
            .getResponseBody()
            .write(bytes, 0, cutsOff && name.equals(SHARD) ? 100 : bytes.length);
        exchange.getResponseBody().flush();
      }
    }
  }
}
