package org.flashattn.masks;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;

import java.util.Arrays;
import java.util.List;
import java.util.function.Function;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.Cpu;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Ranges;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Target;

/** The helpers that make ranges, and ranges that are wrong. Keys that are seen are drawn as x. */
class RangesTest {
  @OnEveryDevice
  void documents(Target target) {
    assertSeen(
        target,
        on -> Ranges.documents(on, 5, new int[] {2, 0, 3}, new int[] {1, 3}),
        "xx... xx... ..xxx ..xxx ..xxx",
        "x.... .xxx. .xxx. .xxx. .....");
  }

  @OnEveryDevice
  void aPrefix(Target target) {
    assertSeen(
        target,
        on -> Ranges.prefix(on, 4, 2, 0, 9),
        "xx.. xx.. xxx. xxxx",
        "x... xx.. xxx. xxxx",
        "xxxx xxxx xxxx xxxx");
  }

  @OnEveryDevice
  void leftPadding(Target target) {
    assertSeen(target, on -> Ranges.leftPadding(on, 0, 2, 3), "xxx xxx", "..x ..x", "... ...");
  }

  @OnEveryDevice
  void aWindowThatKeepsItsFirstTokens(Target target) {
    assertSeen(
        target,
        on -> Ranges.firstAndWindow(on, 2, 1, 3, 7, 2),
        "xx.xx.. xx..xx. xx...xx",
        "....... x...... xx.....");
  }

  /** The table is for the distances -2 to 3, and hides the keys more than one ahead. */
  @OnEveryDevice
  void aRelativeBiasIsAViewWithTheQueriesReversed(Target target) {
    try (DeviceStream stream = target.open()) {
      float far = Float.NEGATIVE_INFINITY;
      Tensor table = stream.tensor(FP32, 1, 6).copyFrom(new float[] {0, 0, 0, 0, far, far});
      Tensor bias = table.strided(new long[] {1, 1, 3, 4}, new long[] {0, 6, 1, 1});
      Tensor out = Attention.full().forward(stream, counting(stream, 1, 3, 4).bias(bias)).output();
      assertThat(draw(out)).isEqualTo("xxxx xxx. xx..");
    }
  }

  @OnEveryDevice
  void theHelpersRefuseBadLengths(Target target) {
    try (DeviceStream on = target.open()) {
      Expect.badArgument(() -> Ranges.documents(on, 4, new int[] {2, 3}), "sequence 0", "4 tokens");
      Expect.badArgument(() -> Ranges.documents(on, 4, new int[] {-1}), "length is -1");
      Expect.badArgument(() -> Ranges.prefix(on, -4, 1), "queries is -4");
      Expect.badArgument(() -> Ranges.prefix(on, 1 << 30, 1), "under 2^28");
      Expect.badArgument(() -> Ranges.leftPadding(on, 1, -2), "padding is -2");
      Expect.badArgument(() -> Ranges.firstAndWindow(on, 1, -1, 1, 1), "left is -1");
    }
  }

  @OnEveryDevice
  void aQueryWithANegativeNumberSeesNothingAndIsReported(Target target) {
    for (int queries : new int[] {2, 70}) {
      try (DeviceStream stream = target.open()) {
        int[] bounds = new int[2 * queries * 4];
        Arrays.setAll(bounds, i -> i % 2 * 3);
        bounds[(queries + 1) * 4 + 2] = -1;
        AttentionInputs inputs =
            counting(stream, 2, queries, 3)
                .ranges(stream.tensor(INT32, 2, 1, queries, 2, 2).copyFrom(bounds));
        Tensor out = stream.tensor(FP32, 2, queries, 1, 3);
        Expect.badData(
            stream,
            () -> Attention.full().forward(stream, inputs, AttentionResult.of(out)),
            "ranges",
            "sequence 1");
        assertThat(draw(out.select(0, 1).slice(0, 0, 2))).isEqualTo("xxx ...");
      }
    }
  }

  @OnEveryDevice
  void aSequenceWithMoreQueriesThanRangesIsReported(Target target) {
    try (DeviceStream stream = target.open()) {
      AttentionInputs inputs =
          counting(stream, 1, 4, 4)
              .queryLengths(Rig.ints(stream, 3))
              .ranges(Ranges.prefix(stream, 2, 1));
      Expect.badData(stream, () -> Attention.full().forward(stream, inputs), "ranges", "too short");
    }
  }

  @OnEveryDevice
  void badTensorsAreRefused(Target target) {
    try (DeviceStream stream = target.open()) {
      AttentionInputs inputs = counting(stream, 2, 3, 3);
      for (Tensor bad :
          List.of(
              stream.tensor(FP32, 1, 1, 1, 1, 2),
              stream.tensor(INT32, 1, 1, 1, 2),
              stream.tensor(INT32, 1, 1, 1, 0, 2),
              stream.tensor(INT32, 1, 1, 1, 5, 2),
              stream.tensor(INT32, 1, 1, 1, 1, 3),
              stream.tensor(INT32, 3, 1, 1, 1, 2),
              stream.tensor(INT32, 1, 2, 1, 1, 2),
              stream.tensor(INT32, 1, 1, 2, 1, 2))) {
        Expect.badArgument(() -> Attention.full().forward(stream, inputs.ranges(bad)), "ranges");
      }
      AttentionInputs listed =
          inputs.ranges(Ranges.leftPadding(stream, 1)).indices(stream.tensor(INT32, 2, 3, 1));
      Expect.badArgument(() -> Attention.full().forward(stream, listed), "ranges and indices");
    }
  }

  @OnEveryDevice
  void aMillionTokensNeedLittleWorkspace(Target target) {
    int tokens = 1 << 20;
    try (DeviceStream stream = target.open()) {
      Tensor q = stream.tensor(DataType.BF16, 1, 1, 1, 64).broadcast(1, tokens, 1, 64);
      AttentionInputs inputs =
          AttentionInputs.of(q, q, q).ranges(Ranges.documents(stream, tokens, new int[] {tokens}));
      long perThread = Attention.causal().explain(stream, inputs).workspaceBytes();
      assertThat(perThread / (target.device().isCpu() ? Cpu.threads() : 1))
          .isLessThan(q.elements() * 2 / 100);
    }
  }

  private static void assertSeen(
      Target target, Function<DeviceStream, Tensor> ranges, String... sequences) {
    String[] rows = sequences[0].split(" ", -1);
    try (DeviceStream stream = target.open()) {
      AttentionInputs inputs = counting(stream, sequences.length, rows.length, rows[0].length());
      Tensor out = Attention.full().forward(stream, inputs.ranges(ranges.apply(stream))).output();
      for (int b = 0; b < sequences.length; b++) {
        assertThat(draw(out.select(0, b))).isEqualTo(sequences[b]);
      }
    }
  }

  /** All scores are equal, and each value marks its own key, so the output is the weights. */
  private static AttentionInputs counting(DeviceStream stream, int batch, int queries, int keys) {
    float[] identity = new float[keys * keys];
    for (int key = 0; key < keys; key++) {
      identity[key * keys + key] = 1;
    }
    Tensor zero = stream.tensor(FP32, 1, 1, 1, 1).copyFrom(new float[1]);
    return AttentionInputs.of(
        zero.broadcast(batch, queries, 1, 1),
        zero.broadcast(batch, keys, 1, 1),
        stream.tensor(FP32, 1, keys, 1, keys).copyFrom(identity).broadcast(batch, keys, 1, keys));
  }

  private static String draw(Tensor weights) {
    StringBuilder text = new StringBuilder();
    float[] numbers = weights.toFloatArray();
    for (int i = 0; i < numbers.length; i++) {
      text.append(i > 0 && i % weights.size(-1) == 0 ? " " : "")
          .append(numbers[i] == 0 ? '.' : 'x');
    }
    return text.toString();
  }
}
