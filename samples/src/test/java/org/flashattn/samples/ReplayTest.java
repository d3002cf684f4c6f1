package org.flashattn.samples;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.internal.safetensors.FileBuilder;
import org.flashattn.internal.safetensors.SafetensorsReader;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.MethodSource;

/** Most files here have equal scores, so that an output is the mean of the values that it sees. */
class ReplayTest {
  @TempDir Path folder;

  /** Four tokens with the values 1, 3, 5 and 7, whose scores are all equal to the scale. */
  private static FileBuilder layer(long... shape) {
    float[] ones = {1, 1, 1, 1};
    return new FileBuilder()
        .floats("q", ones, shape)
        .floats("k", ones, shape)
        .floats("v", new float[] {1, 3, 5, 7}, shape);
  }

  private static FileBuilder dense() {
    return layer(1, 4, 1, 1);
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void appliesEachOption(Device device) throws IOException {
    assertOutput(device, dense(), 4, 4, 4, 4);
    assertOutput(device, dense().option("causal", "True").option("format", "pt"), 1, 2, 3, 4);
    assertOutput(device, dense().option("causal", "False").option("scale", "None"), 4, 4, 4, 4);
    assertOutput(device, dense().option("causal", "true").option("diagonal", "-1"), 0, 1, 2, 3);
    assertOutput(device, dense().option("window_left", "0"), 4, 5, 6, 7);
    assertOutput(device, dense().option("window_right", "1"), 2, 3, 4, 4);
    assertOutput(device, dense().longs("k_len", 3).option("scale", "2.5e-1"), 3, 3, 3, 3);
    assertThat(result("lse")[0]).isCloseTo((float) (Math.log(3) + 0.25), within(1e-5f));
    assertOutput(device, layer(4, 1, 1).longs("cu_q", 0, 1, 4).longs("cu_k", 0, 1, 4), 1, 5, 5, 5);
    assertOutput(device, layer(1, 2, 2, 1).option("layout", "bhsd"), 2, 2, 6, 6);
    assertOutput(device, layer(1, 2, 2, 1).option("layout", "bshd"), 3, 5, 3, 5);
    assertOutput(device, dense().floats("sinks", new float[] {1}, 1), 3.2f, 3.2f, 3.2f, 3.2f);
    assertOutput(device, dense().floats("alibi", new float[] {50}, 1), 1, 3, 5, 7);
    assertOutput(
        device, dense().option("softcap", "0.5").option("batch_invariant", "1"), 4, 4, 4, 4);
    assertThat(result("lse")[0]).isCloseTo((float) (Math.log(4) + Math.tanh(2) / 2), within(1e-3f));
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void takesEightBitQueriesAndAPrecision(Device device) throws IOException {
    byte[] ones = {1, 1};
    FileBuilder file =
        new FileBuilder()
            .tensor("q", "I8", ones, 1, 2, 1, 1)
            .tensor("k", "I8", new byte[] {0, 1}, 1, 2, 1, 1)
            .tensor("v", "I8", new byte[] {1, 5}, 1, 2, 1, 1)
            .floats("q_scale", new float[] {(float) Math.log(3)}, 1, 1, 1, 1)
            .option("scale_block", "64");
    assertOutput(device, file, 4, 4);
    Path refused = dense().option("precision", "fp8").save(folder.resolve("fp32"));
    Run.of("replay", "--device", device, "--out", folder.resolve("refused"), refused)
        .assertFailed(1, "precision", "fp32");
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void hidesKeysByChunkMaskAndBias(Device device) throws IOException {
    assertOutput(device, dense().option("chunk", "2"), 2, 2, 6, 6);
    FileBuilder masked = dense().tensor("mask", "BOOL", new byte[] {1, 1, 1, 0}, 1, 1, 1, 4);
    assertOutput(device, masked, 3, 3, 3, 3);
    float[] bias = {(float) Math.log(3), Float.NEGATIVE_INFINITY, 0, 0};
    assertOutput(device, masked.floats("bias", bias, 1, 1, 1, 4), 2, 2, 2, 2);
  }

  /** One query, and three blocks of 64 keys with the values 1, 3 and 8. The second scores best. */
  private static FileBuilder threeBlocks() {
    float[] keys = new float[192];
    float[] values = new float[192];
    for (int key = 0; key < keys.length; key++) {
      keys[key] = key / 64 == 1 ? 1 : 0;
      values[key] = new float[] {1, 3, 8}[key / 64];
    }
    return new FileBuilder()
        .floats("q", new float[] {1}, 1, 1, 1, 1)
        .floats("k", keys, 1, 192, 1, 1)
        .floats("v", values, 1, 192, 1, 1)
        .option("scale", "0")
        .option("causal", "True");
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void keepsTheBlocksOfAMaskOrOfMoba(Device device) throws IOException {
    FileBuilder masked =
        threeBlocks()
            .tensor("block_mask", "BOOL", new byte[] {1, 1, 0}, 1, 1, 1, 3)
            .option("block_k", "64");
    Run.of("replay", "--out", folder.resolve("refused"), masked.save(folder.resolve("half")))
        .assertFailed(1, "'block_q' is missing");
    assertOutput(device, masked.option("block_q", "1"), 2);
    assertOutput(device, threeBlocks().option("moba_block", "64").option("moba_topk", "2"), 5.5f);
    masked.option("moba_block", "64").option("moba_topk", "2");
    Run.of("replay", "--out", folder.resolve("refused"), masked.save(folder.resolve("both")))
        .assertFailed(1, "moba_block", "block_mask");
  }

  /** The first and the last row of q are in no sequence. */
  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void mobaTakesARaggedBatch(Device device) throws IOException {
    FileBuilder file =
        layer(4, 1, 1)
            .option("causal", "True")
            .option("moba_block", "64")
            .option("moba_topk", "2")
            .longs("cu_q", 1, 2, 2, 3)
            .longs("cu_k", 0, 2, 2, 4);
    assertOutput(device, file, 0, 2, 6, 0);
    try (SafetensorsReader result = SafetensorsReader.open(out().resolve("layer"));
        DeviceStream stream = Device.cpu().newStream()) {
      assertThat(result.load("block_mask", stream).toBooleanArray())
          .containsExactly(true, false, true);
    }
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void returnsStatisticsAndProbabilities(Device device) throws IOException {
    FileBuilder file = layer(4, 1, 1).longs("cu_q", 0, 1, 4).longs("cu_k", 0, 2, 4);
    assertOutput(device, file.option("stats", "True").option("probs", "True"), 2, 6, 6, 6);
    assertResult("row_max", 1, 1, 1, 1);
    assertResult("row_sum", 2, 2, 2, 2);
    assertResult("probs", .5f, .5f, 0, 0, 0, 0, .5f, .5f, .5f, .5f, .5f, .5f);
    assertOutput(device, dense().longs("k_len", 1).option("probs", "True"), 1, 1, 1, 1);
    assertResult("probs", 1, 1, 1, 1);
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void givesRowsOfNoSequenceAsIfTheySawNothing(Device device) throws IOException {
    FileBuilder padded = dense().longs("q_len", 2);
    FileBuilder spare = layer(4, 1, 1).longs("cu_q", 0, 2).longs("cu_k", 0, 4);
    float nothing = Float.NEGATIVE_INFINITY;
    for (FileBuilder file : new FileBuilder[] {padded, spare}) {
      assertOutput(device, file.option("stats", "True").option("probs", "True"), 4, 4, 0, 0);
      assertThat(result("lse")).endsWith(nothing, nothing);
      assertThat(result("row_max")).endsWith(nothing, nothing);
      assertResult("row_sum", 4, 4, 0, 0);
      assertResult("probs", .25f, .25f, .25f, .25f, .25f, .25f, .25f, .25f);
    }
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void alignsTheFirstTokensOfARightPaddedBatch(Device device) throws IOException {
    FileBuilder file = dense().longs("k_len", 2).option("causal", "True");
    assertOutput(device, file, 1, 2, 2, 2);
    assertOutput(device, file.longs("q_len", 1), 2, 0, 0, 0);
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void takesSeedsAndOffsetsAsSignedOrUnsigned(Device device) throws IOException {
    String ones = Long.toUnsignedString(-1);
    float[] probs = dropped(device, "-1", "-1");
    assertThat(probs).containsOnly(0.25f, -0.25f);
    assertThat(dropped(device, ones, ones)).isEqualTo(probs);
    assertThat(dropped(device, Long.toString(Long.MAX_VALUE), ones)).isNotEqualTo(probs);
    assertThat(dropped(device, ones, Long.toString(Long.MAX_VALUE))).isNotEqualTo(probs);
  }

  private float[] dropped(Device device, String seed, String offset) throws IOException {
    FileBuilder file =
        dense().option("dropout", "0.5").option("probs", "true").option("scale", "0");
    replay(device, file.option("seed", seed).option("offset", offset));
    float[] probs = result("probs");
    for (int i = 0; i < probs.length; i++) {
      probs[i] = Math.round(probs[i] * 1024) / 1024f;
    }
    return probs;
  }

  /** Each of two heads has two tokens, so dS = (d_out * (v - out) + d_lse) / 2. */
  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void runsBackwardHeadsFirst(Device device) throws IOException {
    FileBuilder file = layer(1, 2, 2, 1).option("layout", "bhsd").option("deterministic", "True");
    assertOutput(device, file.floats("d_out", new float[] {1, 3, 5, 7}, 1, 2, 2, 1), 2, 2, 6, 6);
    assertResult("dq", 0, 0, 0, 0);
    assertResult("dk", -2, 2, -6, 6);
    assertResult("dv", 2, 2, 6, 6);
    replay(device, file.floats("d_lse", new float[] {2, 4, 6, 8}, 1, 2, 2));
    assertResult("dq", 2, 4, 6, 8);
    assertResult("dk", 1, 5, 1, 13);
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void givesTheGradientOfSinks(Device device) throws IOException {
    FileBuilder file = dense().floats("sinks", new float[] {1}, 1);
    replay(device, file.floats("d_out", new float[] {1, 1, 1, 1}, 1, 4, 1, 1));
    assertResult("d_sinks", -4 * 0.2f * 3.2f);
  }

  /** Each query sees the values 3 and 5, so dS = (v - 4) / 2, summed over four queries. */
  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void takesRangesAndGivesTheGradientOfTheBias(Device device) throws IOException {
    FileBuilder file =
        dense().tensor("ranges", "I32", new byte[] {1, 0, 0, 0, 3, 0, 0, 0}, 1, 1, 1, 1, 2);
    file.floats("bias", new float[4], 1, 1, 1, 4).option("bias_gradient", "true");
    assertOutput(device, file.floats("d_out", new float[] {1, 1, 1, 1}, 1, 4, 1, 1), 4, 4, 4, 4);
    assertResult("d_bias", 0, -2, 2, 0);
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void readsPagedAndQuantisedCaches(Device device) throws IOException {
    FileBuilder file = new FileBuilder().floats("q", new float[2], 1, 1, 1, 2);
    file.floats("k", new float[6], 3, 1, 1, 2)
        .tensor("v", "U8", new byte[] {0x21, 0x77, 0x43}, 3, 1, 1, 1);
    file.tensor("page_table", "I32", new byte[] {2, 0, 0, 0, 0, 0, 0, 0}, 1, 2)
        .longs("k_len", 2)
        .option("cache", "uint4");
    assertRefused(file, "v_scale is missing");
    assertOutput(device, file.floats("v_scale", new float[] {2, 3}, 1, 1, 1, 2), 4, 9);
    assertOutput(device, file.floats("v_zero", new float[] {1}, 1, 1, 1, 1), 2, 6);
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void runsEachOperationOfOnlineSoftmax(Device device) throws IOException {
    float[] scores = {0, 1};
    float ln3 = (float) Math.log(3);
    FileBuilder product =
        new FileBuilder()
            .option("op", "softmax_matmul")
            .option("scale", String.valueOf(ln3))
            .floats("scores", scores, 1, 1, 1, 2)
            .floats("v", new float[] {1, 5}, 1, 2, 1, 1);
    assertOutput(device, product, 4);
    FileBuilder merge =
        new FileBuilder()
            .option("op", "merge")
            .floats("outs", new float[] {1, 5}, 2, 1)
            .floats("lses", new float[] {0, ln3}, 2);
    assertOutput(device, merge, 4);

    FileBuilder rows = new FileBuilder().floats("scores", scores, 1, 2).option("causal", "True");
    replay(device, rows.option("op", "softmax").option("diagonal", "0"));
    assertResult("probs", 1, 0);
    rows.floats("old_probs", new float[] {1}, 1, 1).floats("old_lse", new float[] {ln3}, 1);
    replay(device, rows.option("op", "softmax_extend").option("diagonal", "1"));
    assertResult("probs", 0.75f, 0.25f, 0);
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void appendsWithRotaryEmbedding(Device device) throws IOException {
    FileBuilder file = new FileBuilder().option("op", "append").longs("k_len", 1);
    for (String name : new String[] {"q", "k_new", "v_new"}) {
      file.floats(name, new float[] {1, 2}, 1, 1, 1, 2);
    }
    file.floats("k", new float[4], 1, 2, 1, 2).floats("v", new float[4], 1, 2, 1, 2);
    file.floats("cos", new float[] {1, 0}, 2, 1).floats("sin", new float[] {0, 1}, 2, 1);
    assertRefused(file, "'rotary' is missing");

    replay(device, file.option("rotary", "halves"));
    assertThat(result("q")).containsExactly(-2, 1);
    assertThat(result("k")).containsExactly(0, 0, -2, 1);
    assertThat(result("v")).containsExactly(0, 0, 1, 2);
  }

  /** One query of zeros, and four keys that start with 1, 3, 5 and 7. */
  private static FileBuilder latent() {
    return new FileBuilder()
        .floats("q", new float[2], 1, 1, 1, 2)
        .floats("k", new float[] {1, 9, 3, 9, 5, 9, 7, 9}, 1, 4, 1, 2)
        .option("v_from_k", "1");
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void takesValuesFromAllKeysOrListedOnes(Device device) throws IOException {
    assertOutput(device, latent(), 4);
    byte[] lastAndThird = {3, 0, 0, 0, -1, -1, -1, -1, 2, 0, 0, 0};
    assertOutput(device, latent().tensor("indices", "I32", lastAndThird, 1, 1, 3), 6);
    assertRefused(latent().floats("v", new float[4], 1, 4, 1, 1), "unknown tensor 'v'");
    assertRefused(latent().option("v_from_k", "3"), "v_from_k");
    assertRefused(latent().option("cache", "mla656"), "expected U8");
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void readsBackTheMla656BytesThatItAppends(Device device) throws IOException {
    float[] token = new float[576];
    for (int channel = 0; channel < token.length; channel++) {
      token[channel] = 1 + (channel >> 7);
    }
    FileBuilder file =
        new FileBuilder()
            .option("op", "append")
            .option("cache", "mla656")
            .longs("k_len", 0)
            .floats("k_new", token, 1, 1, 1, 576)
            .tensor("k", "U8", new byte[656], 1, 1, 1, 656);
    assertRefused(file.option("v_from_k", "577"), "'v_from_k' is 577");
    replay(device, file.option("v_from_k", "512"));
    ByteBuffer bytes = ByteBuffer.allocate(656).order(ByteOrder.LITTLE_ENDIAN);
    try (SafetensorsReader result = SafetensorsReader.open(out().resolve("layer"));
        DeviceStream stream = Device.cpu().newStream()) {
      assertThat(result.tensors()).containsOnlyKeys("k", "k_len");
      result.load("k", stream).copyTo(bytes);
    }
    assertOutput(
        device,
        new FileBuilder()
            .option("cache", "mla656")
            .option("v_from_k", "512")
            .floats("q", new float[576], 1, 1, 1, 576)
            .tensor("k", "U8", bytes.array(), 1, 1, 1, 656),
        Arrays.copyOf(token, 512));
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void takesEmptyTensors(Device device) throws IOException {
    FileBuilder file = new FileBuilder().floats("q", new float[] {1, 2}, 1, 2, 1, 1);
    file.floats("k", new float[0], 1, 0, 1, 1).floats("v", new float[0], 1, 0, 1, 1);
    assertOutput(device, file, 0, 0);
    assertThat(result("lse")).containsOnly(Float.NEGATIVE_INFINITY);
  }

  @ParameterizedTest
  @CsvSource({
    "casual,true",
    "causal,maybe",
    "scale,nan",
    "diagonal,1.5",
    "chunk,4294967297",
    "seed,18446744073709551616",
    "offset,-9223372036854775809",
    "seed,1",
    "offset,1",
    "layout,sbhd",
    "op,sort",
    "cache,uint4"
  })
  void refusesABadOptionByName(String name, String value) throws IOException {
    assertRefused(dense().option(name, value), "'" + name + "'");
  }

  @Test
  void refusesABadTensorByName() throws IOException {
    assertRefused(dense().longs("extra\nline", 1), "unknown tensor 'extra line'");
    assertRefused(dense().floats("k_len", new float[1], 1), "'k_len' has type F32");
    assertRefused(new FileBuilder().longs("query", 1), "'q' is missing; the file has [query]");
    assertRefused(layer(4, 1, 1).longs("cu_q", 0, 2, 4).longs("cu_k", 0, 5, 4), "cu_k");
    assertRefused(layer(4, 1, 1).option("layout", "bhsd"), "layout");
    assertRefused(dense().floats("mask", new float[1], 1, 1, 1, 1), "'mask' has type F32");
    assertRefused(dense().floats("d_lse", new float[4], 1, 4, 1), "'d_out' is missing");
    assertRefused(dense().floats("d_out", new float[2], 1, 2, 1, 1), "d_out");
    assertRefused(dense().longs("k_len", Integer.MAX_VALUE).option("probs", "true"), "k_len");
  }

  @Test
  void goesOnAfterARefusal() throws IOException {
    Path missing = folder.resolve("missing");
    Run.of("replay", "--out", out(), missing, dense().save(folder.resolve("layer")))
        .assertFailed(1, missing + ": no such file");
    assertThat(out().toFile().list()).containsExactly("layer");
  }

  @Test
  void neverOverwritesAnInput() throws IOException {
    Path input = dense().save(out().resolve("layer"));
    byte[] before = Files.readAllBytes(input);
    Run run = Run.of("replay", "--out", out(), dense().save(folder.resolve("layer")), input);
    assertThat(run.err().lines()).hasSize(2).allMatch(line -> line.contains("overwrite the input"));
    assertThat(input).hasBinaryContent(before);
  }

  @Test
  void refusesASecondFileOfTheSameName() throws IOException {
    Path first = dense().save(folder.resolve("a/layer"));
    Path second = dense().option("causal", "true").save(folder.resolve("b/layer"));
    Run.of("replay", "--out", out(), first, second).assertFailed(1, second + ": has the same name");
    assertThat(result("out")[0]).isCloseTo(4, within(1e-5f));
  }

  private Path out() {
    return folder.resolve("out");
  }

  private void assertOutput(Device device, FileBuilder file, float... expected) throws IOException {
    replay(device, file);
    assertResult("out", expected);
  }

  private void replay(Device device, FileBuilder file) throws IOException {
    Path input = file.save(folder.resolve("layer"));
    Run.of("replay", "--device", device, "--backend", device.backend(), "--out", out(), input)
        .assertSucceeded();
  }

  private void assertResult(String name, float... expected) throws IOException {
    assertThat(result(name)).as(name).containsExactly(expected, within(1e-5f));
  }

  /** Also checks that the refusal removes an earlier result. */
  private void assertRefused(FileBuilder file, String cause) throws IOException {
    assertOutput(Device.best(), dense(), 4, 4, 4, 4);
    Path input = file.save(folder.resolve("layer"));
    Run.of("replay", "--out", out(), input).assertFailed(1, input + ": ", cause);
    assertThat(out()).isEmptyDirectory();
  }

  private float[] result(String name) throws IOException {
    try (SafetensorsReader file = SafetensorsReader.open(out().resolve("layer"));
        DeviceStream stream = Device.cpu().newStream()) {
      return file.load(name, stream).toFloatArray();
    }
  }
}
