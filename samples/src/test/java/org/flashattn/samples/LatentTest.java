package org.flashattn.samples;

import static org.assertj.core.api.Assertions.assertThat;

import java.util.Map;
import org.flashattn.Device;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

class LatentTest {
  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void theAbsorbedFormEqualsTheOrdinaryOneInEachCache(Device device) {
    Map.of("fp16", 1152, "bf16", 1152, "e4m3", 576, "mla656", 656)
        .forEach(
            (cache, bytes) -> {
              Run run =
                  Run.of(
                      "latent",
                      "--device",
                      device,
                      "--backend",
                      device.backend(),
                      "--cache",
                      cache,
                      "--tokens",
                      69,
                      "--heads",
                      3);
              run.assertSucceeded();
              assertThat(run.out())
                  .contains(
                      "a prompt of 61 tokens, then 8 decoding steps",
                      "takes " + bytes + " bytes",
                      "192/128 within " + cache + "'s rounding");
            });
  }

  @Test
  void takesOneToken() {
    Run run = Run.of("latent", "--tokens", 1, "--heads", 1);
    run.assertSucceeded();
    assertThat(run.out()).contains("a prompt of 1 token, then 0 decoding steps");
  }

  @Test
  void refusesBadOptions() {
    Run.of("latent", "--tokens", 0).assertFailed(2, "--tokens is 0");
    Run.of("latent", "--heads", 129).assertFailed(2, "--heads is 129", "1 to 128");
    Run.of("latent", "--cache", "int8").assertFailed(2, "--cache", "int8");
  }
}
