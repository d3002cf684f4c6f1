package org.flashattn.cache;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.E5M2;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT8;
import static org.flashattn.DataType.UINT4X2;
import static org.flashattn.DataType.UINT8;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;

import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Quantization;
import org.flashattn.Tensor;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Numbers;
import org.flashattn.fixtures.OnEveryTarget;
import org.flashattn.fixtures.Placed;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Attention over quantised caches, against the numbers that their codes stand for. */
@Tag("kernels")
class QuantisedCacheTest {
  private static final Side KEYS = paged(16, 330, 5);

  private final List<Problem> problems = new ArrayList<>();

  @TestFactory
  Stream<DynamicTest> eachTypeWithEachKindOfScale() {
    for (DataType stored : CacheFormat.TYPES) {
      for (Per scales : Per.PRESENT) {
        for (DataType type : List.of(FP16, BF16, FP32)) {
          problems.add(decoding(1, KEYS).type(type).heads(8, 2).cache(stored, scales));
        }
        problems.add(
            new Problem(ragged(70, 1, 0), paged(16, 150, 40, 3))
                .type(List.of(FP16, BF16, FP32).get(problems.size() % 3))
                .causal()
                .cache(stored, scales));
      }
    }
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> longPrompts() {
    for (DataType stored : CacheFormat.TYPES) {
      for (int size : new int[] {64, 128, 192}) {
        for (Per scales : List.of(Per.CHANNEL, Per.TOKEN)) {
          Side keys = paged(size == 128 ? 16 : 37, 700, 40, 3, 140);
          problems.add(
              new Problem(ragged(150, 1, 0, 140), keys)
                  .type(BF16)
                  .heads(2, 1)
                  .size(size)
                  .causal()
                  .cache(stored, scales));
        }
      }
    }
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> eachHeadSize() {
    for (DataType stored : CacheFormat.TYPES) {
      for (int size : new int[] {32, 72, 96, 128, 192, 256}) {
        int turn = CacheFormat.TYPES.indexOf(stored) + problems.size();
        problems.add(
            decoding(2, KEYS)
                .type(turn % 3 == 0 ? FP16 : BF16)
                .heads(4, 1)
                .size(size)
                .cache(stored, turn % 2 == 0 ? Per.CHANNEL : Per.TOKEN));
      }
    }
    return Rig.tests(Target.all(), problems);
  }

  /** The CPU has products of their own for a key head with one row, and with two. */
  @TestFactory
  Stream<DynamicTest> fewRowsOfAKeyHead() {
    for (int group = 1; group <= 2; group++) {
      for (int size : new int[] {56, 128}) {
        for (DataType type : List.of(FP16, BF16, FP32)) {
          problems.add(decoding(1, KEYS).type(type).heads(3 * group, 3).size(size));
        }
        for (DataType stored : CacheFormat.TYPES) {
          Per scales = size == 128 ? Per.CHANNEL : Per.TOKEN;
          problems.add(decoding(1, KEYS).heads(3 * group, 3).size(size).cache(stored, scales));
        }
      }
    }
    return Rig.tests(Target.all(), problems);
  }

  /** The CPU reads the last two vectors of such a row so that they overlap those before. */
  @TestFactory
  Stream<DynamicTest> headSizesBetweenWholeVectors() {
    for (int size : new int[] {10, 34, 56, 80, 126}) {
      for (DataType stored : CacheFormat.TYPES) {
        for (Per scales : List.of(Per.CHANNEL, Per.TOKEN)) {
          Side keys = problems.size() % 3 == 0 ? padded(2, 50, 19) : paged(16, 50, 19);
          problems.add(
              new Problem(ragged(1, 18), keys)
                  .type(FP32)
                  .heads(6, 2)
                  .sizes(size, 160 - size)
                  .cache(stored, scales));
        }
      }
      for (DataType type : List.of(FP16, BF16, FP32)) {
        problems.add(
            decoding(1, paged(16, 1100, 5)).type(type).heads(4, 2).sizes(size, 160 - size));
      }
    }
    return Rig.tests(Target.cpus(), problems);
  }

  @TestFactory
  Stream<DynamicTest> unusualFormatsAndForms() {
    for (CacheFormat format :
        List.of(
            CacheFormat.of(E4M3, Per.NONE),
            CacheFormat.of(E5M2, Per.NONE),
            new CacheFormat(UINT8, Per.TOKEN, Per.TOKEN),
            new CacheFormat(UINT4X2, Per.HEAD, Per.TOKEN),
            new CacheFormat(UINT4X2, Per.TENSOR, Per.CHANNEL),
            new CacheFormat(UINT8, Per.CHANNEL, Per.NONE),
            new CacheFormat(INT8, Per.CHANNEL, Per.HEAD),
            new CacheFormat(E4M3, Per.TOKEN, Per.TENSOR))) {
      problems.add(decoding(2, KEYS).cache(format, format));
    }
    CacheFormat byChannel = CacheFormat.of(UINT8, Per.CHANNEL);
    CacheFormat byToken = CacheFormat.of(UINT8, Per.TOKEN);
    problems.add(decoding(1, KEYS).cache(byChannel, byToken));
    problems.add(decoding(1, KEYS).cache(byToken, byChannel));
    problems.add(decoding(1, KEYS).cache(byChannel, CacheFormat.of(UINT4X2, Per.TOKEN)));
    problems.add(decoding(30, KEYS).cache(CacheFormat.of(E5M2, Per.HEAD), byToken));
    problems.add(decoding(1, KEYS).cache(byChannel, null));
    problems.add(decoding(1, KEYS).cache(null, byToken));
    for (Side keys : List.of(Side.dense(2, 130), padded(7, 200, 3), ragged(200, 3).withSpare(2))) {
      problems.add(decoding(1, keys).cache(byToken, byToken));
      problems.add(new Problem(ragged(140, 2), keys).cache(byChannel, byChannel));
    }
    problems.add(decoding(1, paged(16, 9000)).heads(4, 1).cache(UINT4X2, Per.CHANNEL));
    return Rig.tests(Target.all(), problems);
  }

  /** The keys leave the range of fp16, and the softmax's scale brings the scores back. */
  @TestFactory
  Stream<DynamicTest> tinyAndHugeScales() {
    for (DataType stored : CacheFormat.TYPES) {
      for (DataType type : List.of(FP16, BF16)) {
        for (int sign : new int[] {-1, 1}) {
          float ofKeys = Math.scalb(1f, sign * (type == FP16 ? 20 : 40));
          float ofValues = Math.scalb(1f, sign * (type == FP16 ? 8 : -40));
          for (Per scales : List.of(Per.CHANNEL, Per.TOKEN)) {
            problems.add(
                decoding(1, paged(16, 150, 5))
                    .type(type)
                    .heads(4, 1)
                    .cache(stored, scales)
                    .scale(0.125 / ofKeys)
                    .edit("k times " + ofKeys, data -> data.k.multiply(ofKeys))
                    .edit("v times " + ofValues, data -> data.v.multiply(ofValues)));
          }
        }
      }
    }
    return Rig.tests(Target.all(), problems);
  }

  /** With a single key, the output is the value. */
  @OnEveryTarget
  void everyFiniteCodeIsReadExactly(Target target) {
    try (DeviceStream stream = target.open()) {
      Quantization one = Quantization.of(stream.tensor(FP32, 1, 1, 1, 1).copyFrom(new float[] {1}));
      for (DataType stored : CacheFormat.TYPES) {
        byte[] codes = Numbers.finiteCodes(stored);
        float[] values = Numbers.format(stored).decode(codes);
        Tensor cache = stream.tensor(stored, 1, 1, 4, 64).copyFrom(Placed.littleEndian(codes));
        for (DataType type : List.of(FP16, BF16, FP32)) {
          Tensor q =
              stream.tensor(type, 1, 1, 4, values.length / 4).copyFrom(new float[values.length]);
          AttentionInputs inputs =
              AttentionInputs.of(q, cache, cache).keyQuantization(one).valueQuantization(one);
          float[] out = Attention.full().forward(stream, inputs).output().toFloatArray();
          assertArrayEquals(values, out, 0, stored + " under " + type);
        }
      }
    }
  }
}
