package org.flashattn.errors;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Corruption.corruptOnce;
import static org.flashattn.fixtures.Expect.badData;
import static org.flashattn.fixtures.Expect.thrown;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.ragged;

import java.util.List;
import java.util.function.Function;
import java.util.function.UnaryOperator;
import java.util.stream.IntStream;
import org.flashattn.Attention;
import org.flashattn.BadDataException;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.fixtures.BackwardRig;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.Latent;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryGpu;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Variants;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/**
 * Kernels treat a sequence with bad offsets, lengths or pages as empty, and the stream reports it
 * once.
 */
@Tag("kernels")
class BadDataTest {
  /** For a GPU's tuned kernels in 16 bits and in fp32, and for its general ones. */
  private static final List<UnaryOperator<Problem>> KERNELS =
      List.of(
          it -> it.type(BF16).size(64), it -> it.type(FP32).size(16), it -> it.type(FP32).size(12));

  @OnEveryDevice
  void keyLengths(Target target) {
    Problem problem = new Problem(Side.dense(3, 70), padded(0, 140, 0, 9));
    corrupt(target, problem, "k_len", rig -> rig.keyExtents.slice(0, 1, 2), 141);
  }

  @OnEveryDevice
  void keyOffsets(Target target) {
    Problem problem = new Problem(ragged(5, 130, 70), ragged(0, 140, 0));
    corrupt(target, problem, "cu_k", rig -> rig.keyExtents.slice(0, 0, 1), 1);
    corrupt(target, problem, "cu_k", rig -> rig.keyExtents.slice(0, 3, 4), 139, 141);
  }

  @OnEveryDevice
  void queryOffsets(Target target) {
    Problem problem = new Problem(ragged(0, 130, 0), ragged(5, 140, 70));
    corrupt(target, problem, "cu_q", rig -> rig.queryOffsets.slice(0, 0, 1), 1);
    corrupt(target, problem, "cu_q", rig -> rig.queryOffsets.slice(0, 3, 4), 129, 131);
  }

  @OnEveryDevice
  void lengthsOfPagedSequences(Target target) {
    for (Problem problem : overPages(40, 0, 9)) {
      corrupt(target, problem, "k_len", rig -> rig.keyExtents.slice(0, 1, 2), 4 * 16 + 1);
    }
  }

  /** The middle sequence has a bad page among good ones, and must come out as an empty one. */
  @OnEveryDevice
  void pageNumbers(Target target) {
    badPages(target, overPages(1500, 0, 9));
  }

  @OnEveryCudaGpu
  void pageNumbersOfWideHeads(Target target) {
    Side keys = Side.paged(16, 1500, 0, 9);
    Problem mixed = new Problem(ragged(1, 70, 9), keys).heads(64, 1).causal().thinning(127);
    badPages(target, List.of(Problem.decoding(1, keys).size(264), mixed.size(264)));
  }

  @OnEveryDevice
  void lengthsOfLatentSequences(Target target) {
    for (Problem problem : overLatentPages(40, 0, 9)) {
      corruptOnce(target, problem, "k_len", rig -> rig.keyExtents.slice(0, 1, 2), 4 * 16 + 1);
    }
    Problem ragged = Latent.of(new Problem(ragged(0, 3, 0), ragged(0, 70, 0)), 32).causal();
    corruptOnce(target, ragged, "cu_q", rig -> rig.queryOffsets.slice(0, 3, 4), 2, 4);
    corruptOnce(target, ragged, "cu_k", rig -> rig.keyExtents.slice(0, 3, 4), 69, 71);
  }

  @OnEveryDevice
  void pageNumbersOfLatentSequences(Target target) {
    badPages(target, overLatentPages(1500, 0, 9));
  }

  private static List<Problem> overLatentPages(int... lengths) {
    Side keys = Side.paged(16, lengths);
    return List.of(
        Latent.decoding(5, 1, keys).sinks(1, 2),
        Latent.decoding(64, 1, keys).cache(Latent.MLA656).thinning(5),
        Latent.decoding(2, 1, keys).type(FP32));
  }

  private static void badPages(Target target, List<Problem> problems) {
    for (Problem problem : problems) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, problem);
        int[] good = rig.pageTable.select(0, 0).toIntArray();
        int pages = (int) rig.k.size(0);
        rig.keyExtents.copyFrom(new int[] {1500, 1500, 9});
        int[][] faults = {{0, pages}, {50, -1}, {93, Integer.MAX_VALUE}, {93, Integer.MIN_VALUE}};
        for (int[] fault : faults) {
          int[] row = good.clone();
          row[fault[0]] = fault[1];
          rig.pageTable.select(0, 1).copyFrom(row);
          rig.poison();
          badData(stream, rig.call::run, "page_table", "sequence 1");
          rig.verify();
        }
        rig.keyExtents.copyFrom(problem.keys.lengths());
        rig.poison();
        rig.runAndVerify();
      }
    }
  }

  /** One for each GPU kernel that reads pages, and for a call that takes two. */
  private static List<Problem> overPages(int... lengths) {
    Side keys = Side.paged(16, lengths);
    return List.of(
        Problem.decoding(1, keys).sinks(1, 2),
        Problem.decoding(1, keys).cache(DataType.E4M3, CacheFormat.Per.TOKEN),
        Problem.decoding(40, keys),
        Problem.decoding(2, keys).size(20),
        new Problem(ragged(40, 1, 1), keys).causal(),
        new Problem(ragged(1, 140, 1), keys).causal());
  }

  /** Every other sequence is in bounds, and together they claim far more rows than there are. */
  @OnEveryDevice
  void offsetsThatRiseAndFallStayWithinTheTensors(Target target) {
    int[] lengths = new int[300];
    int[] zigzag = new int[301];
    lengths[0] = 200;
    for (int b = 1; b < zigzag.length; b += 2) {
      zigzag[b] = 200;
    }
    for (UnaryOperator<Problem> kernel : KERNELS) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, kernel.apply(new Problem(ragged(lengths), ragged(lengths))));
        int[] right = rig.queryOffsets.toIntArray();
        rig.queryOffsets.copyFrom(zigzag);
        badData(stream, rig.call::run, "cu_q");

        // The guard zones are as the bad call left them.
        rig.queryOffsets.copyFrom(right);
        rig.runAndVerify();
      }
    }
  }

  @OnEveryGpu
  void aCopyToTheHostReportsItAndOtherStreamsDoNot(Target target) {
    try (DeviceStream stream = target.open();
        DeviceStream other = target.open()) {
      Rig rig = new Rig(stream, new Problem(Side.dense(1, 4), padded(8, 0)));
      rig.keyExtents.copyFrom(new int[] {9});
      rig.call.run();

      other.synchronize();
      thrown(BadDataException.class, rig.result.output()::toFloatArray, "k_len", "sequence 0");
      rig.verify();
    }
  }

  @OnEveryGpu
  void closingAStreamReportsItAndFreesEverything(Target target) {
    DeviceStream stream = target.open();
    Rig rig = new Rig(stream, new Problem(Side.dense(1, 4), padded(8, 0)));
    rig.keyExtents.copyFrom(new int[] {9});
    rig.call.run();

    thrown(BadDataException.class, stream::close, "k_len", "sequence 0");
    assertThat(stream.allocatedBytes()).isZero();
    Expect.closed(stream::synchronize, "the stream is closed");
    stream.close();
  }

  @Test
  void onTheCpuAnAllocatingCallThrowsAndLeaksNothing() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      Rig rig = new Rig(stream, new Problem(Side.dense(1, 4), padded(8, 0)));
      rig.keyExtents.copyFrom(new int[] {9});
      long before = stream.allocatedBytes();
      badData(stream, () -> Attention.full().forward(stream, rig.inputs), "k_len");
      assertThat(stream.allocatedBytes()).isEqualTo(before);
    }
  }

  /** What the gradients then hold is not defined, but their guard zones must be intact. */
  @OnEveryDevice
  void backwardReportsBadOffsetsAndLengths(Target target) {
    int[][] offsets = {
      {-1, 70, 200, 209},
      {0, 200, 70, 209},
      {0, 70, 200, 210},
      {0, 209, 0, 209},
      {Integer.MAX_VALUE, Integer.MIN_VALUE, 0, Integer.MAX_VALUE}
    };
    int[][] lengths = {{70, 131, 9}, {-1, 130, Integer.MAX_VALUE}};
    Side tokens = ragged(70, 130, 9);
    for (Problem problem : Variants.some(1, () -> new Problem(tokens, tokens).causal())) {
      corruptBackward(target, problem.deterministic(), "cu_q", rig -> rig.queryOffsets, offsets);
      corruptBackward(target, problem.featured(), "cu_k", rig -> rig.keyExtents, offsets);
    }
    for (Problem problem : Variants.some(0, () -> Problem.decoding(70, padded(0, 70, 130, 9)))) {
      corruptBackward(target, problem, "k_len", rig -> rig.keyExtents, lengths);
    }
  }

  @OnEveryDevice
  void backwardSurvivesOffsetsThatRiseAndFall(Target target) {
    int[] lengths = new int[300];
    lengths[0] = 200;
    int[][] zigzag = {IntStream.rangeClosed(0, 300).map(b -> b % 2 * 200).toArray()};
    Side tokens = ragged(lengths);
    for (UnaryOperator<Problem> kernel : KERNELS) {
      Problem problem = kernel.apply(new Problem(tokens, Side.dense(300, 3)));
      corruptBackward(target, problem, "cu_q", rig -> rig.queryOffsets, zigzag);
      problem = kernel.apply(new Problem(Side.dense(300, 3), tokens));
      corruptBackward(target, problem, "cu_k", rig -> rig.keyExtents, zigzag);
    }
  }

  private static void corruptBackward(
      Target target, Problem problem, String name, Function<Rig, Tensor> tensorOf, int[][] wrong) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, problem.backward());
      BackwardRig backward = BackwardRig.after(rig);
      Tensor tensor = tensorOf.apply(rig);
      int[] right = tensor.toIntArray();
      for (int[] values : wrong) {
        tensor.copyFrom(values);
        badData(stream, backward.call::run, name);
      }
      tensor.copyFrom(right);
      backward.runAndVerify();
    }
  }

  /** Overwrites an entry that belongs to an empty sequence, so the right result stays the same. */
  private static void corrupt(
      Target target,
      Problem problem,
      String name,
      Function<Rig, Tensor> entryOf,
      int... nearMisses) {
    for (UnaryOperator<Problem> kernel : KERNELS) {
      corruptOnce(target, kernel.apply(problem), name, entryOf, nearMisses);
    }
  }
}
