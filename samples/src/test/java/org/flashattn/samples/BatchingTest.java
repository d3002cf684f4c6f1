package org.flashattn.samples;

import static org.assertj.core.api.Assertions.assertThat;

import org.flashattn.Device;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

class BatchingTest {
  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void servesEveryRequestAndFreesEveryPage(Device device) {
    for (int maxSequences : new int[] {1, 5, 40}) {
      Run run =
          Run.of("batching", "--device", device, "--requests", 24, "--max-sequences", maxSequences);
      run.assertSucceeded();
      assertThat(run.out())
          .contains("24 requests", "tokens/s", "48 rows against plain fp64")
          .contains(device.toString().startsWith("cuda") ? "one CUDA graph" : "prepared calls")
          .containsPattern(" (\\d+) of \\1 pages free")
          .containsPattern("[1-9]\\d* of the prompt tokens");
      if (maxSequences == 5 && device.isCpu()) {
        assertThat(run.out()).containsPattern("[1-9]\\d* times? to host memory");
      }
    }
  }

  @Test
  void refusesBadCounts() {
    Run.of("batching", "--requests", 0).assertFailed(2, "--requests is 0");
    Run.of("batching", "--max-sequences", 1025).assertFailed(2, "--max-sequences is 1025");
  }
}
