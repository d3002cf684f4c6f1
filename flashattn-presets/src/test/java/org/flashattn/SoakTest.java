package org.flashattn;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;

import java.nio.file.Path;
import java.util.Map;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.condition.EnabledIfSystemProperty;
import org.junit.jupiter.api.io.TempDir;

/** Memory stays flat while many threads call, allocate and close. See {@link Soak}. */
@Tag("soak")
@EnabledIfSystemProperty(
    named = SoakTest.CALLS,
    matches = "\\d+",
    disabledReason = "long: set " + SoakTest.CALLS + " to a number of calls")
class SoakTest {
  static final String CALLS = "flashattn.test.soak";

  /** In a JVM whose own size stands still: its heap is resident from the start. */
  @OnEveryDevice
  void memoryStaysFlat(Target target, @TempDir Path cache) throws Exception {
    ProcessBuilder builder =
        new ProcessBuilder(
                Path.of(System.getProperty("java.home"), "bin", "java").toString(),
                "-Xms256m",
                "-Xmx256m",
                "-XX:+AlwaysPreTouch",
                "-XX:+UseSerialGC",
                "-XX:MarkSweepDeadRatio=0",
                "-XX:TieredStopAtLevel=1",
                "-Dorg.bytedeco.javacpp.cachedir=" + cache,
                "-cp",
                System.getProperty("java.class.path"),
                Soak.class.getName(),
                target.device().backend().name(),
                System.getProperty(CALLS))
            .redirectErrorStream(true);
    // Otherwise glibc keeps what was freed, in an amount that depends on the threads' timing.
    builder
        .environment()
        .putAll(Map.of("MALLOC_ARENA_MAX", "1", "MALLOC_MMAP_THRESHOLD_", "65536"));
    Process soak = builder.start();
    String output = new String(soak.getInputStream().readAllBytes(), UTF_8);
    System.out.println(target + ":\n" + output);

    assertThat(soak.waitFor()).as("the exit status after: %s", output).isZero();
    assertThat(output).contains("memory stayed flat");
  }
}
