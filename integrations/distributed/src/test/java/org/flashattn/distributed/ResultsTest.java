package org.flashattn.distributed;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.distributed.Scoring.ALL;

import java.util.List;
import java.util.Random;
import java.util.stream.IntStream;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.distributed.Layer.Kind;
import org.flashattn.distributed.Layer.Sizes;
import org.flashattn.testkit.Window;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;
import org.junit.jupiter.params.provider.MethodSource;
import org.junit.jupiter.params.provider.ValueSource;

/** Outputs and gradients of both forms, against the unsharded reference. */
class ResultsTest {
  private static final Sizes GROUPED = new Sizes(1, 8, 4, 16, 16);

  private final Random random = new Random(7);

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void causalAttentionOverUnevenShards(Device device) {
    Layer layer = new Layer(random, BF16, GROUPED, Scoring.causal(), Sharding.balanced(101, 3));
    layer.verify(device, Kind.RING);
    layer.verify(device, Kind.ALL_TO_ALL);
  }

  @ParameterizedTest
  @EnumSource
  void randomProblems(Kind kind) {
    for (int i = 0; i < 100; i++) {
      int ranks = 1 + random.nextInt(5);
      int tokens = 1 + random.nextInt(random.nextInt(4) == 0 ? 10 : 70);
      int keyHeads = (kind == Kind.RING ? 1 : ranks) + random.nextInt(2);
      int[] documents = random.nextBoolean() ? new int[0] : randomDocuments(tokens);
      Sizes sizes =
          new Sizes(
              documents.length > 0 ? 1 : 1 + random.nextInt(2),
              keyHeads * (1 + random.nextInt(3)),
              keyHeads,
              4 + random.nextInt(13),
              4 + random.nextInt(13));
      Sharding sharding =
          random.nextBoolean()
              ? Sharding.balanced(tokens, ranks)
              : Sharding.contiguous(tokens, ranks);
      DataType type = List.of(FP32, FP32, BF16, FP16).get(random.nextInt(4));
      Scoring scoring = Scoring.random(random, sizes.queryHeads(), tokens);
      new Layer(random, type, sizes, scoring, sharding, documents).verify(Device.cpu(), kind);
    }
  }

  @ParameterizedTest
  @ValueSource(ints = {0, 1, 9, 10, 11, 21})
  void windowsThatEndAtTheEdgesOfShards(int left) {
    new Layer(random, FP32, GROUPED, Scoring.of(left, 0), Sharding.contiguous(50, 5))
        .verify(Device.cpu(), Kind.RING);
  }

  @Test
  void errorsDoNotGrowWithTheRanks() {
    new Layer(
            random,
            BF16,
            new Sizes(1, 2, 1, 16, 16),
            Scoring.of(ALL, ALL),
            Sharding.balanced(200, 16))
        .verify(Device.cpu(), Kind.RING);
  }

  @Test
  void theLargestHeads() {
    new Layer(
            random, FP32, new Sizes(1, 2, 1, 576, 300), Scoring.causal(), Sharding.balanced(13, 2))
        .verify(Device.cpu(), Kind.RING);
  }

  @Test
  void aLargeLseStillGivesTheWeightsOfAllShards() {
    Numbers sinks = new Numbers(random, FP32, 8);
    sinks.values[0] = 70;
    Scoring scoring = new Scoring(Window.CAUSAL, 0, 7, sinks, null);
    new Layer(random, FP32, GROUPED, scoring, Sharding.balanced(40, 3))
        .verify(Device.cpu(), Kind.RING);
  }

  @ParameterizedTest
  @EnumSource(names = {"FP32", "BF16"})
  void scoresJustShortOfACoarseLseKeepTheirWeights(DataType type) {
    new Layer(random, type, GROUPED, Scoring.causal(), Sharding.balanced(40, 3))
        .raiseScores(type == FP32 ? 15 : 62)
        .verify(Device.cpu(), Kind.RING);
  }

  /** Here a block that has nine tenths of a row's weight looks like the whole row. */
  @Test
  void aBlockWithMostOfACoarseRowDoesNotTakeAllOfIt() {
    new Layer(random, BF16, GROUPED, Scoring.causal(), Sharding.balanced(40, 3))
        .raiseScores(181)
        .verify(Device.cpu(), Kind.RING);
  }

  @Test
  void allToAllAppliesChunks() {
    Scoring chunks = new Scoring(new Window(ALL, 0, 8), 0, 0, null, null);
    new Layer(random, FP32, GROUPED, chunks, Sharding.balanced(45, 3), 19, 26)
        .verify(Device.cpu(), Kind.ALL_TO_ALL);
  }

  private int[] randomDocuments(int tokens) {
    IntStream cuts = random.ints(1 + random.nextInt(6), 0, tokens + 1);
    int[] offsets = IntStream.concat(IntStream.of(0, tokens), cuts).sorted().toArray();
    return IntStream.range(1, offsets.length).map(i -> offsets[i] - offsets[i - 1]).toArray();
  }
}
