package org.flashattn.samples.bench;

import static org.bytedeco.cuda.global.cudart.cudaEventCreate;
import static org.bytedeco.cuda.global.cudart.cudaEventDestroy;
import static org.bytedeco.cuda.global.cudart.cudaEventElapsedTime;
import static org.bytedeco.cuda.global.cudart.cudaEventRecord;
import static org.bytedeco.cuda.global.cudart.cudaEventSynchronize;
import static org.bytedeco.cuda.global.cudart.cudaGraphDestroy;
import static org.bytedeco.cuda.global.cudart.cudaGraphExecDestroy;
import static org.bytedeco.cuda.global.cudart.cudaGraphInstantiateWithFlags;
import static org.bytedeco.cuda.global.cudart.cudaGraphLaunch;
import static org.bytedeco.cuda.global.cudart.cudaStreamBeginCapture;
import static org.bytedeco.cuda.global.cudart.cudaStreamCaptureModeThreadLocal;
import static org.bytedeco.cuda.global.cudart.cudaStreamEndCapture;
import static org.flashattn.samples.bench.CudaRuntime.check;

import java.util.function.IntConsumer;
import org.bytedeco.cuda.cudart.CUevent_st;
import org.bytedeco.cuda.cudart.CUgraphExec_st;
import org.bytedeco.cuda.cudart.CUgraph_st;
import org.bytedeco.cuda.cudart.CUstream_st;
import org.flashattn.DeviceStream;
import org.flashattn.cuda.Cuda;

/**
 * Times replays of a CUDA graph between two events. A GPU slows as it heats, so a round is a pause
 * and then a short burst, as in benchmarks/peers.py.
 */
final class GraphTimer implements AutoCloseable {
  private static final long PAUSE_MILLIS = 100;
  private static final double BURST_MILLIS = 20;
  private static final int MIN_REPLAYS = 3;
  private static final int MAX_REPLAYS = 100;

  private final CUstream_st stream;
  private final CUevent_st start = new CUevent_st();
  private final CUevent_st stop = new CUevent_st();
  private final CUgraph_st graph = new CUgraph_st();
  private final CUgraphExec_st executable = new CUgraphExec_st();
  private int callsPerGraph;

  GraphTimer(DeviceStream stream) {
    this.stream = Cuda.stream(stream);
  }

  /** Records the graph, passing each call its number. Call it once, before the first round. */
  void capture(IntConsumer call, int calls) {
    callsPerGraph = calls;
    check("cudaEventCreate", cudaEventCreate(start));
    check("cudaEventCreate", cudaEventCreate(stop));
    check(
        "cudaStreamBeginCapture", cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    int status;
    try {
      for (int i = 0; i < calls; i++) {
        call.accept(i);
      }
    } finally {
      status = cudaStreamEndCapture(stream, graph);
    }
    check("cudaStreamEndCapture", status);
    check("cudaGraphInstantiateWithFlags", cudaGraphInstantiateWithFlags(executable, graph, 0));
  }

  /** Returns the milliseconds that one call takes. */
  double round() {
    pause();
    int fitting = (int) (BURST_MILLIS / millisPerReplay(2));
    int replays = Math.max(MIN_REPLAYS, Math.min(MAX_REPLAYS, fitting));
    replay(); // The GPU is then busy when the clock starts.
    return millisPerReplay(replays) / callsPerGraph;
  }

  private double millisPerReplay(int replays) {
    check("cudaEventRecord", cudaEventRecord(start, stream));
    for (int i = 0; i < replays; i++) {
      replay();
    }
    check("cudaEventRecord", cudaEventRecord(stop, stream));
    check("cudaEventSynchronize", cudaEventSynchronize(stop));
    float[] millis = new float[1];
    check("cudaEventElapsedTime", cudaEventElapsedTime(millis, start, stop));
    return (double) millis[0] / replays;
  }

  private void replay() {
    check("cudaGraphLaunch", cudaGraphLaunch(executable, stream));
  }

  private static void pause() {
    try {
      Thread.sleep(PAUSE_MILLIS);
    } catch (InterruptedException e) {
      Thread.currentThread().interrupt();
      throw new IllegalStateException("interrupted", e);
    }
  }

  @Override
  public void close() {
    if (!executable.isNull()) {
      check("cudaGraphExecDestroy", cudaGraphExecDestroy(executable));
    }
    if (!graph.isNull()) {
      check("cudaGraphDestroy", cudaGraphDestroy(graph));
    }
    for (CUevent_st event : new CUevent_st[] {start, stop}) {
      if (!event.isNull()) {
        check("cudaEventDestroy", cudaEventDestroy(event));
      }
    }
  }
}
