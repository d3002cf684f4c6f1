package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.TimeUnit;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** What depends on how a JVM starts, or on being its first use of the library. */
@Tag("kernels")
class FreshJvmTest {
  @TempDir Path folder;

  @OnEveryDevice
  void theFirstCallMayBeInsideAPointerScope(Target target) throws Exception {
    assertThat(start(List.of(), "scope", target.device().backend().name()).output())
        .contains("inside: [2.0, 2.0]", "after: [2.0, 2.0]");
  }

  /** Cards of compute capability 8.6 and 8.9 give a block no more. */
  @OnEveryGpu
  void sm80KernelsFitIn99KiBOfSharedMemory(Target target) throws Exception {
    assumeTrue(target.device().backend() == Backend.SM80, "only SM80 runs on such cards");
    String output = start(List.of(), "small-shared-memory").output();
    assertThat(output).contains("forward", "backward", "decode");
    assertThat(output.lines().filter(line -> line.startsWith("plan: ")))
        .allSatisfy(plan -> assertThat(plan).matches(".*, \\d\\d? KiB"));
  }

  @Test
  void aSmallHeapServesALargeCacheWithoutForcedCollections() throws Exception {
    assertThat(
            start(List.of("-Xmx256m", "-XX:MaxDirectMemorySize=4m", "-Xlog:gc"), "small-heap")
                .output())
        .contains("sum: 120000.0")
        .doesNotContain("System.gc()");
  }

  @Test
  void aSmallHeapServesALargeKvCacheWithoutForcedCollections() throws Exception {
    assertThat(start(List.of("-Xmx256m", "-Xlog:gc"), "small-heap-paged").output())
        .contains("GiB: 4", "sum: 5000.0")
        .doesNotContain("System.gc()");
  }

  @Test
  @Tag("driver-errors")
  void withoutAGpuTheCpuWorksAndTheGpuGivesItsReason() throws Exception {
    assertThat(start(List.of(), "no-gpu").output())
        .contains("cpu gives [2.0, 2.0]", "cuda:0 is unavailable", "NVIDIA driver")
        .contains("rocm:0 is unavailable", "no HIP runtime");
  }

  @Test
  void aMissingLibrarySaysWhatToAdd() throws Exception {
    String advice =
        "cannot load flashattn's native library. Depend on org.flashattn:flashattn-platform";
    assertThat(
            start(List.of("-Dorg.bytedeco.javacpp.platform=linux-ppc64le"), "no-library").output())
        .contains("first: " + advice, "second: " + advice, "classifier linux-ppc64le", "cachedir");
  }

  @Test
  void severalJvmsStartOnOneEmptyCache() throws Exception {
    List<Child> children = new ArrayList<>();
    for (int i = 0; i < 8; i++) {
      children.add(start(List.of(), "cpu"));
    }
    for (Child child : children) {
      assertThat(child.output()).contains("cpu gives [2.0, 2.0]");
    }
  }

  private record Child(Process process, Path log) {
    String output() throws IOException, InterruptedException {
      try {
        assertThat(process.waitFor(3, TimeUnit.MINUTES)).as("the JVM has ended").isTrue();
      } finally {
        process.destroyForcibly();
      }
      String output = Files.readString(log);
      assertThat(process.exitValue()).as("the exit status after: %s", output).isZero();
      return output;
    }
  }

  private Child start(List<String> options, String... arguments) throws IOException {
    List<String> command = new ArrayList<>();
    command.add(Path.of(System.getProperty("java.home"), "bin", "java").toString());
    command.addAll(
        List.of("-XX:TieredStopAtLevel=1", "-cp", System.getProperty("java.class.path")));
    command.add("-Dorg.bytedeco.javacpp.cachedir=" + folder.resolve("cache"));
    command.addAll(options);
    command.add(FreshJvm.class.getName());
    command.addAll(List.of(arguments));

    Path log = Files.createTempFile(folder, "jvm", ".log");
    ProcessBuilder builder =
        new ProcessBuilder(command).redirectErrorStream(true).redirectOutput(log.toFile());
    if (arguments[0].equals("no-gpu")) {
      builder.environment().put("CUDA_VISIBLE_DEVICES", "-1");
      builder.environment().put("FLASHATTN_HIP_LIBRARY", folder.resolve("absent.so").toString());
    }
    if (arguments[0].equals("small-shared-memory")) {
      builder.environment().put("FLASHATTN_SHARED_MEMORY_KIB", "99");
    }
    return new Child(builder.start(), log);
  }
}
