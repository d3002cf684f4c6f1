package org.flashattn.samples.examples.generate;

import static org.bytedeco.openblas.global.openblas_nolapack.CblasNoTrans;
import static org.bytedeco.openblas.global.openblas_nolapack.CblasRowMajor;
import static org.bytedeco.openblas.global.openblas_nolapack.CblasTrans;
import static org.bytedeco.openblas.global.openblas_nolapack.cblas_sgemm;
import static org.bytedeco.openblas.global.openblas_nolapack.cblas_sgemv;

import org.bytedeco.javacpp.FloatPointer;
import org.bytedeco.openblas.global.openblas_nolapack;
import org.flashattn.Cpu;
import org.flashattn.Tensor;

/** Matrix products by OpenBLAS. Weights stay in tensors, so the heap's size does not bound them. */
final class Blas {
  /** On a busy machine, waiting for OpenBLAS's threads takes far longer than a small product. */
  private static final long MIN_THREADED_PRODUCTS = 1 << 22;

  private int threads;

  /** As {@link Arithmetic#multiply}. */
  void multiply(Tensor x, Tensor weight, float keep, Tensor y) {
    int outputs = (int) weight.size(0);
    int inputs = (int) weight.size(1);
    int rows = (int) x.size(0);
    FloatPointer in = new Borrowed(x);
    FloatPointer w = new Borrowed(weight);
    FloatPointer out = new Borrowed(y);
    boolean isSmall = rows * weight.elements() < MIN_THREADED_PRODUCTS;
    useThreads(isSmall ? 1 : Cpu.threads());
    if (rows == 1) {
      cblas_sgemv(CblasRowMajor, CblasNoTrans, outputs, inputs, 1, w, inputs, in, 1, keep, out, 1);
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
          keep,
          out,
          outputs);
    }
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
