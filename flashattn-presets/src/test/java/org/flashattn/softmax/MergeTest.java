package org.flashattn.softmax;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.within;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Arrangement.WRITABLE;
import static org.flashattn.fixtures.RandomProblems.pick;
import static org.flashattn.fixtures.RowOutputs.input;
import static org.flashattn.fixtures.Scores.TYPES;
import static org.flashattn.fixtures.Scores.typeInTurn;

import java.util.Arrays;
import java.util.List;
import java.util.Random;
import java.util.SplittableRandom;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Softmax;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryTarget;
import org.flashattn.fixtures.RandomProblems;
import org.flashattn.fixtures.RowOutputs;
import org.flashattn.fixtures.Scores;
import org.flashattn.fixtures.Target;
import org.flashattn.testkit.RowSoftmax;
import org.flashattn.testkit.Rows;
import org.flashattn.testkit.VectorSum;
import org.junit.jupiter.api.Tag;

/** Merging of partial results, against fp64 and against attention over all keys. */
@Tag("kernels")
class MergeTest {
  private static final float NOTHING = Float.NEGATIVE_INFINITY;

  @OnEveryTarget
  void anyNumberOfPartsRowsAndChannels(Target target) {
    for (DataType type : TYPES) {
      for (int size : new int[] {0, 1, 7, 8, 72, 128, 513, 1040}) {
        check(target, type, 3, 5, size, PACKED, PACKED);
      }
      for (int parts : new int[] {0, 1, 2, 33, 1000}) {
        check(target, type, parts, 4, 16, PACKED, PACKED);
      }
      check(target, type, 2, 3001, 8, PACKED, PACKED);
    }
  }

  @OnEveryTarget
  @Tag("racecheck")
  void anyLayout(Target target) {
    int turn = 0;
    for (Arrangement from : WRITABLE) {
      check(target, typeInTurn(turn++), 4, 9, 40, from, PACKED);
      check(target, typeInTurn(turn++), 4, 9, 40, PACKED, from);
    }
  }

  @OnEveryTarget
  void randomProblems(Target target) {
    for (int seed = 0; seed < RandomProblems.SEEDS / 5; seed++) {
      SplittableRandom random = new SplittableRandom(seed + (12L << 32));
      int parts = random.nextInt(pick(random, List.of(4, 40)));
      int rows = random.nextInt(1, 40);
      int size = random.nextInt(1, 40) * pick(random, List.of(1, 8));
      check(
          target,
          typeInTurn(seed),
          parts,
          rows,
          size,
          pick(random, WRITABLE),
          pick(random, WRITABLE));
    }
  }

  @OnEveryDevice
  void anEmptyPartIsTheIdentityWhateverItHolds(Target target) {
    for (DataType type : TYPES) {
      try (DeviceStream stream = target.open()) {
        Tensor outs =
            stream.tensor(type, 2, 2).copyFrom(new float[] {Float.NaN, NOTHING, 1.5f, -3});
        Tensor lses = stream.tensor(FP32, 2).copyFrom(new float[] {NOTHING, -1234.567f});
        AttentionResult merged = Softmax.merge(stream, AttentionResult.of(outs, lses));
        assertThat(merged.output().toFloatArray()).containsExactly(1.5f, -3);
        assertThat(merged.lse().toFloatArray()).containsExactly(-1234.567f);
      }
    }
  }

  @OnEveryDevice
  void mergingIntoOnePartGivesTheSameBits(Target target) {
    for (int part = 0; part < 3; part++) {
      try (DeviceStream stream = target.open()) {
        int size = new int[] {128, 1040, 77}[part];
        Tensor outs = stream.tensor(typeInTurn(part), 3, 50, size);
        Tensor lses = stream.tensor(FP32, 3, 50).copyFrom(Scores.normal(1, 150, 2, FP32));
        outs.copyFrom(Scores.normal(2, 150 * size, 1, typeInTurn(part)));
        AttentionResult parts = AttentionResult.of(outs, lses);
        AttentionResult apart = Softmax.merge(stream, parts);
        AttentionResult into = AttentionResult.of(outs.select(0, part), lses.select(0, 2 - part));
        Softmax.merge(stream, parts, into);
        assertThat(into.output().toFloatArray()).isEqualTo(apart.output().toFloatArray());
        assertThat(into.lse().toFloatArray()).isEqualTo(apart.lse().toFloatArray());
      }
    }
  }

  @OnEveryDevice
  void mergedShardsOfTheKeysGiveAttentionOverAll(Target target) {
    for (int seed = 0; seed < 8; seed++) {
      Random random = new Random(seed * 7919L);
      int tokens = random.nextInt(1, 150);
      int shards = random.nextInt(1, 7);
      int[] cuts = random.ints(shards + 1, 0, tokens + 1).sorted().toArray();
      cuts[0] = 0;
      cuts[shards] = tokens;
      try (DeviceStream stream = target.open()) {
        Tensor qkv = stream.tensor(FP32, 3, 1, tokens, 2, 8);
        qkv.copyFrom(Scores.normal(seed, (int) qkv.elements(), 1, FP32));
        Tensor q = qkv.select(0, 0);
        Tensor outs = stream.tensor(FP32, shards, 1, tokens, 2, 8);
        Tensor lses = stream.tensor(FP32, shards, 1, tokens, 2);
        for (int i = 0; i < shards; i++) {
          Tensor shard = qkv.slice(2, cuts[i], cuts[i + 1]);
          Attention.causal()
              .diagonal(-cuts[i])
              .forward(
                  stream,
                  AttentionInputs.of(q, shard.select(0, 1), shard.select(0, 2)),
                  AttentionResult.of(outs.select(0, i), lses.select(0, i)));
        }
        AttentionResult merged = Softmax.merge(stream, AttentionResult.of(outs, lses));
        AttentionResult whole =
            Attention.causal().forward(stream, q, qkv.select(0, 1), qkv.select(0, 2));
        assertThat(merged.output().toFloatArray())
            .as("cut at %s", Arrays.toString(cuts))
            .containsExactly(whole.output().toFloatArray(), within(2e-5f));
        assertThat(merged.lse().toFloatArray())
            .containsExactly(whole.lse().toFloatArray(), within(2e-5f));
      }
    }
  }

  /**
   * Row 0 has only empty parts, and the others have some. Row 1's log-sum-exps are huge, and in row
   * 2 every other one is infinite.
   */
  private static void check(
      Target target,
      DataType type,
      int parts,
      int tokens,
      int size,
      Arrangement from,
      Arrangement to) {
    int rows = 2 * tokens;
    float[] outs = Scores.normal(1, parts * rows * size, 1, type);
    float[] lses = Scores.normal(2, parts * rows, 3, FP32);
    Random random = new Random(parts);
    for (int i = 0; i < lses.length; i++) {
      lses[i] += i % rows == 1 ? 5000 : 0;
      lses[i] = i % rows == 2 && i / rows % 2 == 1 ? Float.POSITIVE_INFINITY : lses[i];
      if (i % rows == 0 || random.nextInt(4) == 0) {
        lses[i] = NOTHING;
        Arrays.fill(outs, i * size, (i + 1) * size, Float.NaN);
      }
    }
    try (DeviceStream stream = target.open()) {
      RowOutputs outputs = new RowOutputs(stream, type, new long[] {1, tokens, 2, size}, to);
      Softmax.merge(
          stream,
          AttentionResult.of(
              input(stream, type, new long[] {parts, tokens, 2, size}, from, outs),
              input(stream, FP32, new long[] {parts, tokens, 2, 1}, from, lses).select(-1, 0)),
          AttentionResult.of(outputs.numbers().select(0, 0), outputs.lse().select(0, 0)));
      String context =
          "%s [%s, %s, 2, %s], %s to %s".formatted(type, parts, tokens, size, from, to);
      outputs.read(context);
      for (int row = 0; row < rows; row++) {
        int first = row;
        double[] partLses = new double[parts];
        Arrays.setAll(partLses, part -> lses[part * rows + first]);
        RowSoftmax weights = RowSoftmax.of(partLses);
        VectorSum merged = weights.times(Rows.of(outs, size, part -> (part * rows + first) * size));
        outputs.expect(row, merged.value(), merged.magnitude(), 1, weights.lse());
      }
      outputs.requireRight(context);
    }
  }
}
