package org.flashattn.samples.tools.bench;

import static org.bytedeco.cuda.global.cudart.CUDA_SUCCESS;
import static org.bytedeco.cuda.global.cudart.cuLaunchKernel;
import static org.bytedeco.cuda.global.cudart.cuModuleGetFunction;
import static org.bytedeco.cuda.global.cudart.cuModuleLoadData;
import static org.bytedeco.cuda.global.cudart.cuModuleUnload;

import org.bytedeco.cuda.cudart.CUfunc_st;
import org.bytedeco.cuda.cudart.CUmod_st;
import org.bytedeco.cuda.cudart.CUstream_st;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.PointerPointer;
import org.flashattn.DeviceStream;
import org.flashattn.cuda.Cuda;

/** A kernel that does nothing, launched through the driver: the least that Java can pay for one. */
final class EmptyKernel implements AutoCloseable {
  private static final String PTX =
      """
      .version 7.0
      .target sm_80
      .address_size 64
      .visible .entry nothing() {
        ret;
      }
      """;

  private final DeviceStream owner;
  private final CUstream_st stream;
  private final CUmod_st module = new CUmod_st();
  private final CUfunc_st function = new CUfunc_st();

  EmptyKernel(DeviceStream owner) {
    this.owner = owner;
    this.stream = Cuda.stream(owner);
    CudaRuntime.use(owner.device());
    try (BytePointer text = new BytePointer(PTX)) {
      check("cuModuleLoadData", cuModuleLoadData(module, text));
    }
    check("cuModuleGetFunction", cuModuleGetFunction(function, module, "nothing"));
  }

  void launch() {
    PointerPointer<?> none = null;
    check("cuLaunchKernel", cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, none, none));
  }

  private static void check(String function, int status) {
    if (status != CUDA_SUCCESS) {
      throw new IllegalStateException(function + " failed with CUDA driver error " + status);
    }
  }

  @Override
  public void close() {
    owner.synchronize();
    check("cuModuleUnload", cuModuleUnload(module));
  }
}
