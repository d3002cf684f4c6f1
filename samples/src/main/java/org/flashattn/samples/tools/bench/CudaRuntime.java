package org.flashattn.samples.tools.bench;

import static org.bytedeco.cuda.global.cudart.cudaGetErrorString;
import static org.bytedeco.cuda.global.cudart.cudaMemGetInfo;
import static org.bytedeco.cuda.global.cudart.cudaSetDevice;
import static org.bytedeco.cuda.global.cudart.cudaSuccess;

import org.bytedeco.javacpp.SizeTPointer;
import org.flashattn.Device;

/** The CUDA runtime of the JavaCPP presets. The first call loads it. */
final class CudaRuntime {
  private CudaRuntime() {}

  /** Makes a GPU and its primary context, which the library also uses, current on this thread. */
  static void use(Device device) {
    check("cudaSetDevice", cudaSetDevice(device.index()));
  }

  static long freeBytes() {
    try (SizeTPointer free = new SizeTPointer(1);
        SizeTPointer total = new SizeTPointer(1)) {
      check("cudaMemGetInfo", cudaMemGetInfo(free, total));
      return free.get();
    }
  }

  static void check(String function, int status) {
    if (status != cudaSuccess) {
      throw new IllegalStateException(function + ": " + cudaGetErrorString(status).getString());
    }
  }
}
