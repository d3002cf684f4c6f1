package org.flashattn;

import static org.flashattn.Problem.decoding;
import static org.flashattn.Problem.dense;
import static org.flashattn.Side.paged;
import static org.flashattn.Side.ragged;

import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;
import org.flashattn.CacheFormat.Per;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/**
 * A small call for each GPU kernel: few enough to run under compute-sanitizer's racecheck. With
 * FLASHATTN_SHARED_MEMORY_KIB=99 they take the kernels of cards with less shared memory.
 */
@Tag("kernels")
@Tag("racecheck")
class KernelVariantsTest {
  /** Three tiles or more each way, so that buffers are used again. */
  @TestFactory
  Stream<DynamicTest> forwardAndBackward() {
    List<Problem> problems =
        Variants.tuned(Problem::featured, () -> dense(1, 200, 270).heads(1, 1).causal());
    problems.add(dense(1, 200, 270).heads(1, 1).size(16).tuned());
    problems.add(dense(1, 70, 140).heads(4, 1).size(16).type(DataType.FP16).featured().tuned());
    problems.add(dense(1, 70, 140).heads(4, 1).size(256).tuned());
    problems.add(new Problem(ragged(70, 0, 9).withSpare(2), ragged(140, 3, 0)).heads(2, 1).tuned());
    problems.add(dense(1, 40, 70).heads(2, 1).type(DataType.FP32).size(20).featured());
    problems.forEach(Problem::lseGradient);
    return Rig.tests(Target.devices(), Variants.backward(problems));
  }

  @TestFactory
  Stream<DynamicTest> overCaches() {
    List<Problem> problems = new ArrayList<>();
    problems.addAll(
        Variants.tuned(Problem::scoreOptions, () -> decoding(2, paged(16, 600, 9)).heads(4, 1)));
    problems.addAll(Variants.bySize(0, () -> decoding(40, paged(16, 270)).heads(1, 1)));
    for (DataType type : CacheFormat.TYPES) {
      problems.add(new Problem(ragged(1, 40), paged(16, 300, 140)).cache(type, Per.TOKEN));
    }
    problems.add(decoding(40, paged(16, 140)).statistics().probabilities(Arrangement.PACKED));
    return Rig.tests(Target.devices(), problems);
  }

  @TestFactory
  Stream<DynamicTest> overLatentCaches() {
    return Rig.tests(
        Target.devices(), Latent.variants(Latent.KINDS, () -> decoding(1, paged(16, 200, 9))));
  }

  @TestFactory
  Stream<DynamicTest> overListedKeys() {
    Indices indices = Indices.of(200, Indices.Pattern.SCATTERED);
    List<Problem> problems =
        Latent.variants(3, () -> Latent.listing(1, 1, paged(16, 200, 9), indices));
    problems.add(decoding(2, paged(16, 200, 9)).causal(false).size(20).indices(indices));
    return Rig.tests(Target.devices(), problems);
  }
}
