package org.flashattn.runtime;

import static org.assertj.core.api.Assertions.assertThat;
import static org.bytedeco.cuda.global.cudart.cudaFree;
import static org.bytedeco.cuda.global.cudart.cudaGetDevice;
import static org.bytedeco.cuda.global.cudart.cudaGetDeviceCount;
import static org.bytedeco.cuda.global.cudart.cudaGraphExecDestroy;
import static org.bytedeco.cuda.global.cudart.cudaGraphLaunch;
import static org.bytedeco.cuda.global.cudart.cudaMalloc;
import static org.bytedeco.cuda.global.cudart.cudaMemcpy;
import static org.bytedeco.cuda.global.cudart.cudaMemcpyDeviceToHost;
import static org.bytedeco.cuda.global.cudart.cudaSetDevice;
import static org.bytedeco.cuda.global.cudart.cudaStreamCreateWithFlags;
import static org.bytedeco.cuda.global.cudart.cudaStreamDestroy;
import static org.bytedeco.cuda.global.cudart.cudaStreamNonBlocking;
import static org.bytedeco.cuda.global.cudart.cudaStreamSynchronize;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.badState;
import static org.flashattn.fixtures.Graphs.capture;
import static org.flashattn.fixtures.Graphs.ok;
import static org.flashattn.fixtures.Numbers.counting;
import static org.flashattn.fixtures.Problem.dense;
import static org.flashattn.fixtures.Side.padded;
import static org.flashattn.fixtures.Side.ragged;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.util.List;
import org.bytedeco.cuda.cudart.CUgraphExec_st;
import org.bytedeco.cuda.cudart.CUstream_st;
import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.javacpp.Pointer;
import org.flashattn.Attention;
import org.flashattn.Backend;
import org.flashattn.BadDataException;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.cuda.Cuda;
import org.flashattn.fixtures.AppendRig;
import org.flashattn.fixtures.BackwardRig;
import org.flashattn.fixtures.CacheFormat;
import org.flashattn.fixtures.Comparison;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.OnEveryGpu;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Rig;
import org.flashattn.fixtures.Side;
import org.flashattn.fixtures.Target;
import org.flashattn.fixtures.Threads;
import org.flashattn.fixtures.Variants;
import org.flashattn.fixtures.Workload;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** Working beside the CUDA runtime of org.bytedeco:cuda: its streams, pointers and graphs. */
@Tag("kernels")
class CudaTest {
  @OnEveryCudaGpu
  void runsOnTheCallersStreamAndLeavesItOpen(Target target) {
    ok(cudaSetDevice(target.device().index()));
    CUstream_st callers = new CUstream_st();
    ok(cudaStreamCreateWithFlags(callers, cudaStreamNonBlocking));
    try (DeviceStream stream = Cuda.wrapStream(target.device(), callers)) {
      assertThat(Cuda.stream(stream).address()).isEqualTo(callers.address());
      new Rig(stream, dense(2, 200, 200).causal()).runAndVerify();
    }
    ok(cudaStreamSynchronize(callers));
    ok(cudaStreamDestroy(callers));
  }

  @OnEveryGpu
  void runsOnTheDefaultStream(Target target) {
    try (DeviceStream stream = target.device().wrapStream(0)) {
      assertThat(stream.handle()).isZero();
      new Rig(stream, dense(2, 200, 200).causal()).runAndVerify();
    }
  }

  @OnEveryCudaGpu
  void sharesPointersBothWays(Target target) {
    ok(cudaSetDevice(target.device().index()));
    Workload data = new Workload(dense(1, 70, 90));
    FloatPointer memory = new FloatPointer();
    ok(cudaMalloc(memory, 256 + 2L * data.q.data.length));
    try (DeviceStream stream = target.open();
        FloatPointer host = new FloatPointer(6L)) {
      Rig rig = new Rig(stream, data);
      Tensor q = stream.wrap(memory.position(64), BF16, data.q.shape).copyFrom(data.q.data);
      assertThat(q.address()).isEqualTo(memory.address() + 256);
      Comparison.verify(data, Attention.full().forward(stream, q, rig.k, rig.v));

      Pointer row = Cuda.pointer(stream.tensor(FP32, 2, 6).copyFrom(counting(12)).select(0, 1));
      stream.synchronize();
      assertThat(row.limit()).isEqualTo(24);
      ok(cudaMemcpy(host, row, 24, cudaMemcpyDeviceToHost));
      assertThat(host.get(5)).isEqualTo(11);
    }
    ok(cudaFree(memory.position(0)));
  }

  @OnEveryGpu
  @Tag("driver-errors")
  void refusesMemoryThatTheGpuCannotReach(Target target) {
    try (DeviceStream stream = target.open();
        FloatPointer host = new FloatPointer(4L)) {
      Tensor small = stream.tensor(FP32, 4);
      badArgument(() -> stream.wrap(host, FP32, 4), " bytes");
      badArgument(() -> stream.wrap(small.address(), 1L << 40, FP32, 4), " bytes");
      new Rig(stream, dense(1, 5, 5)).runAndVerify();
    }
  }

  @OnEveryCudaGpu
  void aGraphReadsLengthsAndQueriesAtEachLaunch(Target target) {
    for (DataType type : List.of(BF16, FP32)) {
      Problem problem = new Problem(Side.dense(2, 3), padded(96, 4000, 17));
      replay(target, problem.type(type).heads(8, 2).causal(), new int[] {1, 1});
    }
  }

  @OnEveryCudaGpu
  void aGraphOfPagedDecodingServesAnyLengths(Target target) {
    Side keys = Side.paged(16, 4000, 17);
    for (Problem problem :
        List.of(
            Problem.decoding(1, keys),
            Problem.decoding(1, keys).batchInvariant(),
            Problem.decoding(1, keys).scoreOptions().statistics(),
            Problem.decoding(2, keys).cache(DataType.UINT4X2, CacheFormat.Per.CHANNEL),
            Problem.decoding(1, keys).type(FP32))) {
      replay(target, problem.heads(8, 2).size(128), new int[] {1, 1});
    }
  }

  @OnEveryCudaGpu
  void aGraphOfAnAppendReadsTheLengthsAtLaunch(Target target) {
    try (DeviceStream stream = target.open()) {
      Problem problem = Problem.decoding(1, Side.paged(16, 4000, 17));
      AppendRig append = new AppendRig(stream, problem).rotate(AppendRig.Pairing.HALVES, 0, 64);
      append.lengths.copyFrom(new int[] {1, 1});
      CUgraphExec_st graph = capture(stream, append.prepare()::run);

      append.lengths.copyFrom(new int[] {3999, 16});
      append.verify(() -> ok(cudaGraphLaunch(graph, Cuda.stream(stream))));
      ok(cudaGraphExecDestroy(graph));
    }
  }

  @OnEveryCudaGpu
  void aGraphReadsOffsetsAtEachLaunch(Target target) {
    for (DataType type : List.of(BF16, FP32)) {
      Problem problem = new Problem(ragged(700, 0, 17), ragged(900, 5, 130));
      replay(target, problem.type(type).size(128).causal(), new int[] {0, 1, 2, 3});
    }
  }

  @OnEveryCudaGpu
  void whatWouldWaitIsRefusedDuringCaptureAndWorksAfterIt(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, dense(1, 70, 90));
      Tensor spare = stream.tensor(FP32, 4).copyFrom(counting(4));
      Tensor borrowed = stream.wrap(spare.address(), 16, FP32, 4);
      long bytes = stream.allocatedBytes();

      CUgraphExec_st graph =
          capture(
              stream,
              () -> {
                badState(spare::close, "captur");
                badState(stream::close, "captur");
                badState(stream::synchronize, "captur");
                badState(spare::toFloatArray, "captur");
                rig.call.run();
              });

      assertThat(stream.allocatedBytes()).isEqualTo(bytes);
      ok(cudaGraphLaunch(graph, Cuda.stream(stream)));
      rig.verify();
      ok(cudaGraphExecDestroy(graph));
      assertThat(spare.toFloatArray()).isEqualTo(counting(4));
      assertThat(borrowed.toFloatArray()).isEqualTo(counting(4));
      spare.close();
      assertThat(stream.allocatedBytes()).isEqualTo(bytes - 16);
    }
  }

  @OnEveryCudaGpu
  void checkReportsBadDataToCallersWhoWaitByThemselves(Target target) {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, new Problem(Side.dense(1, 4), padded(8, 0)));
      rig.keyExtents.copyFrom(new int[] {9});
      rig.call.run();
      ok(cudaStreamSynchronize(Cuda.stream(stream)));
      Expect.thrown(BadDataException.class, stream::check, "k_len");
      stream.check();
    }
  }

  @OnEveryCudaGpu
  void freshThreadsWorkAndKeepTheirCurrentDevice(Target target) throws Exception {
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, dense(1, 200, 200));
      Threads.together(List.of(rig.call::run));
      rig.verify();

      int[] count = {0};
      ok(cudaGetDeviceCount(count));
      Threads.together(
          List.of(
              () -> {
                int[] current = {-1};
                ok(cudaSetDevice(count[0] - 1));
                new Rig(stream, dense(1, 70, 90)).runAndVerify();
                ok(cudaGetDevice(current));
                assertThat(current[0]).isEqualTo(count[0] - 1);
              }));
    }
  }

  @OnEveryGpu
  void refusesTheStreamsAndTensorsOfAmdGpus(Target target) {
    assumeTrue(target.device().backend() == Backend.ROCM, "it is an NVIDIA GPU");
    try (DeviceStream stream = target.open()) {
      badArgument(() -> Cuda.stream(stream), "stream is on rocm:0");
      badArgument(() -> Cuda.pointer(stream.tensor(FP32, 1)), "tensor is on rocm:0");
      badArgument(() -> Cuda.wrapStream(stream.device(), null), "device is rocm:0");
    }
  }

  @Test
  void refusesTheCpusStreamsAndTensors() {
    try (DeviceStream stream = Device.cpu().newStream()) {
      badArgument(() -> Cuda.stream(stream), "stream is on the CPU");
      badArgument(() -> Cuda.pointer(stream.tensor(FP32, 1)), "tensor is on the CPU");
      Expect.nullArgument(() -> Cuda.wrapStream(stream.device(), null), "stream");
    }
  }

  @OnEveryCudaGpu
  void aGraphOfBackwardReadsOffsetsAtEachLaunch(Target target) {
    Side queries = ragged(300, 0, 17).withSpare(2);
    Side keys = ragged(400, 5, 130).withSpare(2);
    for (Problem problem : Variants.some(2, () -> new Problem(queries, keys).heads(2, 1))) {
      try (DeviceStream stream = target.open()) {
        Rig rig = new Rig(stream, problem.causal().sinks(1, 2).dropout(0.1).backward());
        BackwardRig backward = BackwardRig.after(rig);
        rig.queryOffsets.copyFrom(new int[] {2, 3, 4, 5});
        rig.keyExtents.copyFrom(new int[] {2, 3, 4, 5});
        CUgraphExec_st graph = capture(stream, backward.call::run);
        ok(cudaGraphLaunch(graph, Cuda.stream(stream)));

        rig.queryOffsets.copyFrom(queries.starts());
        rig.keyExtents.copyFrom(keys.starts());
        for (int launch = 0; launch < 2; launch++) {
          backward.poison();
          ok(cudaGraphLaunch(graph, Cuda.stream(stream)));
          backward.verify();
        }
        ok(cudaGraphExecDestroy(graph));
      }
    }
  }

  /** Captures a call with zero queries and short sequences, and launches it with the real ones. */
  private static void replay(Target target, Problem problem, int[] shortExtents) {
    Workload data = new Workload(problem);
    try (DeviceStream stream = target.open()) {
      Rig rig = new Rig(stream, data);
      List<Tensor> extents =
          rig.queryOffsets == null
              ? List.of(rig.keyExtents)
              : List.of(rig.keyExtents, rig.queryOffsets);
      List<int[]> real = extents.stream().map(Tensor::toIntArray).toList();
      extents.forEach(tensor -> tensor.copyFrom(shortExtents));
      rig.q.copyFrom(new float[data.q.data.length]);

      CUgraphExec_st graph = capture(stream, rig.call::run);

      rig.q.copyFrom(data.q.data);
      for (int i = 0; i < extents.size(); i++) {
        extents.get(i).copyFrom(real.get(i));
      }
      rig.runAndVerify();
      float[] plain = rig.output();
      for (int launch = 0; launch < 2; launch++) {
        rig.poison();
        ok(cudaGraphLaunch(graph, Cuda.stream(stream)));
        rig.verify();
        assertArrayEquals(plain, rig.output(), "launch " + launch + " of " + rig);
      }
      ok(cudaGraphExecDestroy(graph));
    }
  }
}
