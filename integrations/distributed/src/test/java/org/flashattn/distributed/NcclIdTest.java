package org.flashattn.distributed;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIOException;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import java.io.IOException;
import java.nio.file.Path;
import java.time.Duration;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class NcclIdTest {
  private static final String TEXT = "00ff7a80".repeat(32);

  @TempDir Path folder;

  @Test
  void passesThroughAFileThatIsNeverReplaced() throws IOException {
    Path file = folder.resolve("id");
    NcclId.parse(TEXT + "\n").writeTo(file);
    assertThatIOException()
        .isThrownBy(() -> NcclId.parse("11".repeat(128)).writeTo(file))
        .withMessageContaining("expected a new path");
    assertThat(NcclId.throughFile(file, 1, Layer.PATIENCE)).hasToString(TEXT);
    assertThat(folder.toFile().list()).containsExactly("id");
  }

  @Test
  void aFileThatNeverComesEndsTheWait() {
    assertThatThrownBy(() -> NcclId.throughFile(folder.resolve("id"), 1, Duration.ofMillis(30)))
        .isInstanceOf(RankFailureException.class)
        .hasMessageContaining("rank 0 did not answer");
  }

  @Test
  void refusesOtherText() {
    assertThatIllegalArgumentException()
        .isThrownBy(() -> NcclId.parse("abc"))
        .withMessageContaining("expected 256 hexadecimal digits");
  }
}
