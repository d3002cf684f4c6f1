package org.flashattn.testkit;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.testkit.NumberFormat.BF16;
import static org.flashattn.testkit.NumberFormat.FP32;
import static org.flashattn.testkit.NumberFormat.UINT4X2;
import static org.junit.jupiter.params.provider.EnumSource.Mode.EXCLUDE;

import java.util.SplittableRandom;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.EnumSource;

class NumberFormatTest {
  @ParameterizedTest
  @CsvSource({
    "FP16, 0x3C00, 1", "FP16, 0x0001, 0x1p-24", "FP16, 0x7BFF, 65504", "FP16, 0xFC00, -Infinity",
    "BF16, 0xC040, -3", "BF16, 0x7F80, Infinity", "E4M3, 0x38, 1", "E4M3, 0x01, 0x1p-9",
    "E4M3, 0x78, 256", "E4M3, 0xFE, -448", "E4M3, 0x7F, NaN", "E5M2, 0x01, 0x1p-16",
    "E5M2, 0x7B, 57344", "E5M2, 0x7C, Infinity", "E5M2, 0x7D, NaN", "INT8, 0x80, -128",
    "UINT8, 0x80, 128", "UINT4X2, 0xF, 15"
  })
  void knownCodes(NumberFormat format, int code, Float value) {
    assertThat((Float) format.decode(code)).isEqualTo(value);
  }

  @ParameterizedTest
  @CsvSource({
    "FP16, 2049, 2048", "FP16, 2051, 2052", "FP16, 65519, 65504", "FP16, -65520, -Infinity",
    "FP16, 0x1p-25, 0", "BF16, 257, 256", "BF16, 0x1.FFp127, Infinity", "E4M3, 17, 16",
    "E4M3, 19, 20", "E4M3, Infinity, 448", "E5M2, -1e9, -57344", "INT8, 2.5, 2",
    "INT8, -200, -128", "UINT8, -3, 0", "UINT4X2, 15.5, 15", "E4M3, NaN, NaN"
  })
  void tiesGoToEvenAndQuantisedFormatsSaturate(NumberFormat format, float x, Float rounded) {
    assertThat((Float) format.round(x)).isEqualTo(rounded);
  }

  @ParameterizedTest
  @EnumSource(mode = EXCLUDE, names = "FP32")
  void everyFiniteValueEncodesToItsCode(NumberFormat format) {
    int[] codes =
        IntStream.range(0, 1 << format.bits())
            .filter(code -> Float.isFinite(format.decode(code)))
            .toArray();
    assertThat(IntStream.of(codes).map(code -> format.encode(format.decode(code))).toArray())
        .isEqualTo(codes);
  }

  @Test
  void fp32AndBf16AreJavasFloats() {
    for (int code : new SplittableRandom(1).ints(10_000).toArray()) {
      float value = Float.intBitsToFloat(code);
      assertThat((Float) FP32.decode(code)).isEqualTo((Float) value);
      assertThat(FP32.encode(value)).isEqualTo(Float.isNaN(value) ? Integer.MAX_VALUE : code);
      assertThat((Float) BF16.decode(code >>> 16))
          .isEqualTo((Float) Float.intBitsToFloat(code & 0xFFFF0000));
    }
  }

  @Test
  void bytesHoldTheLowBitsFirst() {
    byte[] bytes = {0x21, 0x3F};
    assertThat(UINT4X2.decode(bytes)).containsExactly(1, 2, 15, 3);
    assertThat(UINT4X2.encode(new float[] {1, 2, 15, 3})).isEqualTo(bytes);
    assertThat(BF16.decode(bytes)).containsExactly(0x1.42p-1f);
    assertThat(BF16.encode(new float[] {0x1.42p-1f})).isEqualTo(bytes);
  }

  @Test
  void mla656ScalesEachGroupAndNotTheRotaryChannels() {
    float[] unscaled = new float[2 * Mla656.CHANNELS];
    unscaled[576 + 130] = 1;
    unscaled[576 + 512] = -3;
    byte[] bytes = Mla656.encode(unscaled, new float[] {1, 1, 1, 1, 5, 2, 7, 9});
    assertThat(new byte[] {bytes[656 + 130], bytes[656 + 519], bytes[656 + 529]})
        .containsExactly(0x38, 0x40, 0xC0);
    assertThat(Mla656.unscaled(bytes)).isEqualTo(unscaled);
    unscaled[576 + 130] = 2;
    assertThat(Mla656.decode(bytes)).isEqualTo(unscaled);
  }
}
