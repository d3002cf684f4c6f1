package org.flashattn.samples.examples;

import org.bytedeco.cuda.cudart.CUgraphExec_st;
import org.bytedeco.cuda.cudart.CUgraph_st;
import org.bytedeco.cuda.cudart.CUstream_st;
import org.bytedeco.cuda.global.cudart;
import org.flashattn.DeviceStream;
import org.flashattn.cuda.Cuda;

/** Work on a stream, recorded once as a CUDA graph. Running it is then one launch. */
public final class Graph implements Runnable, AutoCloseable {
  private final CUstream_st stream;
  private final CUgraphExec_st executable = new CUgraphExec_st();

  /** Records what {@code work} queues, without running it. */
  public Graph(DeviceStream on, Runnable work) {
    stream = Cuda.stream(on);
    check(cudart.cudaSetDevice(on.device().index()));
    CUgraph_st recording = new CUgraph_st();
    check(cudart.cudaStreamBeginCapture(stream, cudart.cudaStreamCaptureModeThreadLocal));
    try {
      int ended;
      try {
        work.run();
      } finally {
        ended = cudart.cudaStreamEndCapture(stream, recording);
      }
      check(ended);
      check(cudart.cudaGraphInstantiateWithFlags(executable, recording, 0));
    } finally {
      if (!recording.isNull()) {
        cudart.cudaGraphDestroy(recording);
      }
    }
  }

  @Override
  public void run() {
    check(cudart.cudaGraphLaunch(executable, stream));
  }

  @Override
  public void close() {
    check(cudart.cudaGraphExecDestroy(executable));
  }

  private static void check(int status) {
    if (status != cudart.cudaSuccess) {
      throw new IllegalStateException(
          "CUDA graph: " + cudart.cudaGetErrorString(status).getString());
    }
  }
}
