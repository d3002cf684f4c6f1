package org.flashattn.samples;

import static org.assertj.core.api.Assertions.assertThat;

import org.flashattn.Device;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

class ShardsTest {
  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void unevenShardsGiveTheUnshardedResult(Device device) {
    Run run = Run.of("shards", "--device", device, "--tokens", 703, "--shards", 5);
    run.assertSucceeded();
    assertThat(run.out()).contains("15 calls of attention and 5 merges", "Equal to the unsharded");
  }

  @Test
  void refusesBadCounts() {
    Run.of("shards", "--tokens", 0).assertFailed(2, "--tokens is 0");
    Run.of("shards", "--tokens", 3, "--shards", 4).assertFailed(2, "--shards is 4", "1 to 3");
  }
}
