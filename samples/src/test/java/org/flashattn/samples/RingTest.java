package org.flashattn.samples;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;

import java.nio.file.Path;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.samples.check.Difference;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

class RingTest {
  @ParameterizedTest
  @CsvSource({"3, 203, false", "4, 3, false", "3, 101, true"})
  void threadsGiveTheUnshardedResult(int ranks, int tokens, boolean allToAll) {
    Run run =
        Run.of(
            "ring",
            "--device",
            "cpu",
            "--ranks",
            ranks,
            "--tokens",
            tokens,
            "--all-to-all=" + allToAll);
    run.assertSucceeded();
    assertThat(run.out())
        .contains(ranks + " threads", (ranks - 1) + " has", "Equal to the unsharded");
  }

  @Test
  void oneWrongRowIsAFailure() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      Tensor right = stream.tensor(DataType.BF16, 3, 1).copyFrom(new float[] {1, 1, 1});
      for (float wrong : new float[] {1.03f, Float.NaN}) {
        Tensor actual = stream.tensor(DataType.BF16, 3, 1).copyFrom(new float[] {1, wrong, 1});
        assertThatIllegalStateException()
            .isThrownBy(() -> Difference.checkGradient("dk", actual, right))
            .withMessageContaining("wrong result: the worst row of dk");
      }
    }
  }

  @Test
  void aRankWithoutTheOthersEndsWithStatus1(@TempDir Path folder) {
    Run.of(
            "ring",
            "--device",
            "cpu",
            "--rank",
            1,
            "--id-file",
            folder.resolve("id"),
            "--timeout",
            1)
        .assertFailed(1, "rank 0 did not answer");
  }

  @Test
  void refusesBadOptions() {
    Run.of("ring", "--ranks", 0).assertFailed(2, "--ranks is 0");
    Run.of("ring", "--rank", 0).assertFailed(2, "--id-file");
  }
}
