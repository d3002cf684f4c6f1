package org.flashattn.runtime;

import static org.assertj.core.api.Assertions.assertThat;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;
import org.flashattn.Device;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Extracting and loading the library and every plug-in in use, where that is hard to do. */
class LoadingTest {
  private static final String FAILURE = "cannot load flashattn's native library: ";

  @TempDir Path folder;

  private final List<Device> devices = Target.devices().stream().map(Target::device).toList();
  private final String success =
      devices.stream()
          .map(device -> device.backend().name() + " on " + device + " gives [2.0, 2.0]")
          .toList()
          .toString();

  @Test
  void severalJvmsStartOnOneEmptyCache() throws Exception {
    List<ChildJvm> children = new ArrayList<>();
    for (int i = 0; i < 8; i++) {
      children.add(start("once", ownCache()));
    }
    for (ChildJvm child : children) {
      assertThat(child.output()).contains(success);
    }
  }

  @Test
  void aTruncatedCacheIsMended() throws Exception {
    assertThat(start("once", ownCache()).output()).contains(success);
    List<Path> libraries = librariesIn(folder.resolve("cache"));
    assertThat(libraries).isNotEmpty();
    for (Path library : libraries) {
      Files.write(library, new byte[100]);
    }
    assertThat(start("once", ownCache()).output()).contains(success);
  }

  @Test
  void withAReadOnlyHomeTheTemporaryFolderServes() throws Exception {
    Path temporary = Files.createDirectory(folder.resolve("tmp"));
    assertThat(
            start("once", "-Duser.home=" + unwritable(), "-Djava.io.tmpdir=" + temporary).output())
        .contains(success);
    assertThat(librariesIn(temporary)).isNotEmpty();
  }

  @Test
  void withNowhereToWriteItSaysWhatToSet() throws Exception {
    String home = "-Duser.home=" + unwritable();
    String temporary = "-Djava.io.tmpdir=" + unwritable();
    assertThat(start("once", home, temporary).output())
        .contains(FAILURE, "set -Dorg.bytedeco.javacpp.cachedir to a folder that is writable");
    assertThat(start("once", home, temporary, ownCache()).output()).contains(success);
  }

  @Test
  void aMissingLibrarySaysWhatToAdd() throws Exception {
    String advice = FAILURE + "it is not on the class path";
    assertThat(start("twice", ownCache(), "-Dorg.bytedeco.javacpp.platform=linux-ppc64le").output())
        .contains("first: " + advice, "second: " + advice)
        .contains("org.flashattn:flashattn-platform", "classifier linux-ppc64le");
  }

  @Test
  void classLoadersWorkSideBySide() throws Exception {
    assertThat(start("siblings", ownCache()).output().lines())
        .filteredOn(success::equals)
        .hasSize(4);
  }

  @Test
  void withJavaCppInAParentLoaderItSaysWhatToSet() throws Exception {
    String flag = "--add-opens=java.base/java.lang=ALL-UNNAMED";
    assertThat(start("shared-javacpp", ownCache()).output()).contains(FAILURE, flag);
    assertThat(start("shared-javacpp", ownCache(), flag).output()).contains(success);
  }

  private String ownCache() {
    return "-Dorg.bytedeco.javacpp.cachedir=" + folder.resolve("cache");
  }

  /** Not even root can make a folder inside a file. */
  private Path unwritable() throws IOException {
    return Files.createTempFile(folder, "file", "");
  }

  private static List<Path> librariesIn(Path cache) throws IOException {
    try (Stream<Path> files = Files.walk(cache)) {
      return files.filter(file -> file.toString().matches(".*\\.(so|dll|dylib)")).toList();
    }
  }

  private ChildJvm start(String program, String... options) throws IOException {
    List<String> command = new ArrayList<>(List.of(options));
    command.addAll(List.of(Loading.class.getName(), program));
    devices.forEach(device -> command.add(device.backend().name()));
    return ChildJvm.start(folder, Map.of(), command);
  }
}
