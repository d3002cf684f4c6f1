package org.flashattn.mixes;

import static org.flashattn.fixtures.RandomProblems.SEEDS;

import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.flashattn.fixtures.RandomProblems;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.TestFactory;

/** Any mix of shapes, strides, types and options agrees with the reference. */
@Tag("kernels")
class RandomProblemsTest {
  @TestFactory
  Stream<DynamicTest> agreeWithTheReference() {
    return Rig.tests(
        Target.all(), IntStream.range(0, SEEDS).mapToObj(RandomProblems::draw).toList());
  }

  @TestFactory
  Stream<DynamicTest> servingCallsAgreeWithTheReference() {
    return Rig.tests(
        Target.all(), IntStream.range(0, SEEDS).mapToObj(RandomProblems::drawServing).toList());
  }

  @TestFactory
  Stream<DynamicTest> callsWithAllOptionsAgreeWithTheReference() {
    return Rig.tests(
        Target.all(),
        IntStream.range(0, SEEDS / 2).mapToObj(RandomProblems::drawFeatured).toList());
  }

  @TestFactory
  Stream<DynamicTest> treesAgreeWithTheReference() {
    return Rig.tests(
        Target.all(), IntStream.range(0, SEEDS / 2).mapToObj(RandomProblems::drawTrees).toList());
  }

  @TestFactory
  Stream<DynamicTest> sharedPrefixesAgreeWithTheReference() {
    return Rig.tests(
        Target.all(), IntStream.range(0, SEEDS / 3).mapToObj(RandomProblems::drawSharing).toList());
  }

  @TestFactory
  Stream<DynamicTest> gradientsAgreeWithTheReference() {
    return Rig.tests(
        Target.all(), IntStream.range(0, SEEDS).mapToObj(RandomProblems::drawTraining).toList());
  }

  @TestFactory
  Stream<DynamicTest> callsWithBlocksAgreeWithTheReference() {
    return Rig.tests(
        Target.all(), IntStream.range(0, SEEDS).mapToObj(RandomProblems::drawSparse).toList());
  }

  @TestFactory
  Stream<DynamicTest> selectionsAgreeWithTheReference() {
    return Rig.tests(
        Target.all(),
        IntStream.range(0, SEEDS / 2).mapToObj(RandomProblems::drawSelecting).toList());
  }
}
