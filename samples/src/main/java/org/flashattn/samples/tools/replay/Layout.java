package org.flashattn.samples.tools.replay;

import java.io.IOException;
import java.util.List;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.samples.tools.replay.Request.Input;

/** Whether a file has tokens before heads, as the library does, or heads first, as PyTorch does. */
record Layout(boolean headsFirst) {
  static Layout of(Request request) {
    return new Layout(request.choice("layout", List.of("bshd", "bhsd")).orElse("").equals("bhsd"));
  }

  /** Loads a tensor and views it in the library's order. */
  Tensor load(Input input, DeviceStream stream) throws IOException {
    return load(input, stream, List.of("batch", "heads", "tokens", "head size"));
  }

  /** As {@link #load}, for a tensor with one number for each query and head. */
  Tensor loadStatistic(Input input, DeviceStream stream) throws IOException {
    return load(input, stream, List.of("batch", "heads", "tokens"));
  }

  private Tensor load(Input input, DeviceStream stream, List<String> axes) throws IOException {
    if (headsFirst && input.stored().shape().size() != axes.size()) {
      throw new IllegalArgumentException(
          "tensor '%s' has shape %s; with layout bhsd, expected %s"
              .formatted(input.stored().name(), input.stored().shape(), axes));
    }
    return swap(input.load(stream));
  }

  /** Views a tensor in the other side's order. */
  Tensor swap(Tensor tensor) {
    return headsFirst ? tensor.transpose(1, 2) : tensor;
  }
}
