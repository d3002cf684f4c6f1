package org.flashattn.runtime;

import static org.assertj.core.api.Assertions.assertThat;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.io.IOException;
import java.lang.module.ModuleFinder;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.flashattn.Backend;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryGpu;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.condition.OS;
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
    List<String> reasons =
        OS.LINUX.isCurrentOs()
            ? List.of("NVIDIA driver", "no HIP runtime")
            : List.of("the GPU back ends need Linux");
    assertThat(start(List.of(), "no-gpu").output())
        .contains("cpu gives [2.0, 2.0]", "cuda:0 is unavailable", "rocm:0 is unavailable")
        .contains(reasons);
  }

  /** The ROCm emulator reports a stray access only once; rocm/test checks its status. */
  @OnEveryCudaGpu
  @Tag("driver-errors")
  void aLostDeviceHasItsOwnExceptionAndLeavesTheCpuUsable(Target target) throws Exception {
    assertThat(start(List.of(), "stray-access", target.device().backend().name()).output())
        .contains("cpu gives [2.0, 2.0]");
  }

  /** A container's quota reaches the library through the same count. */
  @Test
  void theCpuHasAsManyThreadsAsTheJvmCountsProcessors() throws Exception {
    for (int processors : new int[] {1, 3}) {
      assertThat(start(List.of("-XX:ActiveProcessorCount=" + processors), "threads").output())
          .contains("threads: " + List.of(processors, processors));
    }
  }

  @Test
  void aBufferOverAClosedSegmentOfJdk17Throws() throws Exception {
    String module = "jdk.incubator.foreign";
    assumeTrue(
        Runtime.version().feature() == 17 && ModuleFinder.ofSystem().find(module).isPresent(),
        "this runtime lacks JDK 17's " + module);
    assertThat(start(List.of("--add-modules=" + module), "incubator").output())
        .doesNotContain("Exception");
  }

  private ChildJvm start(List<String> options, String... arguments) throws IOException {
    List<String> command = new ArrayList<>(options);
    command.add("-Dorg.bytedeco.javacpp.cachedir=" + folder.resolve("cache"));
    command.add(FreshJvm.class.getName());
    command.addAll(List.of(arguments));
    Map<String, String> environment =
        switch (arguments[0]) {
          case "no-gpu" ->
              Map.of(
                  "CUDA_VISIBLE_DEVICES",
                  "-1",
                  "FLASHATTN_HIP_LIBRARY",
                  folder.resolve("absent.so").toString());
          case "small-shared-memory" -> Map.of("FLASHATTN_SHARED_MEMORY_KIB", "99");
          default -> Map.of();
        };
    return ChildJvm.start(folder, environment, command);
  }
}
