package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;
import static org.bytedeco.cuda.global.cudart.cudaGraphDestroy;
import static org.bytedeco.cuda.global.cudart.cudaGraphInstantiate;
import static org.bytedeco.cuda.global.cudart.cudaStreamBeginCapture;
import static org.bytedeco.cuda.global.cudart.cudaStreamCaptureModeGlobal;
import static org.bytedeco.cuda.global.cudart.cudaStreamEndCapture;

import org.bytedeco.cuda.cudart.CUgraphExec_st;
import org.bytedeco.cuda.cudart.CUgraph_st;
import org.bytedeco.cuda.cudart.CUstream_st;
import org.flashattn.cuda.Cuda;

/** Captures CUDA graphs. */
final class Graphs {
  private Graphs() {}

  static CUgraphExec_st capture(DeviceStream stream, Runnable work) {
    CUstream_st handle = Cuda.stream(stream);
    CUgraph_st graph = new CUgraph_st();
    ok(cudaStreamBeginCapture(handle, cudaStreamCaptureModeGlobal));
    int status;
    try {
      work.run();
    } finally {
      status = cudaStreamEndCapture(handle, graph);
    }
    ok(status);
    CUgraphExec_st executable = new CUgraphExec_st();
    ok(cudaGraphInstantiate(executable, graph, 0));
    ok(cudaGraphDestroy(graph));
    return executable;
  }

  static void ok(int status) {
    assertThat(status).as("the CUDA runtime's status").isZero();
  }
}
