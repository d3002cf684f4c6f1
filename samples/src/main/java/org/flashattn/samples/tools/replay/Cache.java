package org.flashattn.samples.tools.replay;

import static org.flashattn.samples.tools.replay.Request.CACHED;
import static org.flashattn.samples.tools.replay.Request.FP32;

import java.io.IOException;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.stream.Stream;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Quantization;
import org.flashattn.Tensor;
import org.flashattn.samples.tools.replay.Request.Input;

/**
 * A file's keys and values, which may be quantised.
 *
 * @param values nothing in a latent cache
 * @param valuesFromKeys in a latent cache, how many of a key's channels are its value
 */
record Cache(Part keys, Optional<Part> values, int valuesFromKeys) {
  private static final Map<String, DataType> FORMATS =
      Map.of("uint4", DataType.UINT4X2, "mla656", DataType.MLA656);

  /** The keys or the values, with their scales and zero points. */
  record Part(Input data, Optional<Input> scale, Optional<Input> zero) {
    private static Part of(Request request, String name, Optional<DataType> packed) {
      return new Part(
          request.tensor(name, CACHED).withBytesAs(packed),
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

    private long channels() {
      List<Long> shape = data.stored().shape();
      return shape.get(shape.size() - 1)
          * (data.packed().equals(Optional.of(DataType.UINT4X2)) ? 2 : 1);
    }

    private Tensor unitScale(DeviceStream stream) {
      long[] shape = new long[data.stored().shape().size()];
      Arrays.fill(shape, 1);
      return stream.tensor(DataType.FP32, shape).copyFrom(new float[] {1});
    }
  }

  static Cache of(Request request) {
    Optional<String> format = request.choice("cache", FORMATS.keySet());
    Optional<DataType> packed = format.map(FORMATS::get);
    Optional<Integer> valuesFromKeys = request.smallInteger("v_from_k");
    Part keys = Part.of(request, "k", packed);
    // With v_from_k nobody asks for v and its scales, which are therefore refused.
    Optional<Part> values =
        valuesFromKeys.isPresent() ? Optional.empty() : Optional.of(Part.of(request, "v", packed));
    List<Input> data = Stream.concat(Stream.of(keys), values.stream()).map(Part::data).toList();
    if (format.isPresent() && data.stream().allMatch(input -> input.packed().isEmpty())) {
      throw new IllegalArgumentException(
          "option 'cache' is '%s', but the cache holds %s; expected U8"
              .formatted(format.get(), data.stream().map(input -> input.stored().type()).toList()));
    }
    return new Cache(keys, values, valuesFromKeys.orElse(0));
  }

  /** Loads the values' scales and zero points, if there are any. */
  Optional<Quantization> loadValueQuantization(DeviceStream stream) throws IOException {
    return values.isPresent() ? values.get().loadQuantization(stream) : Optional.empty();
  }

  /** Returns Dv, for a cache whose shapes are valid. */
  long valueSize() {
    return values.map(Part::channels).orElse((long) valuesFromKeys);
  }
}
