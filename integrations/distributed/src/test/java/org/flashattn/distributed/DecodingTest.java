package org.flashattn.distributed;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.DataType.UINT8;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;
import java.util.List;
import java.util.Random;
import java.util.stream.IntStream;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Quantization;
import org.flashattn.Tensor;
import org.flashattn.testkit.AttentionRow;
import org.flashattn.testkit.KeyRange;
import org.flashattn.testkit.Query;
import org.flashattn.testkit.VectorSum;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

class DecodingTest {
  private static final int BATCH = 3;
  private static final int HEADS = 4;
  private static final int KEY_HEADS = 2;
  private static final int SIZE = 8;
  private static final int PAGE = 4;
  // The most keys of a sequence on one rank.
  private static final int ROOM = 3 * PAGE;
  private static final int ZERO_POINT = 128;

  enum Layout {
    FULL,
    PADDED,
    PAGED,
    QUANTISED
  }

  private final Random random = new Random(3);

  @ParameterizedTest
  @EnumSource
  void everyRankGetsTheResultOverAllKeys(Layout layout) {
    for (int i = 0; i < 40; i++) {
      Cache cache = new Cache(layout, 1 + random.nextInt(4));
      List<float[][]> answers = Layer.onRanks(cache.lengths.length, cache::decode);
      cache.verify(answers.get(0)[0], answers.get(0)[1]);
      assertThat(answers).allSatisfy(answer -> assertThat(answer).isDeepEqualTo(answers.get(0)));
    }
  }

  private final class Cache {
    private final Layout layout;
    // By rank and sequence.
    private final int[][] lengths;
    private final Scoring scoring = Scoring.random(random, HEADS, 2 * ROOM);
    private final Numbers q;
    private final Numbers k;
    private final Numbers v;

    Cache(Layout layout, int ranks) {
      this.layout = layout;
      lengths = new int[ranks][BATCH];
      for (int[] ofRank : lengths) {
        int same = random.nextInt(3) * ROOM / 2;
        Arrays.setAll(
            ofRank, b -> layout == Layout.FULL ? same : Math.max(random.nextInt(ROOM + 4) - 3, 0));
      }
      DataType type = layout == Layout.QUANTISED || random.nextBoolean() ? FP32 : BF16;
      q = new Numbers(random, type, BATCH, random.nextBoolean() ? 1 : 3, HEADS, SIZE);
      k = stored(new Numbers(random, type, BATCH, (long) ranks * ROOM, KEY_HEADS, SIZE));
      v = stored(new Numbers(random, type, k.shape));
    }

    /** Each sequence has a scale of its own. */
    private float scale(int sequence) {
      return (sequence + 1) / 16f;
    }

    private Numbers stored(Numbers exact) {
      for (int i = 0; layout == Layout.QUANTISED && i < exact.values.length; i++) {
        float scale = scale(i / (exact.values.length / BATCH));
        exact.values[i] = (float) Math.rint(exact.values[i] / scale) * scale;
      }
      return exact;
    }

    private int keysBefore(int rank, int sequence) {
      return IntStream.range(0, rank).map(r -> lengths[r][sequence]).sum();
    }

    float[][] decode(Group group) {
      DeviceStream stream = group.stream();
      int rank = group.rank();
      CacheShard shard = CacheShard.of(q.on(stream), part(group, k), part(group, v));
      if (layout != Layout.FULL) {
        shard = shard.keyLengths(stream.tensor(INT32, BATCH).copyFrom(lengths[rank]));
      }
      if (layout == Layout.PAGED) {
        int[] pages = IntStream.range(0, BATCH * ROOM / PAGE).toArray();
        shard = shard.pageTable(stream.tensor(INT32, BATCH, ROOM / PAGE).copyFrom(pages));
      }
      if (layout == Layout.QUANTISED) {
        Quantization scales =
            Quantization.of(
                stream
                    .tensor(FP32, BATCH, 1, 1, 1)
                    .copyFrom(new float[] {scale(0), scale(1), scale(2)}),
                stream.tensor(FP32, 1, 1, 1, 1).copyFrom(new float[] {ZERO_POINT}));
        shard = shard.keyQuantization(scales).valueQuantization(scales);
      }
      shard = scoring.sinks() == null ? shard : shard.sinks(scoring.sinks().on(stream));
      shard = scoring.alibi() == null ? shard : shard.alibi(scoring.alibi().on(stream));
      AttentionResult result = group.decode(scoring.attention(), shard);
      return new float[][] {result.output().toFloatArray(), result.lse().toFloatArray()};
    }

    /** A rank's tokens, with NaN as the padding. */
    private Tensor part(Group group, Numbers whole) {
      int token = KEY_HEADS * SIZE;
      int[] own = lengths[group.rank()];
      float[] values = new float[BATCH * ROOM * token];
      Arrays.fill(values, Float.NaN);
      for (int b = 0; b < BATCH; b++) {
        int first = whole.row(b, keysBefore(group.rank(), b), 0) * SIZE;
        System.arraycopy(whole.values, first, values, b * ROOM * token, own[b] * token);
      }
      DataType type = layout == Layout.QUANTISED ? UINT8 : whole.type;
      Tensor padded = group.stream().tensor(type, BATCH, ROOM, KEY_HEADS, SIZE);
      return switch (layout) {
        case FULL -> padded.copyFrom(values).slice(1, 0, own[0]);
        case PADDED -> padded.copyFrom(values);
        case PAGED -> padded.copyFrom(values).reshape(-1, PAGE, KEY_HEADS, SIZE);
        case QUANTISED -> padded.copyFrom(codes(values));
      };
    }

    private ByteBuffer codes(float[] values) {
      ByteBuffer codes = ByteBuffer.allocate(values.length).order(ByteOrder.LITTLE_ENDIAN);
      for (int i = 0; i < values.length; i++) {
        codes.put(
            i, (byte) (Math.round(values[i] / scale(i / (values.length / BATCH))) + ZERO_POINT));
      }
      return codes;
    }

    void verify(float[] out, float[] lse) {
      int queries = (int) q.shape[1];
      VectorSum[] outs = new VectorSum[BATCH * queries * HEADS];
      double[] lses = new double[outs.length];
      for (int at = 0; at < outs.length; at++) {
        int b = at / HEADS / queries;
        int i = at / HEADS % queries;
        int head = at % HEADS;
        int keyHead = head / (HEADS / KEY_HEADS);
        int keys = keysBefore(lengths.length, b);
        int position = keys - queries + i;
        KeyRange seen = scoring.window().keysSeenFrom(position, keys);
        Query query = new Query(q.head(b, head).get(i), k.head(b, keyHead), seen);
        AttentionRow row = scoring.applyTo(query, head, position).attend();
        outs[at] = row.output(v.head(b, keyHead));
        lses[at] = row.softmax().lse();
      }
      Expected.assertRows(scoring + " over " + Arrays.deepToString(lengths), out, outs, q.type);
      Expected.assertLse(lse, lses);
    }
  }
}
