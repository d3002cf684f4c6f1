package org.flashattn.samples.tools.replay;

import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import java.util.function.BiFunction;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.internal.safetensors.ElementType;
import org.flashattn.samples.tools.replay.Request.Input;

/** A file's optional tensors, each with the method that adds it to inputs of type {@code T}. */
final class Extras<T> {
  private record Extra<T>(Input input, BiFunction<T, Tensor, T> add) {}

  private final Request request;
  private final List<Extra<T>> present = new ArrayList<>();

  Extras(Request request) {
    this.request = request;
  }

  /** Returns the tensor, if the file has it. */
  Optional<Input> take(String name, List<ElementType> types, BiFunction<T, Tensor, T> add) {
    Optional<Input> taken = request.optionalTensor(name, types);
    taken.ifPresent(input -> present.add(new Extra<>(input, add)));
    return taken;
  }

  /** Loads the tensors, and returns the inputs with them. */
  T addTo(T inputs, DeviceStream stream) throws IOException {
    T all = inputs;
    for (Extra<T> extra : present) {
      all = extra.add().apply(all, extra.input().load(stream));
    }
    return all;
  }
}
