package org.flashattn.samples.examples.generate;

import java.io.IOException;
import java.io.PrintWriter;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import org.flashattn.samples.cli.Text;

/**
 * Finds a checkpoint in Hugging Face's cache, and downloads what it lacks. All files come from one
 * commit, even if the download is interrupted and taken up later.
 */
final class Hub {
  private static final String NAME = "(?!.*--)\\w[\\w.-]*/\\w[\\w.-]*";
  private static final List<String> OPTIONAL_FILES =
      List.of(
          ChatTemplate.SETTINGS_FILE,
          ChatTemplate.FILE,
          SpecialTokens.OLD_FILE,
          GenerateCommand.SETTINGS_FILE);

  private final HubClient client;
  private final HubCache cache;
  private final PrintWriter progress;
  private final String commit;
  private final Path folder;

  private Hub(String model, HubEnvironment environment, PrintWriter progress) throws IOException {
    this.progress = progress;
    client = new HubClient(model, environment, progress);
    cache = new HubCache(environment.cache(), model);
    if (cache.main().isEmpty()) {
      cache.setMain(client.mainCommit(Config.FILE));
    }
    commit = cache.main().orElseThrow();
    folder = cache.snapshot(commit);
  }

  /** Returns the folder of that name if there is one, and otherwise the cached checkpoint. */
  static Path locate(String model, Map<String, String> variables, PrintWriter progress)
      throws IOException {
    if (Files.isDirectory(Path.of(model))) {
      return Path.of(model);
    }
    if (!model.matches(NAME)) {
      throw new IllegalArgumentException(
          "--model is '" + model + "'; expected a folder, or a Hugging Face name as owner/name");
    }
    HubEnvironment environment = new HubEnvironment(variables);
    // A model that an earlier release stored is used where it lies.
    Path stored = environment.userCache().resolve("flashattn/models").resolve(model);
    return Files.exists(stored.resolve(".complete"))
        ? stored
        : new Hub(model, environment, progress).complete();
  }

  private Path complete() throws IOException {
    require(Config.FILE);
    Config.read(folder); // Refuses an unsuitable model before its weights are fetched.
    require(Tokenizer.FILE);
    boolean hasWeights = Checkpoint.fileNames(folder).stream().allMatch(this::has);
    try {
      for (String file : OPTIONAL_FILES) {
        fetchIfPublished(file);
      }
    } catch (IOException e) {
      // Not every program notes which files a model lacks, and a cached model must work offline.
      if (!hasWeights) {
        throw e;
      }
      progress.println("Using only the files in " + folder + ": " + Text.reason(e));
    }
    if (!hasWeights) {
      fetchIfPublished(Checkpoint.INDEX);
      for (String file : Checkpoint.fileNames(folder)) {
        require(file);
      }
    }
    return folder;
  }

  private boolean has(String file) {
    return Files.exists(folder.resolve(file));
  }

  private void fetchIfPublished(String file) throws IOException {
    if (!cache.isAbsent(commit, file)) {
      try {
        require(file);
      } catch (HubClient.NotPublishedException e) {
        cache.markAbsent(commit, file);
      }
    }
  }

  private void require(String file) throws IOException {
    if (!has(file)) {
      cache.add(commit, file, partial -> client.download(commit, file, partial, folder));
    }
  }
}
