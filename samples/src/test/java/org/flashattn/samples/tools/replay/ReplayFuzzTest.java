package org.flashattn.samples.tools.replay;

import static org.assertj.core.api.Assertions.assertThat;
import static org.junit.jupiter.api.Assertions.assertTimeoutPreemptively;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.time.Instant;
import java.util.Map;
import java.util.SplittableRandom;
import java.util.TreeMap;
import org.flashattn.Device;
import org.flashattn.DeviceOutOfMemoryException;
import org.flashattn.internal.safetensors.MalformedFileException;
import org.flashattn.internal.safetensors.SafetensorsReader;
import org.flashattn.samples.cli.Text;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/**
 * A changed file either runs, or is refused on purpose and leaves no result. {@code scripts/fuzz
 * replay} runs this for a given time.
 */
class ReplayFuzzTest {
  private static final int FILES = 3000;
  private static final Long SECONDS = Long.getLong("flashattn.fuzz.seconds");
  private static final long SEED = Long.getLong("flashattn.fuzz.seed", 0);

  /** A file that takes longer counts as a hang. */
  private static final Duration PATIENCE = Duration.ofMinutes(2);

  @TempDir Path folder;

  @Test
  void theUnchangedFilesRun() throws IOException {
    for (Draft draft : Draft.examples()) {
      assertThat(replay(draft.toBytes(new SplittableRandom(1))))
          .as("%s", draft.tensors)
          .isEqualTo("ran");
    }
  }

  @Test
  void changedFilesRunOrAreRefused() {
    Instant end = Instant.now().plusSeconds(SECONDS == null ? 0 : SECONDS);
    Map<String, Integer> outcomes = new TreeMap<>();
    long seed = SEED;
    do {
      byte[] file = Mutator.file(seed);
      try {
        outcomes.merge(assertTimeoutPreemptively(PATIENCE, () -> replay(file)), 1, Integer::sum);
      } catch (Throwable finding) {
        throw new AssertionError("Repeat it: scripts/fuzz replay 0 " + seed, finding);
      }
      seed++;
    } while (SECONDS == null ? seed < SEED + FILES : Instant.now().isBefore(end));

    if (SECONDS == null) {
      assertThat(outcomes).containsKeys("ran", "malformed", "refused");
    } else {
      System.out.println(seed - SEED + " files: " + outcomes);
    }
  }

  private String replay(byte[] file) throws IOException {
    Path input = Files.write(folder.resolve("input"), file);
    Path result = folder.resolve("result");
    Files.deleteIfExists(result);
    try {
      ReplayCommand.replay(Device.cpu(), input, result);
    } catch (MalformedFileException | IllegalArgumentException | DeviceOutOfMemoryException e) {
      // One from the JDK or from a library would say nothing about the file.
      assertThat(e.getStackTrace()[0].getClassName()).as("%s", e).startsWith("org.flashattn.");
      assertThat(Text.reason(e)).isNotBlank().hasLineCount(1);
      assertThat(folder.toFile().list()).containsExactly("input");
      return e instanceof MalformedFileException ? "malformed" : "refused";
    }
    try (SafetensorsReader written = SafetensorsReader.open(result)) {
      assertThat(written.tensors()).isNotEmpty();
    }
    return "ran";
  }
}
