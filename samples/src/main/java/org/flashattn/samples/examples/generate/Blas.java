package org.flashattn.samples.examples.generate;

import static org.bytedeco.openblas.global.openblas_nolapack.CblasNoTrans;
import static org.bytedeco.openblas.global.openblas_nolapack.CblasRowMajor;
import static org.bytedeco.openblas.global.openblas_nolapack.CblasTrans;
import static org.bytedeco.openblas.global.openblas_nolapack.cblas_sgemm;
import static org.bytedeco.openblas.global.openblas_nolapack.cblas_sgemv;

import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.openblas.global.openblas_nolapack;
import org.flashattn.Cpu;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/** Matrix products by OpenBLAS. Weights stay in tensors, so the heap's size does not bound them. */
final class Blas {
  /** On a busy machine, waiting for OpenBLAS's threads takes far longer than a small product. */
  private static final long MIN_THREADED_PRODUCTS = 1 << 22;

  private final DeviceStream cpu;
  private Tensor scratch;
  private int threads;

  Blas(DeviceStream cpu) {
    this.cpu = cpu;
    scratch = cpu.tensor(DataType.FP32, 0);
  }

  /** Returns x, which is [rows, inputs], times the transpose of weight, [outputs, inputs]. */
  float[] multiply(float[] x, Tensor weight) {
    int outputs = (int) weight.size(0);
    int inputs = (int) weight.size(1);
    int rows = x.length / inputs;
    long needed = x.length + (long) rows * outputs;
    if (scratch.elements() < needed) {
      scratch.close();
      scratch = cpu.tensor(DataType.FP32, needed);
    }
    Tensor result = scratch.slice(0, x.length, needed);
    FloatPointer in = new Borrowed(scratch.slice(0, 0, x.length).copyFrom(x));
    FloatPointer w = new Borrowed(weight);
    FloatPointer out = new Borrowed(result);
    boolean isSmall = rows * weight.elements() < MIN_THREADED_PRODUCTS;
    useThreads(isSmall ? 1 : Cpu.threads());
    if (rows == 1) {
      cblas_sgemv(CblasRowMajor, CblasNoTrans, outputs, inputs, 1, w, inputs, in, 1, 0, out, 1);
    } else {
      cblas_sgemm(
          CblasRowMajor,
          CblasNoTrans,
          CblasTrans,
          rows,
          outputs,
          inputs,
          1,
          in,
          inputs,
          w,
          inputs,
          0,
          out,
          outputs);
    }
    return result.toFloatArray();
  }

  /** The presets search for the library each time that the count is set, which is slow. */
  private void useThreads(int count) {
    if (count != threads) {
      openblas_nolapack.blas_set_num_threads(count);
      threads = count;
    }
  }

  private static final class Borrowed extends FloatPointer {
    Borrowed(Tensor tensor) {
      address = tensor.address();
    }
  }
}
