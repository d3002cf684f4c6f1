package org.flashattn.samples.examples.generate;

import static java.nio.charset.StandardCharsets.ISO_8859_1;
import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.concurrent.TimeUnit;
import java.util.stream.Stream;
import org.flashattn.samples.Main;
import org.flashattn.samples.Run;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.EnabledOnOs;
import org.junit.jupiter.api.condition.OS;
import org.junit.jupiter.api.io.TempDir;

/** Starts a JVM for each run, as the locale is fixed when one starts. */
@EnabledOnOs(OS.LINUX)
class LocaleTest {
  private static final String PROMPT = "Größe 🌈";
  private static final String OPTIONS = "--raw --device cpu --cache fp32 --max-tokens 20";

  @TempDir Path folder;

  @BeforeEach
  void saveAModelAndAPrompt() throws IOException {
    new TinyCheckpoint().save(folder, 1);
    Files.writeString(folder.resolve("prompt"), PROMPT);
  }

  @Test
  void writesUtf8InAnyLocale() throws Exception {
    Stream<Object> command = Stream.of("generate", "--model", folder, PROMPT);
    String expected =
        Run.of(Stream.concat(command, Stream.of(OPTIONS.split(" ", -1))).toArray()).out();
    assertThat(expected).containsPattern("\\P{ASCII}");
    assertThat(launch("C", OPTIONS + " --prompt-file prompt").out()).isEqualTo(expected);
    assertThat(launch("C.UTF-8", OPTIONS + " \"$(cat prompt)\"").out()).isEqualTo(expected);
  }

  @Test
  void writesErrorsInUtf8() throws Exception {
    Files.writeString(folder.resolve("config.json"), "{\"model_type\": \"größe\"}");
    launch("C", OPTIONS).assertFailed(1, "größe");
  }

  @Test
  void refusesAnArgumentThatTheLocaleCannotRead() throws Exception {
    launch("C", "\"$(cat prompt)\"").assertFailed(2, "argument 4", "LC_ALL=C.UTF-8");
    Files.writeString(folder.resolve("prompt"), "Größe", ISO_8859_1);
    launch("C.UTF-8", "\"$(cat prompt)\"").assertFailed(2, "argument 4", "encoding, UTF-8");
  }

  /** A shell makes the arguments, so that their bytes do not depend on this JVM's locale. */
  private Run launch(String locale, String arguments) throws IOException, InterruptedException {
    String cache = "org.bytedeco.javacpp.cachedir";
    ProcessBuilder builder =
        new ProcessBuilder(
            "sh",
            "-c",
            "exec \"$@\" generate --model . " + arguments + " > out 2> err",
            "sh",
            System.getProperty("java.home") + "/bin/java",
            "--enable-native-access=ALL-UNNAMED",
            "-D" + cache + "=" + System.getProperty(cache, folder.toString()),
            "-cp",
            System.getProperty("java.class.path"),
            Main.class.getName());
    builder.environment().put("LC_ALL", locale);
    builder.environment().remove("JAVA_TOOL_OPTIONS");
    Process process = builder.directory(folder.toFile()).start();
    try {
      assertThat(process.waitFor(5, TimeUnit.MINUTES)).isTrue();
      return new Run(process.exitValue(), read("out"), read("err"));
    } finally {
      process.destroy();
    }
  }

  private String read(String name) throws IOException {
    return Files.readString(folder.resolve(name), UTF_8);
  }
}
