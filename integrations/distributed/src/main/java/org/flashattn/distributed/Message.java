package org.flashattn.distributed;

import static java.util.Objects.requireNonNull;

import org.flashattn.Tensor;

/**
 * A tensor that a {@link Transport} sends or receives.
 *
 * @param peer the rank at the other end
 * @param tensor packed and row-major, on this rank's device; it may be empty
 */
public record Message(int peer, Tensor tensor) {
  /**
   * Checks that the tensor is packed.
   *
   * @param peer the rank at the other end
   * @param tensor what to send, or where to receive
   */
  public Message {
    long[] strides = requireNonNull(tensor, "tensor is null").strides();
    long packed = 1;
    for (int axis = strides.length - 1; axis >= 0 && tensor.elements() > 0; axis--) {
      if (tensor.size(axis) > 1 && strides[axis] != packed) {
        throw new IllegalArgumentException(
            "tensor " + tensor + " is strided; expected a packed, row-major one");
      }
      packed *= tensor.size(axis);
    }
  }

  /** {@return the size of the tensor in bytes} */
  public long bytes() {
    return tensor.elements() * tensor.type().bits() / Byte.SIZE;
  }
}
