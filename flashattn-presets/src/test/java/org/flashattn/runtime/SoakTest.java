package org.flashattn.runtime;

import static org.assertj.core.api.Assertions.assertThat;

import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Target;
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

  /** Otherwise glibc keeps what was freed, in an amount that depends on the threads' timing. */
  private static final Map<String, String> PLAIN_MALLOC =
      Map.of("MALLOC_ARENA_MAX", "1", "MALLOC_MMAP_THRESHOLD_", "65536");

  /** In a JVM whose own size stands still: its heap is resident from the start. */
  @OnEveryDevice
  void memoryStaysFlat(Target target, @TempDir Path folder) throws Exception {
    List<String> command =
        List.of(
            "-Xms256m",
            "-Xmx256m",
            // The native arguments of finished calls are freed after the next collection.
            "-Xmn8m",
            "-XX:+AlwaysPreTouch",
            "-XX:+UseSerialGC",
            "-XX:MarkSweepDeadRatio=0",
            // The optimising compiler takes megabytes, whenever the busy cores let it run.
            "-XX:TieredStopAtLevel=1",
            "-Dorg.bytedeco.javacpp.cachedir=" + folder.resolve("cache"),
            Soak.class.getName(),
            target.device().backend().name(),
            System.getProperty(CALLS));
    ChildJvm soak = ChildJvm.start(folder, PLAIN_MALLOC, command);
    // It may be long, and ends by itself if one of its phases hangs.
    soak.process().waitFor();
    String output = soak.output();
    System.out.println(target + ":\n" + output);
    assertThat(output).contains("memory stayed flat");
  }
}
