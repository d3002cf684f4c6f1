package org.flashattn;

import java.util.List;
import java.util.Optional;
import org.flashattn.peer.FlashAttn;

/** A set of kernels for one kind of hardware. The CPU's is built in; each other has its own jar. */
public enum Backend {
  /** SIMD kernels for the host's processor. See {@link Cpu}. */
  CPU(FlashAttn.FLASHATTN_BACKEND_CPU, FlashAttn.FLASHATTN_DEVICE_CPU),
  /** Kernels for NVIDIA Hopper GPUs, such as the H100. */
  SM90(FlashAttn.FLASHATTN_BACKEND_SM90, FlashAttn.FLASHATTN_DEVICE_CUDA),
  /**
   * Kernels for NVIDIA GPUs of compute capability 8.0 or later, such as the A100 and the RTX 30 and
   * 40 series. A GPU that {@link #SM90} serves takes these only through {@link Device#withBackend}.
   */
  SM80(FlashAttn.FLASHATTN_BACKEND_SM80, FlashAttn.FLASHATTN_DEVICE_CUDA),
  /**
   * Kernels for AMD Instinct GPUs of the MI200, MI300 and MI350 series, with HIP 6 or 7. They have
   * been tested on an emulator, and not on such a GPU.
   */
  ROCM(FlashAttn.FLASHATTN_BACKEND_ROCM, FlashAttn.FLASHATTN_DEVICE_ROCM);

  private final int code;
  private final int deviceType;

  Backend(int code, int deviceType) {
    this.code = code;
    this.deviceType = deviceType;
  }

  /** {@return the devices that this back end can run on, by index; none if it is unavailable} */
  public List<Device> devices() {
    return Discovery.of(this).devices();
  }

  /**
   * {@return why this back end has no device, or nothing if it has one} Its jar or the driver may
   * be missing, the driver too old, or the GPU of another kind.
   */
  public Optional<String> unavailableReason() {
    return Discovery.of(this).unavailableReason();
  }

  int code() {
    return code;
  }

  int deviceType() {
    return deviceType;
  }
}
