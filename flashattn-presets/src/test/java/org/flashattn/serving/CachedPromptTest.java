package org.flashattn.serving;

import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.INT8;
import static org.flashattn.DataType.UINT4X2;
import static org.flashattn.fixtures.Arrangement.HEADS_FIRST;
import static org.flashattn.fixtures.Arrangement.PACKED;
import static org.flashattn.fixtures.Problem.decoding;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.paged;
import static org.flashattn.fixtures.Side.ragged;
import static org.flashattn.serving.Turns.thinned;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.CacheFormat.Per;
import org.flashattn.fixtures.Drafts;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Table;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Prompts over every kind of cache. */
@Tag("kernels")
class CachedPromptTest {
  private final List<Problem> problems = new ArrayList<>();
  private final Turns turns = new Turns();

  /** A whole prompt, the last chunk of another, and a token that is being decoded. */
  private Problem prompts(int pageSize) {
    return new Problem(ragged(300, 1, 270), paged(pageSize, 300, 130, 530)).heads(4, 2).causal();
  }

  @TestFactory
  Stream<DynamicTest> eachTypeAndHeadSize() {
    for (DataType type : CacheFormat.TYPES) {
      for (int size : new int[] {32, 64, 96, 128, 192, 256}) {
        Problem problem = turns.vary(prompts(turns.pageSize())).size(size);
        problems.add(problem.cache(type, turns.of(Per.PRESENT)));
      }
    }
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> eachPageSizeAndHeadSize() {
    for (int pageSize : new int[] {1, 2, 5, 16, 48, 64, 256}) {
      for (int size : Turns.HEAD_SIZES) {
        problems.add(turns.vary(prompts(pageSize)).size(size));
      }
    }
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> eachKindOfScale() {
    for (DataType type : List.of(E4M3, UINT4X2)) {
      for (Per scales : Per.PRESENT) {
        problems.add(turns.vary(prompts(turns.pageSize())).cache(type, scales));
      }
    }
    problems.add(prompts(16).cache(E4M3, Per.NONE));
    problems.add(prompts(16).cache(new CacheFormat(DataType.UINT8, Per.TOKEN, Per.TOKEN)));
    problems.add(
        prompts(1).cache(CacheFormat.of(INT8, Per.CHANNEL), CacheFormat.of(E4M3, Per.HEAD)));
    problems.add(prompts(1).cache(null, CacheFormat.of(E4M3, Per.TOKEN)));
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> eachOptionAndFormOfBatch() {
    List<Supplier<Problem>> calls =
        List.of(
            () -> prompts(1).left(100),
            () -> prompts(16).chunk(200),
            () -> prompts(16).causal(false),
            () -> prompts(48).softcap(5).alibi().sinks(1, -2).statistics(),
            () -> prompts(1).bias(Table.NOISE).mask(Table.HOLES),
            () -> prompts(1).dropout(0.2),
            () -> prompts(1).batchInvariant(),
            () -> prompts(1).drafts(Drafts.TRUNK),
            () -> prompts(1).sharing(100),
            () -> prompts(1).spoil(1),
            () -> prompts(1).arranged(PACKED, HEADS_FIRST, HEADS_FIRST, PACKED),
            () -> decoding(400, paged(1, 400, 0, 900, 399)),
            () -> new Problem(padded(3, 400, 0, 290), padded(9, 700, 5, 290)).causal(),
            () -> new Problem(ragged(400, 290), ragged(700, 290).withSpare(2)).causal(),
            () -> Problem.dense(2, 300, 450));
    for (Supplier<Problem> call : calls) {
      problems.add(
          turns.vary(call.get()).cache(turns.of(CacheFormat.TYPES), turns.of(Per.PRESENT)));
    }
    return Rig.tests(Target.hardware(), thinned(problems));
  }

  @TestFactory
  Stream<DynamicTest> longPrompts() {
    problems.add(decoding(2100, paged(1, 2100)).heads(4, 1).size(128));
    problems.add(decoding(1100, paged(16, 3000, 1100)).heads(2, 1).size(256).cache(E4M3, Per.HEAD));
    return Rig.tests(Target.hardware(), thinned(problems));
  }
}
