package org.flashattn.samples.tools.replay;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;

/** Gives each input a place for its result, where it replaces no input and no other new result. */
final class ResultFolder {
  private final Path folder;
  private final Set<Path> realInputs = new HashSet<>();
  private final Map<Path, Path> inputOfResult = new HashMap<>();

  ResultFolder(Path folder, List<Path> inputs) throws IOException {
    if (Files.exists(folder) && !Files.isDirectory(folder)) {
      throw new IllegalArgumentException("--out " + folder + " is a file; expected a directory");
    }
    this.folder = Files.createDirectories(folder);
    for (Path input : inputs) {
      if (Files.isRegularFile(input)) {
        realInputs.add(input.toRealPath());
      }
    }
  }

  /** Returns the path for an input's result, having removed what an earlier run left there. */
  Path claim(Path input) throws IOException {
    if (Files.isDirectory(input)) {
      throw new IllegalArgumentException("is a directory; expected a file");
    }
    Path result = folder.resolve(input.getFileName());
    if (Files.isRegularFile(result) && realInputs.contains(result.toRealPath())) {
      throw new IllegalArgumentException(
          "its result would overwrite the input " + result + "; choose another --out");
    }
    if (Files.isDirectory(result)) {
      throw new IllegalArgumentException("its result would replace the directory " + result);
    }
    Path earlier = inputOfResult.putIfAbsent(result, input);
    if (earlier != null) {
      throw new IllegalArgumentException(
          "has the same name as " + earlier + "; rename it, or run it with another --out");
    }
    Files.deleteIfExists(result);
    return result;
  }
}
