package org.flashattn.samples.examples.generate;

import static java.nio.file.StandardCopyOption.ATOMIC_MOVE;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Optional;
import java.util.UUID;

/**
 * One model's part of the cache that Hugging Face's clients share. Each file appears whole or not
 * at all, so several programs may fill it at once.
 *
 * <pre>
 * refs/main              the commit of the main branch
 * snapshots/COMMIT/FILE  a file, or another client's link to one
 * blobs/*.incomplete     downloads under way
 * .no_exist/COMMIT/FILE  says that the commit has no such file
 * </pre>
 */
final class HubCache {
  /** A commit becomes the name of a folder, so it may have only these characters. */
  static final String COMMIT = "[\\w-]+";

  private final Path root;

  interface Filler {
    void fill(Path file) throws IOException;
  }

  HubCache(Path cache, String model) {
    root = cache.resolve("models--" + model.replace("/", "--"));
  }

  Optional<String> main() throws IOException {
    Path file = root.resolve("refs/main");
    return Optional.of(Files.exists(file) ? TextFile.read(file).strip() : "")
        .filter(commit -> commit.matches(COMMIT));
  }

  void setMain(String commit) throws IOException {
    Files.createDirectories(snapshot(commit));
    writeWhole(root.resolve("refs/main"), partial -> Files.writeString(partial, commit));
  }

  Path snapshot(String commit) {
    return root.resolve("snapshots").resolve(commit);
  }

  boolean isAbsent(String commit, String file) {
    return Files.exists(absence(commit, file));
  }

  void markAbsent(String commit, String file) throws IOException {
    writeWhole(absence(commit, file), Files::createFile);
  }

  void add(String commit, String file, Filler content) throws IOException {
    writeWhole(snapshot(commit).resolve(file), content);
  }

  private Path absence(String commit, String file) {
    return root.resolve(".no_exist").resolve(commit).resolve(file);
  }

  private void writeWhole(Path path, Filler filler) throws IOException {
    Path blobs = Files.createDirectories(root.resolve("blobs"));
    Path partial = blobs.resolve(UUID.randomUUID() + ".incomplete");
    partial.toFile().deleteOnExit();
    try {
      filler.fill(partial);
      Files.createDirectories(path.getParent());
      Files.move(partial, path, ATOMIC_MOVE);
    } finally {
      Files.deleteIfExists(partial);
    }
  }
}
