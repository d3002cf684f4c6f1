package org.flashattn.internal.safetensors;

import java.util.List;

/**
 * What a file's header says about one tensor.
 *
 * @param name the tensor's name
 * @param type the type of its elements, which are little-endian and in row-major order
 * @param shape the size of each axis
 * @param begin its first byte, counted from the end of the header
 * @param end the byte after its last
 */
public record StoredTensor(String name, ElementType type, List<Long> shape, long begin, long end) {
  /** Copies the shape. */
  public StoredTensor {
    shape = List.copyOf(shape);
  }
}
