package org.flashattn.distributed;

import org.bytedeco.cuda.global.cudart;
import org.bytedeco.cuda.global.nccl;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Loader;

/** Turns the failures of NCCL and the CUDA runtime into exceptions. */
final class Nccl {
  private Nccl() {}

  /** Comes before any use of the libraries, so that their absence is reported as such. */
  static void load() {
    try {
      Loader.load(cudart.class);
      Loader.load(nccl.class);
    } catch (LinkageError e) {
      throw new IllegalStateException(
          "cannot load NCCL; expected Linux, a driver, and libnccl.so.2 and libcudart.so.13 on the library path: "
              + e,
          e);
    }
  }

  /** Returns whether the call is finished, and not in progress. */
  static boolean check(int result, String action) {
    if (result != nccl.ncclSuccess && result != nccl.ncclInProgress) {
      throw new IllegalStateException(
          "NCCL failed at %s: %s. %s"
              .formatted(
                  action, text(nccl.ncclGetErrorString(result)), text(nccl.ncclGetLastError(null)))
              .strip());
    }
    return result == nccl.ncclSuccess;
  }

  static void checkCuda(int result, String action) {
    if (result != cudart.cudaSuccess) {
      throw new IllegalStateException(
          "CUDA failed at %s: %s".formatted(action, text(cudart.cudaGetErrorString(result))));
    }
  }

  private static String text(BytePointer string) {
    return string == null ? "" : string.getString();
  }
}
