package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.badData;

import java.util.List;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCache.Sequence;
import org.flashattn.PreparedCall;
import org.flashattn.Rotary;
import org.flashattn.RotaryInputs;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Numbers;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Scores;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;

/** Rotary embedding without an append: of 6 tokens, and of channels 2 to 5 of 8. */
@Tag("kernels")
class RotaryTest {
  private static final int POSITIONS = 40;
  private static final int HEADS = 3;
  private static final int SIZE = 8;
  private static final float[] COS = Scores.normal(1, POSITIONS * 2, 1, FP32);
  private static final float[] SIN = Scores.normal(2, POSITIONS * 2, 1, FP32);
  private static final float[] Q = Scores.normal(3, 6 * HEADS * SIZE, 1, BF16);

  @OnEveryDevice
  void rotatesInPlace(Target target) {
    try (DeviceStream stream = target.open()) {
      Rotary rotary = rotary(stream);
      int[] places = {39, 0, 7, 7, 20, 1};
      Tensor positions = stream.tensor(INT32, 6).copyFrom(places);
      for (DataType type : List.of(FP32, BF16)) {
        Tensor q = stream.tensor(type, 6, HEADS, SIZE);
        Tensor dense = q.reshape(2, 3, HEADS, SIZE);
        rotary.run(stream, RotaryInputs.of(q.copyFrom(Q)));
        assertRotated(q, 0, 1, 2, 3, 4, 5);
        rotary.run(stream, RotaryInputs.of(dense.copyFrom(Q)));
        assertRotated(q, 0, 1, 2, 0, 1, 2);
        rotary.run(stream, RotaryInputs.of(q.copyFrom(Q)).positions(positions));
        assertRotated(q, places);
        rotary.run(stream, RotaryInputs.of(dense.copyFrom(Q)).positions(positions.reshape(2, 3)));
        assertRotated(q, places);
        rotary.run(stream, RotaryInputs.of(q.slice(0, 0, 0)));
      }
    }
  }

  @OnEveryDevice
  void onePreparedCallFollowsABatchsSteps(Target target) {
    try (DeviceStream stream = target.open()) {
      KvCache cache =
          KvCache.builder(stream).layers(1).heads(1).headSize(SIZE).type(BF16).pages(4).build();
      KvCache.Batch batch = cache.newBatch(3, 6, POSITIONS);
      Tensor q = stream.tensor(BF16, 6, HEADS, SIZE);
      PreparedCall call = rotary(stream).prepare(stream, batch.rotaryInputs(q));
      List<Sequence> both = List.of(cache.add(), cache.add());
      for (int step = 0; step < 10; step++) {
        batch.extend(both, 1, 4);
        q.copyFrom(Q);
        call.run();
        assertRotated(q, step, 4 * step, 4 * step + 1, 4 * step + 2, 4 * step + 3);
      }
    }
  }

  @OnEveryDevice
  void refusesBadInput(Target target) {
    try (DeviceStream stream = target.open()) {
      Rotary rotary = rotary(stream);
      Tensor q = stream.tensor(FP32, 6, HEADS, SIZE).copyFrom(Q);
      Tensor positions = stream.tensor(INT32, 6).copyFrom(new int[] {0, 1, 2, 3, 4, POSITIONS});
      badData(
          stream, () -> rotary.run(stream, RotaryInputs.of(q).positions(positions)), "positions");
      assertRotated(q);
      badArgument(() -> RotaryInputs.of(q.select(0, 0)), "q is FP32[3, 8]");
      badArgument(() -> rotary.run(stream, RotaryInputs.of(q.slice(2, 0, 5))), "rotary_start");
    }
  }

  private static Rotary rotary(DeviceStream stream) {
    Tensor cos = stream.tensor(FP32, POSITIONS, 2).copyFrom(COS);
    return Rotary.halves(cos, stream.tensor(FP32, POSITIONS, 2).copyFrom(SIN)).start(2);
  }

  /** The tokens beyond the positions are as they were. */
  private static void assertRotated(Tensor q, int... positions) {
    float[] expected = Q.clone();
    for (int row = 0; row < positions.length * HEADS; row++) {
      for (int pair = 0; pair < 2; pair++) {
        int at = row * SIZE + 2 + pair;
        double cos = COS[positions[row / HEADS] * 2 + pair];
        double sin = SIN[positions[row / HEADS] * 2 + pair];
        expected[at] = Numbers.round((float) (Q[at] * cos - Q[at + 2] * sin), q.type());
        expected[at + 2] = Numbers.round((float) (Q[at] * sin + Q[at + 2] * cos), q.type());
      }
    }
    assertThat(q.toFloatArray()).isEqualTo(expected);
  }
}
