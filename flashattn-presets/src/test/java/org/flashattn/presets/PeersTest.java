package org.flashattn.presets;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;
import static org.junit.jupiter.api.Assertions.assertIterableEquals;

import java.io.File;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Properties;
import org.bytedeco.javacpp.Loader;
import org.bytedeco.javacpp.tools.Logger;
import org.bytedeco.javacpp.tools.Parser;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class PeersTest {
  private static final String ADVICE = "%s is stale: run scripts/generate-peers";

  @Test
  void committedPeersAreWhatTheHeaderGives(@TempDir Path folder) throws Exception {
    Files.writeString(folder.resolve("flashattn.h"), resource("include/flashattn.h"));
    Properties properties = new Properties();
    properties.putAll(Loader.loadProperties());
    properties.setProperty("platform.includepath", folder.toString());

    File[] peers =
        new Parser(new QuietLogger(), properties, "UTF-8", "\n")
            .parse(folder.toFile(), new String[0], FlashAttnConfig.class);

    // The global class names each of the others, so a removed struct shows there.
    assertThat(peers).extracting(File::getName).contains("FlashAttn.java");
    for (File peer : peers) {
      assertIterableEquals(
          linesAfterBanner(Files.readString(peer.toPath())),
          linesAfterBanner(resource("committed/org/flashattn/peer/" + peer.getName())),
          ADVICE.formatted(peer.getName()));
    }
  }

  /** The banner has JavaCPP's version, which JavaCPP does not know inside a shaded jar. */
  private static List<String> linesAfterBanner(String source) {
    return source.lines().skip(1).toList();
  }

  private static String resource(String name) throws IOException {
    try (InputStream in = PeersTest.class.getResourceAsStream("/peers/" + name)) {
      assertThat(in).as(ADVICE, name).isNotNull();
      return new String(in.readAllBytes(), UTF_8);
    }
  }

  private static final class QuietLogger extends Logger {
    @Override
    public void info(String message) {}
  }
}
