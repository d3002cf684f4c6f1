package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.util.Arrays;
import java.util.stream.IntStream;
import org.flashattn.peer.FlashAttn;

/** Where a tensor's elements lie in its storage. Immutable. Everything counts elements. */
final class Layout {
  /** Bounds element counts and spans, so that they fit a long even when counted in bits. */
  private static final long MAX_ELEMENTS = 1L << FlashAttn.FLASHATTN_MAX_ELEMENTS_LOG2;

  private final long offset;
  private final long[] shape;
  private final long[] strides;

  private Layout(long offset, long[] shape, long[] strides) {
    this.offset = offset;
    this.shape = shape;
    this.strides = strides;
  }

  /** Row-major, without gaps. */
  static Layout packed(long... shape) {
    long[] sizes = checkedShape(shape);
    long[] strides = new long[sizes.length];
    long stride = 1;
    for (int axis = sizes.length - 1; axis >= 0; axis--) {
      strides[axis] = stride;
      stride *= Math.max(sizes[axis], 1);
    }
    return new Layout(0, sizes, strides);
  }

  static long[] widen(int[] shape) {
    long[] sizes = new long[requireNonNull(shape, "shape is null").length];
    Arrays.setAll(sizes, axis -> shape[axis]);
    return sizes;
  }

  private static long[] checkedShape(long[] shape) {
    long[] sizes = requireNonNull(shape, "shape is null").clone();
    if (sizes.length > FlashAttn.FLASHATTN_MAX_RANK) {
      throw bad("shape", sizes, "at most " + FlashAttn.FLASHATTN_MAX_RANK + " axes");
    }
    long room = MAX_ELEMENTS;
    for (long size : sizes) {
      if (size < 0) {
        throw bad("shape", sizes, "no negative size");
      }
      room /= Math.max(size, 1);
    }
    if (room == 0) {
      throw bad("shape", sizes, "at most 2^56 elements");
    }
    return sizes;
  }

  private static IllegalArgumentException bad(String name, long[] values, String expected) {
    return new IllegalArgumentException(
        name + " is " + Arrays.toString(values) + "; expected " + expected);
  }

  long offset() {
    return offset;
  }

  int rank() {
    return shape.length;
  }

  long[] shape() {
    return shape.clone();
  }

  long[] strides() {
    return strides.clone();
  }

  long size(int axis) {
    return shape[resolve(axis)];
  }

  long stride(int axis) {
    return strides[resolve(axis)];
  }

  long elements() {
    long elements = 1;
    for (long size : shape) {
      elements *= size;
    }
    return elements;
  }

  /** Whether the elements lie in row-major order, without gaps. */
  boolean isPacked() {
    long stride = 1;
    for (int axis = rank() - 1; axis >= 0; axis--) {
      if (shape[axis] > 1 && strides[axis] != stride) {
        return false;
      }
      stride *= shape[axis];
    }
    return true;
  }

  /** The distance from the first element to just past the last; 0 if there is none. */
  long span() {
    if (elements() == 0) {
      return 0;
    }
    long span = 1;
    for (int axis = 0; axis < rank(); axis++) {
      long steps = shape[axis] - 1;
      if (steps > 0 && strides[axis] > (MAX_ELEMENTS - span) / steps) {
        throw bad("strides", strides, "shape " + this + " to span at most 2^56 elements");
      }
      span += steps * strides[axis];
    }
    return span;
  }

  Layout slice(int axis, long from, long to) {
    int at = resolve(axis);
    if (from < 0 || from > to || to > shape[at]) {
      throw new IllegalArgumentException(
          "the range is [%s, %s); expected one within axis %s of shape %s"
              .formatted(from, to, axis, this));
    }
    long[] sizes = shape();
    sizes[at] = to - from;
    // An empty view stays where it is, since its start might lie beyond the storage.
    boolean empty = from == to || elements() == 0;
    return new Layout(empty ? offset : offset + from * strides[at], sizes, strides);
  }

  Layout select(int axis, long index) {
    int at = resolve(axis);
    if (index < 0 || index >= shape[at]) {
      throw new IllegalArgumentException(
          "index is %s; expected one within axis %s of shape %s".formatted(index, axis, this));
    }
    return new Layout(slice(at, index, index + 1).offset, without(shape, at), without(strides, at));
  }

  Layout transpose(int a, int b) {
    int first = resolve(a);
    int second = resolve(b);
    return new Layout(offset, swapped(shape, first, second), swapped(strides, first, second));
  }

  Layout reshape(long[] newShape) {
    Layout target = packed(inferred(newShape));
    if (target.elements() != elements()) {
      throw bad("shape", target.shape, elements() + " elements, as in " + this);
    }
    if (elements() == 0) {
      return new Layout(offset, target.shape, target.strides);
    }
    // From the last axis on, cut each new axis from a run of evenly spaced elements.
    long[] steps = new long[target.rank()];
    int source = rank() - 1;
    long runLength = 1;
    long runStride = 1;
    for (int axis = target.rank() - 1; axis >= 0; axis--) {
      long size = target.shape[axis];
      for (; runLength % size != 0; source--) {
        if (runLength == 1) {
          runStride = strides[source];
        } else if (shape[source] > 1 && strides[source] != runLength * runStride) {
          throw bad(
              "shape",
              target.shape,
              "one that shape %s with strides %s can take without a copy"
                  .formatted(this, Arrays.toString(strides)));
        }
        runLength *= shape[source];
      }
      steps[axis] = runStride;
      runLength /= size;
      runStride *= size;
    }
    return new Layout(offset, target.shape, steps);
  }

  /** Replaces a size of -1 by the one that keeps the number of elements. */
  private long[] inferred(long[] newShape) {
    long[] sizes = requireNonNull(newShape, "shape is null").clone();
    int[] open = IntStream.range(0, sizes.length).filter(axis -> sizes[axis] == -1).toArray();
    if (open.length > 1) {
      throw bad("shape", newShape, "at most one size of -1");
    }
    if (open.length == 1) {
      sizes[open[0]] = 1;
      long others = packed(sizes).elements();
      if (others == 0 || elements() % others != 0) {
        throw bad(
            "shape",
            newShape,
            "other sizes that divide the %s elements of %s".formatted(elements(), this));
      }
      sizes[open[0]] = elements() / others;
    }
    return sizes;
  }

  Layout broadcast(long[] newShape) {
    long[] sizes = checkedShape(newShape);
    long[] steps = new long[sizes.length];
    int added = sizes.length - rank();
    for (int axis = 0; axis < rank(); axis++) {
      if (added >= 0 && sizes[added + axis] == shape[axis]) {
        steps[added + axis] = strides[axis];
      } else if (added < 0 || shape[axis] != 1) {
        throw bad("shape", sizes, "one that ends in " + this + ", where only a 1 may change");
      }
    }
    return new Layout(offset, sizes, steps);
  }

  Layout strided(long[] newShape, long[] newStrides) {
    long[] sizes = checkedShape(newShape);
    long[] steps = requireNonNull(newStrides, "strides is null").clone();
    if (steps.length != sizes.length || Arrays.stream(steps).anyMatch(step -> step < 0)) {
      throw bad("strides", steps, sizes.length + " numbers, none of them negative");
    }
    return new Layout(offset, sizes, steps);
  }

  private int resolve(int axis) {
    if (axis < -rank() || axis >= rank()) {
      throw new IllegalArgumentException("axis is " + axis + "; expected one of shape " + this);
    }
    return axis < 0 ? axis + rank() : axis;
  }

  private static long[] without(long[] values, int at) {
    long[] rest = Arrays.copyOf(values, values.length - 1);
    System.arraycopy(values, at + 1, rest, at, rest.length - at);
    return rest;
  }

  private static long[] swapped(long[] values, int a, int b) {
    long[] result = values.clone();
    result[a] = values[b];
    result[b] = values[a];
    return result;
  }

  /** The shape. */
  @Override
  public String toString() {
    return Arrays.toString(shape);
  }
}
