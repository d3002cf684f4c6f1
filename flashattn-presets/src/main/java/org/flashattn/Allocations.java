package org.flashattn;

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

  /** A tensor on the host that suits the stream's copies. */
  Tensor pinned(DataType type, long... shape) {
    return adopt(stream.pinnedTensor(type, shape));
  }

  /** A tensor with some numbers, whose upload does not wait for the device. */
  Tensor uploaded(int... values) {
    try (Tensor staged = stream.pinnedTensor(DataType.INT32, values.length)) {
      return tensor(DataType.INT32, values.length).copyFrom(staged.copyFrom(values));
    }
  }

  /** Fills a tensor with zeros, where a call may leave some of it unwritten. */
  Tensor cleared(Tensor tensor) {
    stream.runLocked(() -> stream.refuseDuringCapture("copy to or from the CPU"));
    try (Tensor zero = uploaded(0)) {
      return tensor.copyFrom(zero.reinterpret(tensor.type(), 1).broadcast(tensor.shape()));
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
        stream.release(tensor.storage(), /* evenIfCaptured= */ true);
      } catch (RuntimeException e) {
        cause.addSuppressed(e);
      }
    }
  }
}
