package org.flashattn;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;

import java.util.List;

/** What the tests expect of the choice of kernels. */
final class Plans {
  private Plans() {}

  /** Tensors whose type, head size or alignment no tuned GPU kernel takes. */
  static List<Tensor> unfitForTunedKernels(DeviceStream stream) {
    return List.of(
        stream.tensor(FP32, 2, 100, 4, 64),
        stream.tensor(BF16, 2, 100, 4, 63),
        stream.tensor(FP16, 2, 100, 4, 100),
        stream.tensor(BF16, 2, 100, 4, 264),
        stream.tensor(BF16, 2, 100, 4, 68).slice(3, 0, 64),
        stream.tensor(BF16, 2, 100, 4, 72).slice(3, 1, 65),
        stream.tensor(BF16, 2, 100, 4, 72).slice(3, 4, 68),
        stream.tensor(BF16, 2, 100, 4, 64, 2).select(4, 0));
  }

  /** What a back end's tuned kernels multiply with. */
  static String instruction(Device device) {
    return switch (device.backend()) {
      case SM90 -> "wgmma";
      case ROCM -> "mfma";
      default -> "mma.sync";
    };
  }
}
