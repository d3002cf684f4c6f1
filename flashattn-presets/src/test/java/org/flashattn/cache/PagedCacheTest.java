package org.flashattn.cache;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.DataType.INT8;
import static org.flashattn.DataType.UINT4X2;
import static org.flashattn.DataType.UINT8;
import static org.flashattn.fixtures.Arrangement.HEADS_FIRST;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;

import java.util.ArrayList;
import java.util.EnumSet;
import java.util.List;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.AttentionInputs;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Arrangement;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Comparison;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Workload;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Prompts and decoding over paged and contiguous caches. */
@Tag("kernels")
class PagedCacheTest {
  private static final int[] PAGE_SIZES = {1, 3, 8, 16, 37, 64, 256};
  private static final int[] HEAD_SIZES = {64, 72, 96, 128, 192, 256};

  private final List<Problem> problems = new ArrayList<>();

  @TestFactory
  Stream<DynamicTest> eachPageSize() {
    for (int page : PAGE_SIZES) {
      problems.add(decoding(1, paged(page, 1, page, page + 1, 0, 600)).heads(8, 2));
      problems.add(decoding(140, paged(page, 140, 333)).heads(2, 1).type(FP16).size(128));
      problems.add(decoding(3, paged(page, 2, 300)).type(FP32).size(20));
      problems.add(decoding(2, paged(page, 290, 5)).heads(4, 1).cache(INT8, Per.TOKEN));
    }
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> pagesLeftOfTheWindowAreNotLookedUp() {
    for (int page : PAGE_SIZES) {
      Side keys = paged(page, 700, 90, 513);
      problems.add(decoding(1, keys).heads(4, 1).left(page % 2 == 0 ? 0 : 100));
      problems.add(new Problem(ragged(130, 1, 4), keys).heads(2, 1).causal().left(45));
    }
    problems.add(decoding(2, paged(16, 700, 90)).left(63).cache(UINT4X2, Per.CHANNEL));
    problems.add(decoding(2, paged(16, 700, 90)).left(63).type(FP32));
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> promptsChunksDraftsAndSingleTokensInOneBatch() {
    Side queries = ragged(1, 150, 0, 4, 70, 1, 0, 17, 2, 16).withSpare(2);
    int[] keys = {500, 150, 9, 130, 300, 1, 0, 40, 0, 129};
    for (int size : HEAD_SIZES) {
      DataType type = size % 128 == 0 ? BF16 : FP16;
      problems.add(
          new Problem(queries, paged(16, keys)).type(type).heads(4, 1).size(size).causal());
    }
    problems.add(new Problem(queries, padded(5, keys)).heads(4, 2).causal());
    problems.add(new Problem(queries, paged(64, keys)).withoutLse());
    problems.add(new Problem(queries, paged(16, keys)).causal().spoil(0));
    problems.add(new Problem(queries, paged(16, keys)).type(FP32).causal());
    problems.add(new Problem(ragged(1, 1, 1), paged(16, 300, 1, 77)).heads(8, 2));
    problems.add(new Problem(ragged(0, 0), paged(16, 30, 0)));
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> decodingEachHeadSizeAndGroup() {
    for (int size : HEAD_SIZES) {
      for (DataType type : List.of(BF16, FP16)) {
        problems.add(
            decoding(type == BF16 ? 1 : 4, paged(16, 530, 3, 64))
                .type(type)
                .heads(8, 2)
                .size(size));
      }
    }
    for (int group : new int[] {1, 5, 7, 16, 40}) {
      for (int queries : new int[] {1, 3}) {
        problems.add(decoding(queries, paged(16, 400, 33)).heads(2 * group, 2));
      }
      problems.add(decoding(1, paged(16, 400, 33)).heads(group, 1).cache(UINT8, Per.CHANNEL));
    }
    for (int queries : new int[] {5, 16, 17}) {
      problems.add(decoding(queries, paged(16, 300, 7)));
    }
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> decodingLongAndUnevenSequences() {
    int[] uneven = IntStream.range(0, 150).map(b -> b == 77 ? 9000 : b * b % 41).toArray();
    problems.add(decoding(1, paged(16, uneven)).heads(4, 1));
    problems.add(decoding(1, paged(16, uneven)).heads(4, 1).batchInvariant().withoutLse());
    problems.add(decoding(1, paged(64, 40_000)).heads(8, 1));
    problems.add(decoding(2, padded(9, 1, 3000, 0)).type(FP16).heads(4, 1));
    problems.add(decoding(1, paged(16, 0, 0)));
    problems.add(decoding(1, paged(16, 900, 900, 900)).spoil(1));
    problems.add(
        decoding(1, paged(16, 6000))
            .heads(4, 1)
            .edit("scores far apart", data -> data.q.multiply(16)));
    return Rig.tests(Target.all(), problems);
  }

  @TestFactory
  Stream<DynamicTest> moreSequencesThanAGridAxisHolds() {
    int[] lengths = IntStream.range(0, 65_536).map(b -> b % 3).toArray();
    problems.add(decoding(1, paged(2, lengths)).heads(1, 1).size(16));
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> cachesInEachArrangement() {
    for (Arrangement odd : EnumSet.range(Arrangement.HEADS_FIRST, Arrangement.SHIFTED_8_BYTES)) {
      Side keys = paged(16, 200, 70);
      problems.add(new Problem(ragged(1, 70), keys).causal().arranged(PACKED, odd, odd, PACKED));
      problems.add(decoding(2, keys).heads(4, 2).arranged(odd, PACKED, HEADS_FIRST, odd));
      problems.add(
          decoding(1, keys).cache(UINT4X2, Per.CHANNEL).arranged(PACKED, odd, odd, PACKED));
    }
    return Rig.tests(Target.all(), problems);
  }

  @OnEveryDevice
  void keysAndValuesInterleavedInOneBuffer(Target target) {
    for (Problem problem : forEachKernel(paged(16, 200, 70))) {
      for (int axis = 1; axis < 4; axis++) {
        Workload data = new Workload(problem);
        try (DeviceStream stream = target.open()) {
          Rig rig = new Rig(stream, data);
          long[] shape = rig.k.shape();
          long half = shape[axis];
          shape[axis] *= 2;
          Tensor both = stream.tensor(rig.k.type(), shape);
          verifyOn(stream, data, rig, both.slice(axis, 0, half), both.slice(axis, half, 2 * half));
        }
      }
    }
  }

  /** Only the rows are touched, so on the CPU the gigabytes are address space and not memory. */
  @OnEveryDevice
  void aCacheWhoseFirstStrideIsTwoToThe30(Target target) {
    List<Problem> all = new ArrayList<>(forEachKernel(padded(0, 200, 70, 131)));
    all.addAll(forEachKernel(paged(128, 128, 70)));
    for (Problem problem : all) {
      Workload data = new Workload(problem);
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, data);
        long[] shape = rig.k.shape();
        long[] strides = {1L << 30, shape[2] * shape[3], shape[3], 1};
        Tensor memory = stream.tensor(rig.k.type(), (shape[0] - 1) * strides[0] + (1 << 20));
        Tensor rest = memory.slice(0, 1 << 19, memory.elements());
        verifyOn(stream, data, rig, memory.strided(shape, strides), rest.strided(shape, strides));
      }
    }
  }

  @OnEveryDevice
  void aStridedPageTable(Target target) {
    for (Problem problem : forEachKernel(paged(16, 200, 70))) {
      Workload data = new Workload(problem);
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, data);
        Tensor table = stream.tensor(INT32, rig.pageTable.size(1), 2).transpose(0, 1);
        AttentionInputs inputs = rig.inputs.pageTable(table.copyFrom(rig.pageTable));
        Comparison.verify(data, problem.attention().forward(stream, inputs));
      }
    }
  }

  private static List<Problem> forEachKernel(Side keys) {
    return List.of(
        decoding(1, keys).heads(4, 2),
        decoding(40, keys),
        decoding(1, keys).cache(E4M3, Per.HEAD),
        decoding(2, keys).size(20));
  }

  /** Copies the rig's cache to k and v, and attends to those. */
  private static void verifyOn(DeviceStream stream, Workload data, Rig rig, Tensor k, Tensor v) {
    AttentionInputs inputs = rig.inputsWith(rig.q, k.copyFrom(rig.k), v.copyFrom(rig.v));
    Comparison.verify(data, data.problem.attention().forward(stream, inputs));
  }
}
