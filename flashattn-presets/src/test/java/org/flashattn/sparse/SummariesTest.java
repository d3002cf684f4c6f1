package org.flashattn.sparse;

import static org.flashattn.fixtures.Expect.badData;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Internals;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Rule;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Means and learned summaries of blocks of keys, and a decoding step over them. */
@Tag("kernels")
class SummariesTest {
  @TestFactory
  Stream<DynamicTest> ofEveryLayout() {
    List<Problem> problems = new ArrayList<>();
    for (int block : new int[] {64, 192}) {
      int[] lengths = {3 * block - 1, 0, 3 * block, block - 1, 3 * block + 1};
      for (Side keys :
          List.of(
              Side.dense(2, 3 * block + 1),
              padded(70, lengths),
              ragged(lengths).withSpare(3),
              paged(1, lengths),
              paged(16, lengths),
              paged(40, lengths),
              paged(block, lengths),
              paged(block + 36, lengths),
              paged(2 * block, lengths))) {
        for (boolean learned : new boolean[] {false, true}) {
          problems.add(
              step(keys, block, learned).size(32).type(Variants.sixteenBit(problems.size() / 2)));
        }
      }
    }
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> ofEverySizeAndArrangement() {
    List<Problem> problems = new ArrayList<>();
    for (int size : new int[] {1, 20, 40, 64, 99, 128, 192, 256}) {
      for (boolean learned : new boolean[] {false, true}) {
        int turn = problems.size();
        Arrangement odd = Arrangement.WRITABLE.get(turn % Arrangement.WRITABLE.size());
        problems.add(
            decoding(1, padded(0, 260, 64))
                .size(size)
                .type(List.of(DataType.BF16, DataType.FP16, DataType.FP32).get(turn % 3))
                .arranged(odd, odd, odd, odd)
                .selecting(Rule.moba(64, 2).learned(learned).arranged(odd)));
      }
    }
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> ofQuantisedKeysAsStored() {
    List<Problem> problems = new ArrayList<>();
    for (DataType type : CacheFormat.TYPES) {
      for (Per scales : Per.PRESENT) {
        int turn = problems.size() + problems.size() / 4;
        Side keys = List.of(paged(16, 330, 64), ragged(330, 64), paged(100, 330, 64)).get(turn % 3);
        problems.add(step(keys, 64, turn % 2 == 0).cache(type, scales));
      }
    }
    CacheFormat tokenZeros = new CacheFormat(DataType.UINT4X2, Per.TOKEN, Per.TOKEN);
    problems.add(step(paged(16, 330), 64, true).cache(tokenZeros, tokenZeros).size(22));
    return Rig.tests(Target.all(), problems);
  }

  @OnEveryDevice
  void blocksThatWereWholeAtTheOldLengthsAreLeftAlone(Target target) {
    int[] lengths = {320, 320, 320, 320, 319, 64};
    int[] old = {0, 127, 128, 320, 129, 63};
    for (Side keys : List.of(padded(0, lengths), paged(16, lengths), paged(160, lengths))) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, step(keys, 64, keys.pageSize() == 16));
        update(rig, old);
        rig.selection.verifySummaries(old);
      }
    }
  }

  @OnEveryDevice
  void oldLengthsOutOfRangeAreReported(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, step(paged(16, 200, 130), 64, false));
      for (int old : new int[] {131, -1, Integer.MIN_VALUE, Integer.MAX_VALUE}) {
        badData(stream, () -> update(rig, 0, old), "old_k_len", "sequence 1");
      }
      rig.runAndVerify();
    }
  }

  @OnEveryDevice
  void badLengthsAndPagesAreReported(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, step(paged(16, 200, 330), 64, false));
      Tensor pages = rig.pageTable.select(0, 1);
      // The second is the page of a block's last key, beside which its summary lies.
      for (Tensor entry :
          List.of(pages.slice(0, 1, 2), pages.slice(0, 7, 8), rig.keyExtents.slice(0, 1, 2))) {
        int[] right = entry.toIntArray();
        for (int wrong : new int[] {-1, 400, Integer.MAX_VALUE, Integer.MIN_VALUE}) {
          entry.copyFrom(new int[] {wrong});
          badData(stream, rig.selection::run, "sequence 1");
        }
        entry.copyFrom(right);
      }
      // The guard zones are as the bad calls left them.
      rig.runAndVerify();
    }
  }

  private static void update(Rig rig, int... oldLengths) {
    Tensor old = Rig.ints(rig.stream, oldLengths);
    Internals.summaryUpdate(
            rig.stream, rig.selection.selection, rig.selection.summaries, rig.inputs, old)
        .run();
  }

  private static Problem step(Side keys, int block, boolean learned) {
    return decoding(1, keys).heads(4, 2).selecting(Rule.moba(block, 2).learned(learned).decoding());
  }
}
