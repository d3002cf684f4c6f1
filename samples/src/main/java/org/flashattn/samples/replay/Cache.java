package org.flashattn.samples.replay;

import static org.flashattn.samples.replay.Request.CACHED;
import static org.flashattn.samples.replay.Request.FP32;

import java.io.IOException;
import java.util.Arrays;
import java.util.List;
import java.util.Optional;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Quantization;
import org.flashattn.Tensor;
import org.flashattn.samples.replay.Request.Input;
import org.flashattn.samples.safetensors.ElementType;

/** A file's keys and values, which may be quantised. */
record Cache(Part keys, Part values) {
  /** The keys or the values, with their scales and zero points. */
  record Part(Input data, Optional<Input> scale, Optional<Input> zero) {
    private static Part of(Request request, String name, boolean nibbles) {
      Input data = request.tensor(name, CACHED);
      return new Part(
          nibbles && data.stored().type() == ElementType.U8 ? data.asNibbles() : data,
          request.optionalTensor(name + "_scale", FP32),
          request.optionalTensor(name + "_zero", FP32));
    }

    /** Loads the scales and zero points, if there are any. */
    Optional<Quantization> loadQuantization(DeviceStream stream) throws IOException {
      if (scale.isEmpty() && zero.isEmpty()) {
        return Optional.empty();
      }
      Tensor scales = scale.isPresent() ? scale.get().load(stream) : unitScale(stream);
      return Optional.of(
          zero.isPresent()
              ? Quantization.of(scales, zero.get().load(stream))
              : Quantization.of(scales));
    }

    private Tensor unitScale(DeviceStream stream) {
      long[] shape = new long[data.stored().shape().size()];
      Arrays.fill(shape, 1);
      return stream.tensor(DataType.FP32, shape).copyFrom(new float[] {1});
    }
  }

  static Cache of(Request request) {
    boolean nibbles = request.choice("cache", List.of("uint4")).isPresent();
    Part keys = Part.of(request, "k", nibbles);
    Part values = Part.of(request, "v", nibbles);
    if (nibbles && !keys.data.nibbles() && !values.data.nibbles()) {
      throw new IllegalArgumentException(
          "option 'cache' is 'uint4', but k and v have types %s and %s; expected U8"
              .formatted(keys.data.stored().type(), values.data.stored().type()));
    }
    return new Cache(keys, values);
  }
}
