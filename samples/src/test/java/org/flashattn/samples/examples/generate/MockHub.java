package org.flashattn.samples.examples.generate;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpHandler;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;

/**
 * Two servers on the loopback interface: a hub that has owner/tiny for those with the token, and
 * the storage that it redirects to.
 */
final class MockHub implements AutoCloseable {
  static final String TOKEN = "secret";

  final List<String> requests = new CopyOnWriteArrayList<>();
  final List<String> served = new CopyOnWriteArrayList<>();
  final List<String> tokensAtStorage = new CopyOnWriteArrayList<>();
  volatile String commit = "c0ffee";
  volatile String revision = commit;
  volatile String cutOffFile = "";
  volatile String lostFile = "";
  volatile boolean hidesModel;

  private final List<HttpServer> servers = new ArrayList<>();
  private final Path files;
  private final String storage;
  private final String address;

  MockHub(Path files) throws IOException {
    this.files = files;
    storage = serve(this::answerAsStorage);
    address = serve(this::answerAsHub);
  }

  String address() {
    return address;
  }

  @Override
  public void close() {
    servers.forEach(server -> server.stop(0));
  }

  private String serve(HttpHandler handler) throws IOException {
    InetAddress loopback = InetAddress.getByAddress(new byte[] {127, 0, 0, 1});
    HttpServer server = HttpServer.create(new InetSocketAddress(loopback, 0), 0);
    server.createContext("/", handler);
    server.start();
    servers.add(server);
    return "http://127.0.0.1:" + server.getAddress().getPort();
  }

  /** Gives files only by {@link #revision}. The model was once called owner/old. */
  private void answerAsHub(HttpExchange exchange) throws IOException {
    try (exchange) {
      String path = exchange.getRequestURI().getPath();
      String file = path.substring(path.lastIndexOf('/') + 1);
      requests.add(file);
      var headers = exchange.getResponseHeaders();
      int status = 302;
      if (!("Bearer " + TOKEN).equals(exchange.getRequestHeaders().getFirst("Authorization"))) {
        status = 401;
      } else if (path.startsWith("/owner/old/")) {
        headers.add("Location", path.replace("/old/", "/tiny/"));
      } else if (hidesModel || !Files.exists(files.resolve(file))) {
        headers.add("X-Error-Code", hidesModel ? "RepoNotFound" : "EntryNotFound");
        status = 404;
      } else if (exchange.getRequestMethod().equals("GET") && !path.contains(revision)) {
        status = 400;
      } else {
        headers.add("X-Repo-Commit", commit);
        headers.add("Location", storage + "/moved/" + file);
      }
      exchange.sendResponseHeaders(status, -1);
    }
  }

  /** Redirects once more, within itself. */
  private void answerAsStorage(HttpExchange exchange) throws IOException {
    try (exchange) {
      tokensAtStorage.addAll(exchange.getRequestHeaders().getOrDefault("Authorization", List.of()));
      String name = exchange.getRequestURI().getPath().substring(1);
      if (name.startsWith("moved/")) {
        exchange.getResponseHeaders().add("Location", name.substring("moved".length()));
        exchange.sendResponseHeaders(307, -1);
        return;
      }
      if (name.equals(lostFile)) {
        exchange.sendResponseHeaders(404, -1);
        return;
      }
      served.add(name);
      byte[] bytes = Files.readAllBytes(files.resolve(name));
      exchange.sendResponseHeaders(200, bytes.length);
      exchange.getResponseBody().write(bytes, 0, name.equals(cutOffFile) ? 100 : bytes.length);
      exchange.getResponseBody().flush();
    }
  }
}
