package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT8;
import static org.flashattn.DataType.UINT4X2;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.Arrays;
import java.util.List;
import java.util.function.Consumer;
import java.util.stream.IntStream;
import org.flashattn.Append;
import org.flashattn.AppendInputs;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Rotary;
import org.flashattn.Tensor;
import org.flashattn.fixtures.AppendRig;
import org.flashattn.fixtures.AppendRig.Pairing;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Latent;
import org.flashattn.fixtures.Numbers;
import org.flashattn.fixtures.OnEveryTarget;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Workload;
import org.flashattn.testkit.Mla656;
import org.junit.jupiter.api.Tag;

/** Writing new tokens to a cache. */
@Tag("kernels")
class AppendTest {
  /** New tokens that start a cache, cross pages, fill one to its end, or are none. */
  private static Problem mixed(int pageSize) {
    return new Problem(ragged(1, 40, 0, 3).withSpare(1), paged(pageSize, 16, 40, 8, 66))
        .heads(4, 2);
  }

  /** The longer sequence ends at the cache's capacity. */
  private static Problem contiguous() {
    return decoding(3, padded(0, 3, 50)).heads(3, 1);
  }

  private static Problem latent() {
    return Latent.of(mixed(16), 3);
  }

  @OnEveryTarget
  void eachLatentFormatWithWholeAndRotaryQueries(Target target) {
    for (Pairing pairing : Pairing.values()) {
      for (Problem problem :
          List.of(
              latent(),
              latent().type(FP16),
              latent().cache(Latent.FP8),
              latent().cache(Latent.MLA656),
              Latent.of(contiguous(), 3).type(FP32).cache(Latent.MLA656))) {
        check(target, problem, append -> append.rotate(pairing, 512, 64));
        check(target, problem, append -> append.rotate(pairing, 512, 64).rotaryQueries());
      }
      check(
          target,
          mixed(16),
          append -> append.rotate(pairing, 3, 10).rotaryQueries().randomPositions());
    }
  }

  @OnEveryTarget
  void mla656WithAnyStridesAndRotation(Target target) {
    for (Arrangement odd : Arrangement.WRITABLE) {
      Problem problem = Latent.of(contiguous(), 2).heads(2, 2).cache(Latent.MLA656);
      check(
          target,
          problem.arranged(odd, odd, PACKED, PACKED),
          append -> append.rotate(Pairing.HALVES, 100, 450).rotaryQueries());
    }
  }

  @OnEveryTarget
  void eachGroupOfMla656GetsAScaleOfItsOwn(Target target) {
    float[] factors = {1e4f, 0, 1e-5f, 1, 300};
    Workload.RowEdit uneven =
        (k, at, token, head) -> {
          for (int c = 0; c < Mla656.CHANNELS; c++) {
            k[at + c] *= factors[(c / Mla656.GROUP + token) % factors.length];
          }
        };
    check(target, latent().cache(Latent.MLA656), append -> append.newKeys.edit(uneven));
  }

  @OnEveryTarget
  void aLatentSequenceWithABadPageIsLeftOut(Target target) {
    refuse(
        target,
        latent().cache(Latent.MLA656),
        "page_table",
        append -> set(append.rotaryQueries().rig.pageTable.select(0, 1), 2, -1));
  }

  @OnEveryTarget
  void eachFloatTypeIntoEachOther(Target target) {
    for (DataType cache : List.of(FP16, BF16, FP32)) {
      for (DataType fresh : List.of(FP16, BF16, FP32)) {
        check(target, mixed(16).type(cache).size(192), append -> append.from(fresh));
      }
    }
  }

  @OnEveryTarget
  void eachPageSizeAndArrangement(Target target) {
    for (int pageSize : new int[] {1, 3, 37, 256}) {
      check(target, mixed(pageSize).sizes(7, 5), append -> append.rotate(Pairing.HALVES, 1, 6));
    }
    for (Arrangement odd : Arrangement.WRITABLE) {
      for (Problem problem : List.of(mixed(16), contiguous().cache(UINT4X2, Per.CHANNEL))) {
        problem.arranged(odd, odd, odd, PACKED);
        check(target, problem, append -> append.rotate(Pairing.INTERLEAVED, 0, 16));
      }
    }
  }

  @OnEveryTarget
  void wholePartialAndOffsetRotations(Target target) {
    for (Pairing pairing : Pairing.values()) {
      for (DataType type : List.of(FP16, BF16, FP32)) {
        check(target, mixed(16).type(type).size(128), append -> append.rotate(pairing, 0, 128));
        check(target, contiguous().type(type).size(96), append -> append.rotate(pairing, 0, 32));
      }
      check(
          target, mixed(16).size(192), append -> append.rotate(pairing, 128, 64).randomPositions());
      check(target, contiguous(), append -> append.rotate(pairing, 3, 10).randomPositions());
      check(target, contiguous().cache(UINT4X2, Per.HEAD), append -> append.rotate(pairing, 3, 10));
    }
  }

  @OnEveryTarget
  void eachQuantisedTypeWithEachKindOfScale(Target target) {
    for (DataType stored : CacheFormat.TYPES) {
      for (Per scales : Per.PRESENT) {
        check(
            target,
            mixed(16).cache(stored, scales),
            append -> append.rotate(Pairing.HALVES, 0, 32).newValues.multiply(3));
      }
    }
    CacheFormat keys = CacheFormat.of(INT8, Per.CHANNEL);
    check(target, mixed(16).cache(keys, CacheFormat.of(UINT4X2, Per.HEAD)), append -> {});
    check(target, mixed(16).cache(null, keys), append -> {});
  }

  /** Each value, each tie with its two neighbours, and numbers beyond the range. */
  @OnEveryTarget
  void roundsToNearestEvenAndSaturates(Target target) {
    for (DataType stored : CacheFormat.TYPES) {
      float[] values = Numbers.format(stored).decode(Numbers.finiteCodes(stored));
      Arrays.sort(values);
      Problem problem = decoding(values.length, padded(0, values.length)).heads(1, 1).size(8);
      Workload.RowEdit probes =
          (data, at, token, head) -> {
            float x = values[token];
            float tie = (x + values[Math.min(token + 1, values.length - 1)]) / 2;
            float most = Math.copySign(Float.MAX_VALUE, x);
            float[] row = {
              x, tie, Math.nextDown(tie), Math.nextUp(tie), 1.1f * x, -2 * x, 1e30f * x, most
            };
            System.arraycopy(row, 0, data, at, row.length);
          };
      check(
          target,
          problem.type(FP32).cache(stored, Per.NONE),
          append -> append.newKeys.edit(probes));
    }
  }

  @OnEveryTarget
  @Tag("racecheck")
  void dynamicScalesFitEachToken(Target target) {
    for (DataType stored : CacheFormat.TYPES) {
      check(
          target,
          mixed(16).size(128).cache(stored, Per.TOKEN),
          append ->
              append.rotate(Pairing.INTERLEAVED, 0, 64).dynamicScales().newValues.multiply(1e-9f));
      check(
          target,
          contiguous().cache(stored, Per.TOKEN),
          append -> append.dynamicScales().newKeys.fill(0));
    }
  }

  @OnEveryTarget
  void moreSequencesThanAGridAxisHolds(Target target) {
    int[] lengths = IntStream.range(0, 65_536).map(b -> 1 + b % 2).toArray();
    check(target, decoding(1, paged(2, lengths)).heads(1, 1).size(2), append -> {});
  }

  @OnEveryTarget
  void packedQkvIntoAnInterleavedCache(Target target) {
    try (DeviceStream stream = target.open()) {
      Tensor qkv = stream.tensor(BF16, 1, 2, 3, 1, 2).copyFrom(Numbers.counting(12));
      Tensor cache = stream.tensor(BF16, 1, 3, 2, 1, 2).copyFrom(new float[12]);
      Tensor cos = stream.tensor(FP32, 3, 1).copyFrom(new float[] {1, 0, -1});
      Tensor sin = stream.tensor(FP32, 3, 1).copyFrom(new float[] {0, 1, 0});
      AppendInputs inputs =
          AppendInputs.of(
              qkv.select(2, 1),
              qkv.select(2, 2),
              cache.select(2, 0),
              cache.select(2, 1),
              Rig.ints(stream, 1));

      Append.rotary(Rotary.halves(cos, sin)).run(stream, inputs.queries(qkv.select(2, 0)));

      assertThat(qkv.toFloatArray()).containsExactly(-1, 0, 2, 3, 4, 5, -6, -7, 8, 9, 10, 11);
      assertThat(cache.toFloatArray()).containsExactly(0, 0, 0, 0, -3, 2, 4, 5, -8, -9, 10, 11);
    }
  }

  @OnEveryTarget
  void aSequenceWithABadLengthOrNoRoomIsLeftOut(Target target) {
    for (int length : new int[] {-1, 97, Integer.MAX_VALUE, Integer.MIN_VALUE}) {
      refuse(target, mixed(16), "k_len", append -> set(append.lengths, 1, length));
    }
    refuse(target, mixed(16), "capacity", append -> set(append.lengths, 1, 96 - 39));
    refuse(target, contiguous(), "capacity", append -> set(append.lengths, 1, 48));
  }

  /** Only the last of the sequence's tokens is at fault. */
  @OnEveryTarget
  void aSequenceWithABadPageOrPositionIsLeftOut(Target target) {
    for (int bad : new int[] {-1, AppendRig.POSITIONS, Integer.MAX_VALUE}) {
      refuse(
          target,
          mixed(16),
          "page_table",
          append -> set(append.rig.pageTable.select(0, 1), 2, bad));
      refuse(
          target,
          mixed(16),
          "positions",
          append -> set(append.randomPositions().positions, 41, bad));
    }
    Problem pastTheTables = decoding(2, paged(64, 9, AppendRig.POSITIONS + 1)).heads(1, 1).size(16);
    refuse(target, pastTheTables, "position", append -> {});
    refuse(
        target,
        mixed(16).cache(INT8, Per.TOKEN),
        "page_table",
        append ->
            set(append.dynamicScales().rig.pageTable.select(0, 1), 2, (int) append.rig.k.size(0)));
  }

  private static void set(Tensor vector, int index, int value) {
    vector.slice(0, index, index + 1).copyFrom(new int[] {value});
  }

  private static void check(Target target, Problem problem, Consumer<AppendRig> setUp) {
    try (DeviceStream stream = target.open()) {
      AppendRig append = new AppendRig(stream, problem);
      setUp.accept(append);
      append.runAndVerify();
    }
  }

  /** Spoils sequence 1. The stream must take another append afterwards. */
  private static void refuse(
      Target target, Problem problem, String cause, Consumer<AppendRig> spoil) {
    try (DeviceStream stream = target.open()) {
      AppendRig append = new AppendRig(stream, problem).rotate(Pairing.HALVES, 0, 16);
      spoil.accept(append);
      append.runAndVerifyRefusal(1, cause);
      new AppendRig(stream, contiguous()).runAndVerify();
    }
  }
}
