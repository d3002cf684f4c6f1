package org.flashattn.internal.safetensors;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Map;
import java.util.stream.IntStream;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.MethodSource;

class SafetensorsTest {
  @TempDir Path folder;

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void readsBackViewsLargerThanAPiece(Device device) throws IOException {
    Path path = folder.resolve("file");
    int columns = BufferedPieces.MAX_ELEMENTS / 2 - 1;
    try (DeviceStream stream = device.newStream()) {
      Tensor packed = stream.tensor(DataType.INT32, 3, 2, columns);
      Tensor view = packed.copyFrom(IntStream.range(0, 6 * columns).toArray()).transpose(0, 1);
      Tensor odd = stream.tensor(DataType.BF16, 3).copyFrom(new float[] {1, -2, 0.5f});
      Tensor empty = stream.tensor(DataType.FP16, 2, 0);
      SafetensorsWriter.write(
          path, Map.of("view", view, "odd", odd, "empty", empty), Map.of("é", "\"x\""));

      try (SafetensorsReader file = SafetensorsReader.open(path)) {
        assertThat(file.metadata()).isEqualTo(Map.of("é", "\"x\""));
        assertThat(file.tensor("view").shape()).containsExactly(2L, 3L, (long) columns);
        assertThat(file.tensor("view").begin()).isZero();
        assertThat(Arrays.mismatch(file.load("view", stream).toIntArray(), view.toIntArray()))
            .isEqualTo(-1);
        assertThat(file.load("odd", stream).toFloatArray()).containsExactly(1, -2, 0.5f);
        assertThat(file.load("empty", stream).shape()).containsExactly(2, 0);
      }
    }
    assertThat(folder.toFile().list()).containsExactly("file");
  }

  @Test
  void leavesNothingWhenWritingFails() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      Tensor closed = stream.tensor(DataType.FP32, 4);
      closed.close();
      assertThatThrownBy(
              () -> SafetensorsWriter.write(folder.resolve("file"), Map.of("x", closed), Map.of()))
          .isInstanceOf(IllegalStateException.class);
    }
    assertThat(folder).isEmptyDirectory();
  }

  @Test
  void narrowsInt64WhereItFits() throws IOException {
    Path path =
        new FileBuilder()
            .longs("fits", Integer.MIN_VALUE, Integer.MAX_VALUE)
            .longs("wide", 1L << 31)
            .save(folder.resolve("file"));
    try (SafetensorsReader file = SafetensorsReader.open(path);
        DeviceStream stream = Device.cpu().newStream()) {
      assertThatThrownBy(() -> file.load("wide", stream))
          .hasMessageContainingAll("wide", "2147483648");
      assertThat(stream.allocatedBytes()).isZero();
      assertThat(file.load("fits", stream).toIntArray())
          .containsExactly(Integer.MIN_VALUE, Integer.MAX_VALUE);
    }
  }

  @Test
  void refusesAFileThatIsCutOffAnywhere() throws IOException {
    byte[] whole = Files.readAllBytes(new FileBuilder().longs("x", 1, 2).save(folder.resolve("a")));
    for (int length = 0; length < whole.length; length++) {
      assertRefused(Arrays.copyOf(whole, length), "cut off");
    }
  }

  @ParameterizedTest
  @CsvSource(
      delimiter = '|',
      textBlock =
          """
          U8  | [8]                     | [0,4]             | takes 8 bytes
          U8  | [1000000000000]         | [0,1000000000000] | cut off
          U8  | [4294967296,4294967296] | [0,0]             | overflows
          U8  | [-8]                    | [0,8]             | whole number
          U8  | [8]                     | [8,0]             | expected [begin, end]
          U8  | [4]                     | [4,8]             | leaves a gap
          U8  | [4]                     | [0,4]             | accounts for 4 bytes
          U8  | 8                       | [0,8]             | should have a list
          U99 | [8]                     | [0,8]             | unknown dtype U99
          """)
  void refusesFalseClaimsAboutATensor(String dtype, String shape, String offsets, String cause)
      throws IOException {
    assertRefused(file("{" + entry("x", dtype, shape, offsets) + "}"), cause);
  }

  @Test
  void refusesMalformedHeaders() throws IOException {
    String x = entry("x", "U8", "[8]", "[0,8]");
    assertRefused(file("{" + x + "," + x + "}"), "twice");
    assertRefused(file("{" + x + "," + entry("y", "U8", "[4]", "[4,8]") + "}"), "overlaps");
    assertRefused(file("{" + x), "ends before");
    assertRefused(file("{" + x + "}x"), "goes on after");
    assertRefused(file("{x}"), "not valid JSON");
    assertRefused(file("{\"x\":{}}"), "no dtype");
    assertRefused(file("[]"), "should have an object");
  }

  @Test
  void refusesOtherKindsOfFile() throws IOException {
    assertRefused("PK\3\4\0\0\10\10".getBytes(UTF_8), "torch.save");
    ByteBuffer length = ByteBuffer.allocate(16).order(ByteOrder.LITTLE_ENDIAN).putLong(-1);
    assertRefused(length.array(), "claims 18446744073709551615 bytes");
    assertThatThrownBy(() -> SafetensorsReader.open(folder)).hasMessageContaining("directory");
  }

  private static String entry(String name, String dtype, String shape, String offsets) {
    return "\"%s\":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":%s}"
        .formatted(name, dtype, shape, offsets);
  }

  private static byte[] file(String header) {
    return FileBuilder.bytes(header, new byte[8]);
  }

  private void assertRefused(byte[] content, String cause) throws IOException {
    Path path = Files.write(folder.resolve("bad"), content);
    assertThatThrownBy(() -> SafetensorsReader.open(path))
        .isInstanceOf(MalformedFileException.class)
        .hasMessageContaining(cause);
  }
}
