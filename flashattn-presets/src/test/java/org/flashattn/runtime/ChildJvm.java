package org.flashattn.runtime;

import static org.assertj.core.api.Assertions.assertThat;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.TimeUnit;

/** A JVM with this one's class path that a test has started. */
record ChildJvm(Process process, Path log) {

  /** The log goes into the folder. The command is the JVM's options, a class, and arguments. */
  static ChildJvm start(Path folder, Map<String, String> environment, List<String> command)
      throws IOException {
    List<String> whole = new ArrayList<>();
    whole.add(Path.of(System.getProperty("java.home"), "bin", "java").toString());
    whole.addAll(List.of("-XX:TieredStopAtLevel=1", "-cp", System.getProperty("java.class.path")));
    whole.addAll(command);

    Path log = Files.createTempFile(folder, "jvm", ".log");
    ProcessBuilder builder =
        new ProcessBuilder(whole).redirectErrorStream(true).redirectOutput(log.toFile());
    builder.environment().putAll(environment);
    return new ChildJvm(builder.start(), log);
  }

  /** Waits for it to end, which it must do with the status 0. */
  String output() throws IOException, InterruptedException {
    try {
      assertThat(process.waitFor(3, TimeUnit.MINUTES)).as("the JVM has ended").isTrue();
    } finally {
      process.destroyForcibly();
    }
    String output = Files.readString(log);
    assertThat(process.exitValue()).as("the exit status after: %s", output).isZero();
    deleteLog();
    return output;
  }

  /** Wine closes a process's files a little after its end, and the folder cannot go before that. */
  private void deleteLog() throws InterruptedException {
    for (int tries = 0; tries < 200 && !log.toFile().delete(); tries++) {
      Thread.sleep(50);
    }
  }
}
