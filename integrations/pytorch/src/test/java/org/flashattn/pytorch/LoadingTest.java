package org.flashattn.pytorch;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.stream.Collectors.joining;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;

import java.io.File;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.Predicate;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** What {@code install} does in a JVM that has not used PyTorch yet. */
class LoadingTest {
  private static final String CACHE = "org.bytedeco.javacpp.cachedir";
  private static final Path JDK = Path.of(System.getProperty("java.home"));

  /** Loads the libraries that it is given, and installs. */
  static final class Program {
    private Program() {}

    public static void main(String[] libraries) {
      Arrays.stream(libraries).forEach(System::load);
      try {
        System.out.println(FlashTorch.install());
      } catch (IllegalStateException e) {
        System.out.println("Refused: " + e.getMessage());
      }
    }
  }

  @Test
  void loadsThePresetsWithoutAWarning() throws Exception {
    assertThat(run(entry -> true))
        .contains("flashattn took 0 calls, and passed on none")
        .doesNotContain("Overriding");
  }

  @Test
  void namesTheDependenciesIfThereIsNoPyTorch() throws Exception {
    assertThat(run(entry -> !entry.contains("bytedeco/pytorch")))
        .contains("Refused: PyTorch is not loaded; depend on");
  }

  @Test
  void refusesAPyTorchThatLacksAFunction(@TempDir Path folder) throws Exception {
    Path standIn = Files.copy(JDK.resolve("lib/libprefs.so"), folder.resolve("libtorch_cpu.so"));

    assertThat(run(entry -> true, standIn.toString()))
        .contains("Refused: this version of PyTorch", "lacks aoti_torch_library_init_impl");
  }

  @Test
  void cudaIsRefusedWithoutItsPlugins() {
    assertThatIllegalStateException()
        .isThrownBy(FlashTorch::installWithCuda)
        .withMessageContaining("cuda:0");
  }

  private static String run(Predicate<String> onClassPath, String... libraries)
      throws IOException, InterruptedException {
    String classPath =
        Arrays.stream(System.getProperty("java.class.path").split(File.pathSeparator))
            .filter(onClassPath)
            .collect(joining(File.pathSeparator));
    List<String> command = new ArrayList<>();
    command.add(JDK.resolve("bin/java").toString());
    command.add("-D" + CACHE + "=" + System.getProperty(CACHE));
    command.addAll(List.of("-cp", classPath, Program.class.getName()));
    command.addAll(List.of(libraries));
    Process process = new ProcessBuilder(command).redirectErrorStream(true).start();
    String output = new String(process.getInputStream().readAllBytes(), UTF_8);
    assertThat(process.waitFor()).as(output).isZero();
    return output;
  }
}
