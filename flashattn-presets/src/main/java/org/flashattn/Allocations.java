package org.flashattn;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.List;
import java.util.function.Function;

/** Tensors that are allocated together: all of them, or none. */
final class Allocations {
  private final DeviceStream stream;
  private final List<Tensor> tensors = new ArrayList<>();

  private Allocations(DeviceStream stream) {
    this.stream = stream;
  }

  /** Runs an action that allocates, and frees what it has allocated if it throws. */
  static <T> T allOrNone(DeviceStream stream, Function<Allocations, T> action) {
    Allocations allocations = new Allocations(stream);
    try {
      return action.apply(allocations);
    } catch (RuntimeException | Error e) {
      allocations.discard(e);
      throw e;
    }
  }

  Tensor tensor(DataType type, long... shape) {
    return adopt(stream.tensor(type, shape));
  }

  /** Takes charge of a tensor that has just been allocated. */
  Tensor adopt(Tensor tensor) {
    tensors.add(tensor);
    return tensor;
  }

  /**
   * Fills a new tensor with zeros, where a call may leave some of it unwritten. Waits for the
   * device.
   */
  Tensor cleared(Tensor tensor) {
    try (Tensor zero = stream.tensor(tensor.type(), 1)) {
      zero.copyFrom(ByteBuffer.allocate((int) zero.type().bytes(1)).order(ByteOrder.LITTLE_ENDIAN));
      return tensor.copyFrom(zero.broadcast(tensor.shape()));
    }
  }

  /** A packed tensor with the type and the shape of another. */
  Tensor like(Tensor other) {
    return tensor(other.type(), other.shape());
  }

  /** Frees the tensors. During graph capture the first one refuses, and all stay open. */
  void close() {
    tensors.forEach(Tensor::close);
  }

  private void discard(Throwable cause) {
    for (Tensor tensor : tensors) {
      try {
        tensor.close();
      } catch (RuntimeException e) {
        cause.addSuppressed(e);
      }
    }
  }
}
