package org.flashattn.testkit;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;

import java.util.Arrays;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;

class DropoutMaskTest {
  /** The known answers that Philox's authors publish with their Random123 library. */
  @Test
  void theGeneratorIsPhilox() {
    assertThat(Philox.draw(7, 0, 0, 0, 0, 0))
        .containsExactly(0x5f6fb709, 0x0d893f64, 0x4f121f81, 0x4f730a48);
    assertThat(Philox.draw(7, -1, -1, -1, -1, -1))
        .containsExactly(0x5207ddc2, 0x45165e59, 0x4d8ee751, 0x8c52f662);
    int[] pi = {0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344};
    assertThat(Philox.draw(7, 0x299f31d0_a4093822L, pi))
        .containsExactly(0x4dfccaba, 0x190a87f0, 0xc47362ba, 0xb6b5242a);
    assertThat(Philox.draw(10, 0x299f31d0_a4093822L, pi))
        .containsExactly(0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1);
  }

  @Test
  void itDropsItsShareAndScalesUpTheRest() {
    DropoutMask mask = new DropoutMask(0.2, 5, 9);
    double[] factors = IntStream.range(0, 100_000).mapToDouble(mask.factors(1, 2, 3)).toArray();
    assertThat(factors).containsOnly(0, 1.25);
    assertThat(Arrays.stream(factors).average().orElseThrow()).isCloseTo(1, within(0.005));
  }
}
