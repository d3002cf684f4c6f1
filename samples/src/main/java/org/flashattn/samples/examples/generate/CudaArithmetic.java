package org.flashattn.samples.examples.generate;

import static org.bytedeco.cuda.global.cublas.CUBLAS_COMPUTE_32F;
import static org.bytedeco.cuda.global.cublas.CUBLAS_GEMM_DEFAULT;
import static org.bytedeco.cuda.global.cublas.CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
import static org.bytedeco.cuda.global.cublas.CUBLAS_OP_N;
import static org.bytedeco.cuda.global.cublas.CUBLAS_OP_T;
import static org.bytedeco.cuda.global.cublas.CUBLAS_STATUS_SUCCESS;
import static org.bytedeco.cuda.global.cublas.cublasCreate_v2;
import static org.bytedeco.cuda.global.cublas.cublasDestroy_v2;
import static org.bytedeco.cuda.global.cublas.cublasGemmEx;
import static org.bytedeco.cuda.global.cublas.cublasGetStatusString;
import static org.bytedeco.cuda.global.cublas.cublasSetMathMode;
import static org.bytedeco.cuda.global.cublas.cublasSetStream_v2;
import static org.bytedeco.cuda.global.cublas.cublasSetWorkspace_v2;
import static org.bytedeco.cuda.global.cudart.CUDA_R_16BF;
import static org.bytedeco.cuda.global.cudart.CUDA_R_32F;

import java.util.ArrayList;
import java.util.List;
import org.bytedeco.cuda.cublas.cublasContext;
import org.bytedeco.javacpp.FloatPointer;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.cuda.Cuda;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.examples.Graph;

/** bf16 or fp32 on an NVIDIA GPU: cuBLAS for products of matrices, and kernels.cu for the rest. */
final class CudaArithmetic implements Arithmetic {
  /** With a workspace of its own, cuBLAS allocates nothing inside a graph. */
  private static final long WORKSPACE_BYTES = 32 << 20;

  private static final int CHUNK_BYTES = 16;
  private static final int WARP = 32;
  private static final int MAX_THREADS = 1024;
  private static final int THREADS = 256;
  private static final int THREADS_FOR_A_ROW = 128;

  private final DeviceStream stream;
  private final DataType type;
  private final CudaKernels kernels;
  private final cublasContext cublas = new cublasContext();
  private final FloatPointer alpha = new FloatPointer(1L).put(1f);
  private final FloatPointer beta = new FloatPointer(1L);
  private final List<Graph> graphs = new ArrayList<>();

  /** Makes the stream's GPU this thread's current one, which it has to stay. */
  CudaArithmetic(DeviceStream stream, DataType type) {
    this.stream = stream;
    this.type = type;
    kernels = new CudaKernels(stream, type);
    check(cublasCreate_v2(cublas));
    check(cublasSetStream_v2(cublas, Cuda.stream(stream)));
    check(cublasSetMathMode(cublas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
    Tensor workspace = stream.tensor(DataType.UINT8, WORKSPACE_BYTES);
    check(cublasSetWorkspace_v2(cublas, Cuda.pointer(workspace), WORKSPACE_BYTES));
  }

  @Override
  public DeviceStream stream() {
    return stream;
  }

  @Override
  public DataType type() {
    return type;
  }

  @Override
  public void embed(Tensor tokens, Tensor table, Tensor y) {
    launchForEach("embed", y, tokens.address(), table.address(), y.address(), y.size(1));
  }

  /** A kernel of our own can overlap its neighbours, which matters for a single token. */
  @Override
  public void multiply(Tensor x, Tensor weight, float keep, Tensor y) {
    long bytes = x.size(1) * type.bits() / Byte.SIZE;
    if (x.size(0) == 1 && y.type() == type && bytes % CHUNK_BYTES == 0) {
      kernels.launch(
          "multiply",
          weight.size(0),
          1,
          THREADS_FOR_A_ROW,
          x.address(),
          weight.address(),
          bytes / CHUNK_BYTES,
          Float.floatToIntBits(keep),
          y.address());
    } else {
      multiplyByCublas(x, weight, keep, y);
    }
  }

  /** cuBLAS is column-major, so this asks for the transpose of y. */
  private void multiplyByCublas(Tensor x, Tensor weight, float keep, Tensor y) {
    int outputs = (int) weight.size(0);
    int inputs = (int) weight.size(1);
    check(
        cublasGemmEx(
            cublas,
            CUBLAS_OP_T,
            CUBLAS_OP_N,
            outputs,
            (int) x.size(0),
            inputs,
            alpha,
            Cuda.pointer(weight),
            cudaType(weight),
            inputs,
            Cuda.pointer(x),
            cudaType(x),
            inputs,
            beta.put(keep),
            Cuda.pointer(y),
            cudaType(y),
            outputs,
            CUBLAS_COMPUTE_32F,
            CUBLAS_GEMM_DEFAULT));
  }

  @Override
  public void add(Tensor bias, Tensor y) {
    launchForEach("add", y, bias.address(), y.address(), y.size(1));
  }

  @Override
  public void normalise(Tensor x, Tensor gain, double epsilon, Tensor y) {
    long length = gain.elements();
    kernels.launch(
        "normalise",
        x.size(1) / length,
        x.size(0),
        Math.min(MAX_THREADS, (length + WARP - 1) / WARP * WARP),
        x.address(),
        x.strides()[0],
        gain.address(),
        length,
        Float.floatToIntBits((float) epsilon),
        y.address(),
        y.strides()[0]);
  }

  @Override
  public void gate(Tensor x, Tensor y) {
    launchForEach("gate", y, x.address(), y.address(), y.size(1));
  }

  @Override
  public void likeliest(Tensor logits, Tensor token) {
    kernels.launch(
        "likeliest", 1, 1, MAX_THREADS, logits.address(), logits.elements(), token.address());
  }

  /** Launches a kernel with a thread for each element of y. */
  private void launchForEach(String kernel, Tensor y, long... arguments) {
    kernels.launch(kernel, (y.size(1) + THREADS - 1) / THREADS, y.size(0), THREADS, arguments);
  }

  @Override
  public Runnable record(Runnable work) {
    Graph graph = new Graph(stream, work);
    graphs.add(graph);
    return graph;
  }

  @Override
  public void close() {
    stream.synchronize();
    graphs.forEach(Graph::close);
    check(cublasDestroy_v2(cublas));
    kernels.close();
  }

  @Override
  public String toString() {
    return Text.name(type) + " on " + stream.device();
  }

  private static int cudaType(Tensor tensor) {
    return tensor.type() == DataType.FP32 ? CUDA_R_32F : CUDA_R_16BF;
  }

  private static void check(int status) {
    if (status != CUBLAS_STATUS_SUCCESS) {
      throw new IllegalStateException("cuBLAS: " + cublasGetStatusString(status).getString());
    }
  }
}
