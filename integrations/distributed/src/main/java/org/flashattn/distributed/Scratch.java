package org.flashattn.distributed;

import static java.util.Objects.requireNonNull;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Function;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/** The tensors that one call allocates. Only the results outlast it, and only if it succeeds. */
final class Scratch implements AutoCloseable {
  private final DeviceStream stream;
  private final List<Tensor> tensors = new ArrayList<>();
  private final List<Tensor> results = new ArrayList<>();

  private Scratch(DeviceStream stream) {
    this.stream = requireNonNull(stream, "stream is null");
  }

  static <T> T with(DeviceStream stream, Function<Scratch, T> call) {
    try (Scratch scratch = new Scratch(stream)) {
      T value = call.apply(scratch);
      scratch.results.clear();
      return value;
    }
  }

  DeviceStream stream() {
    return stream;
  }

  Tensor tensor(DataType type, long... shape) {
    return allocate(tensors, type, shape);
  }

  Tensor result(DataType type, long... shape) {
    return allocate(results, type, shape);
  }

  /** A tensor like another, but for its number of tokens. */
  Tensor like(Tensor other, long tokens) {
    return tensor(other.type(), Span.shapeWith(tokens, other));
  }

  Tensor resultLike(Tensor other) {
    return result(other.type(), other.shape());
  }

  private Tensor allocate(List<Tensor> list, DataType type, long... shape) {
    Tensor tensor = stream.tensor(type, shape);
    list.add(tensor);
    return tensor;
  }

  @Override
  public void close() {
    tensors.forEach(Tensor::close);
    results.forEach(Tensor::close);
  }
}
