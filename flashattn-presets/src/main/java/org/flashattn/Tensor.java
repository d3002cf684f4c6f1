package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.nio.ByteBuffer;

/**
 * A strided view of memory that it owns or borrows. A {@link DeviceStream} makes one.
 *
 * <p>The type, shape and strides never change. {@link #slice} and its like return views, which
 * share the memory and are usable until the tensor that the stream made is closed. An axis may be
 * negative, to count from the end.
 *
 * <p>Copies run on the stream that made the tensor, in order with its other work. Those that end on
 * the CPU wait for that work, and do what {@link DeviceStream#check} does; with a {@linkplain
 * DeviceStream#pinnedTensor(DataType, long...) pinned tensor}, reading it does. Arrays and buffers
 * hold elements in row-major order; copy a tensor that is too large for one in slices.
 */
public final class Tensor implements AutoCloseable {
  static final int MAX_ARRAY_LENGTH = Integer.MAX_VALUE - 8;

  private enum Kind {
    OWNER,
    VIEW,
    READ_ONLY_VIEW
  }

  private final Storage storage;
  private final DataType type;
  private final Layout layout;
  private final Kind kind;

  private Tensor(Storage storage, DataType type, Layout layout, Kind kind) {
    this.storage = storage;
    this.type = type;
    this.layout = layout;
    this.kind = kind;
  }

  static Tensor owner(Storage storage, DataType type, Layout layout) {
    return new Tensor(storage, type, layout, Kind.OWNER);
  }

  /** {@return the type of the elements} */
  public DataType type() {
    return type;
  }

  /** {@return the device that holds the elements} */
  public Device device() {
    return storage.region().device();
  }

  /** {@return the number of axes} */
  public int rank() {
    return layout.rank();
  }

  /** {@return the size of each axis, in a new array} */
  public long[] shape() {
    return layout.shape();
  }

  /**
   * {@return the size of one axis}
   *
   * @param axis the axis; -1 is the last
   */
  public long size(int axis) {
    return layout.size(axis);
  }

  /** {@return how many elements apart neighbours lie on each axis, in a new array} */
  public long[] strides() {
    return layout.strides();
  }

  /** {@return the product of the sizes} */
  public long elements() {
    return layout.elements();
  }

  /**
   * {@return the first element's address on its device, valid until the tensor is closed} Any
   * stream may use it. So on a GPU this may wait for the work on the memory's earlier tensor, and
   * closing the tensor then waits for the device. For a pinned tensor it waits for queued copies.
   */
  public long address() {
    requireOpen();
    if (storage.block() != null) {
      storage.block().expose();
    }
    return start();
  }

  /**
   * {@return a view of a range of one axis}
   *
   * @param axis the axis to narrow
   * @param from the first index
   * @param to the index after the last
   */
  public Tensor slice(int axis, long from, long to) {
    return view(layout.slice(axis, from, to));
  }

  /**
   * {@return the same as {@link #slice(int, long, long)}} It is for languages that do not widen an
   * int, such as Kotlin.
   *
   * @param axis as there
   * @param from as there
   * @param to as there
   */
  public Tensor slice(int axis, int from, int to) {
    return slice(axis, (long) from, (long) to);
  }

  /**
   * {@return a view of one index of an axis, without that axis}
   *
   * @param axis the axis to drop
   * @param index the index to keep
   */
  public Tensor select(int axis, long index) {
    return view(layout.select(axis, index));
  }

  /**
   * {@return the same as {@link #select(int, long)}} It is for languages that do not widen an int,
   * such as Kotlin.
   *
   * @param axis as there
   * @param index as there
   */
  public Tensor select(int axis, int index) {
    return select(axis, (long) index);
  }

  /**
   * {@return a view with two axes exchanged} {@code transpose(1, 2)} makes a heads-first tensor fit
   * for {@link Attention}.
   *
   * @param a one axis
   * @param b the other
   */
  public Tensor transpose(int a, int b) {
    return view(layout.transpose(a, b));
  }

  /**
   * {@return a view of the same elements, in the same row-major order, with another shape}
   *
   * @param shape the new sizes, of which one may be -1 for whatever the others leave
   * @throws IllegalArgumentException if that would take a copy, as merging transposed axes does
   */
  public Tensor reshape(long... shape) {
    return view(layout.reshape(shape));
  }

  /**
   * {@return the same as {@link #reshape(long...)}} It is for languages that do not widen an int,
   * such as Kotlin.
   *
   * @param shape as there
   */
  public Tensor reshape(int... shape) {
    return reshape(Layout.widen(shape));
  }

  /**
   * {@return a view that repeats elements, for use as an input}
   *
   * @param shape the new sizes; axes of size 1 may grow, and axes may be added in front
   */
  public Tensor broadcast(long... shape) {
    return view(layout.broadcast(shape));
  }

  /**
   * {@return the same as {@link #broadcast(long...)}} It is for languages that do not widen an int,
   * such as Kotlin.
   *
   * @param shape as there
   */
  public Tensor broadcast(int... shape) {
    return broadcast(Layout.widen(shape));
  }

  /**
   * {@return a view with any shape and strides, which starts at this tensor's first element} It
   * must stay within the memory that was allocated or borrowed.
   *
   * @param shape the sizes
   * @param strides one for each axis, in elements, and not negative
   */
  public Tensor strided(long[] shape, long[] strides) {
    Layout strided = layout.strided(shape, strides);
    long room = storage.region().bytes() - type.bytes(layout.offset());
    long needed = type.bytes(strided.span());
    if (needed > room) {
      throw new IllegalArgumentException(
          "shape %s and its strides span %s bytes; expected at most the %s that the memory has left"
              .formatted(strided, needed, room));
    }
    return view(strided);
  }

  /**
   * Fills an FP32, FP16 or BF16 tensor, rounding to nearest.
   *
   * @param values one for each element
   * @return this tensor
   */
  public Tensor copyFrom(float[] values) {
    requireLength(requireNonNull(values, "values is null").length);
    return copyFrom(values, 0, values.length);
  }

  /**
   * Fills an FP32, FP16 or BF16 tensor from part of an array.
   *
   * @param values the array
   * @param offset the index of the first element's value
   * @param length the number of elements; {@link #slice} the tensor to fill less of it
   * @return this tensor
   */
  public Tensor copyFrom(float[] values, int offset, int length) {
    requirePart(requireNonNull(values, "values is null").length, offset, length);
    HeapCopies.write(
        this, DataType.FP32, (to, at, n) -> to.asFloatBuffer().put(values, offset + at, n));
    return this;
  }

  /**
   * Fills an {@link DataType#INT32} tensor.
   *
   * @param values one for each element
   * @return this tensor
   */
  public Tensor copyFrom(int[] values) {
    requireLength(requireNonNull(values, "values is null").length);
    return copyFrom(values, 0, values.length);
  }

  /**
   * Fills an {@link DataType#INT32} tensor from part of an array.
   *
   * @param values the array
   * @param offset the index of the first element's value
   * @param length the number of elements; {@link #slice} the tensor to fill less of it
   * @return this tensor
   */
  public Tensor copyFrom(int[] values, int offset, int length) {
    requirePart(requireNonNull(values, "values is null").length, offset, length);
    HeapCopies.write(
        this, DataType.INT32, (to, at, n) -> to.asIntBuffer().put(values, offset + at, n));
    return this;
  }

  /**
   * Fills a {@link DataType#BOOL} tensor.
   *
   * @param values one for each element
   * @return this tensor
   */
  public Tensor copyFrom(boolean[] values) {
    requireLength(requireNonNull(values, "values is null").length);
    HeapCopies.write(
        this,
        DataType.BOOL,
        (to, at, n) -> {
          for (int i = 0; i < n; i++) {
            to.put(i, (byte) (values[at + i] ? 1 : 0));
          }
        });
    return this;
  }

  /**
   * Fills the tensor with elements of its own type, bit for bit.
   *
   * @param buffer a little-endian buffer, direct or not, with exactly the elements between its
   *     position and its limit. The position does not move
   * @return this tensor
   */
  public Tensor copyFrom(ByteBuffer buffer) {
    ByteBuffer raw = rawElements(buffer);
    HeapCopies.write(this, type, (to, at, n) -> to.put(0, raw, bytes(at), bytes(n)));
    return this;
  }

  /**
   * Fills the tensor from another, rounding to nearest among FP32, FP16 and BF16. The other types
   * are copied only to their own.
   *
   * <p>A copy from a GPU to the CPU runs on the source's stream, and any other on this tensor's.
   * One between two GPUs is in order with the work of both tensors' streams, and does not wait.
   *
   * @param source a tensor of the same shape; both are on GPUs of one kind, or one is on the CPU
   * @return this tensor
   */
  public Tensor copyFrom(Tensor source) {
    Copies.copy(this, requireNonNull(source, "source is null"));
    return this;
  }

  /**
   * Adds another tensor to this one, in fp32 and on this one's stream, as when gradients are
   * summed.
   *
   * @param term of the same shape and on the same device. Both are FP32, FP16 or BF16
   * @return this tensor
   */
  public Tensor add(Tensor term) {
    Copies.add(this, requireNonNull(term, "term is null"));
    return this;
  }

  /** {@return the elements of an FP32, FP16 or BF16 tensor} */
  public float[] toFloatArray() {
    float[] values = new float[arrayLength()];
    copyTo(values, 0, values.length);
    return values;
  }

  /** {@return the elements of an {@link DataType#INT32} tensor} */
  public int[] toIntArray() {
    int[] values = new int[arrayLength()];
    copyTo(values, 0, values.length);
    return values;
  }

  /** {@return the elements of a {@link DataType#BOOL} tensor} */
  public boolean[] toBooleanArray() {
    boolean[] values = new boolean[arrayLength()];
    HeapCopies.read(
        this,
        DataType.BOOL,
        (from, at, n) -> {
          for (int i = 0; i < n; i++) {
            values[at + i] = from.get(i) != 0;
          }
        });
    return values;
  }

  /**
   * Copies the elements of an FP32, FP16 or BF16 tensor to part of an array.
   *
   * @param values the array, whose other entries stay as they are
   * @param offset the index that takes the first element
   * @param length the number of elements; {@link #slice} the tensor to copy less of it
   */
  public void copyTo(float[] values, int offset, int length) {
    requirePart(requireNonNull(values, "values is null").length, offset, length);
    HeapCopies.read(
        this, DataType.FP32, (from, at, n) -> from.asFloatBuffer().get(values, offset + at, n));
  }

  /**
   * Copies the elements of an {@link DataType#INT32} tensor to part of an array.
   *
   * @param values the array, whose other entries stay as they are
   * @param offset the index that takes the first element
   * @param length the number of elements; {@link #slice} the tensor to copy less of it
   */
  public void copyTo(int[] values, int offset, int length) {
    requirePart(requireNonNull(values, "values is null").length, offset, length);
    HeapCopies.read(
        this, DataType.INT32, (from, at, n) -> from.asIntBuffer().get(values, offset + at, n));
  }

  /**
   * Copies the elements out, bit for bit.
   *
   * @param buffer a writable little-endian buffer, direct or not, with room for exactly the
   *     elements between its position and its limit. The position does not move
   */
  public void copyTo(ByteBuffer buffer) {
    ByteBuffer raw = rawElements(buffer);
    if (raw.isReadOnly()) {
      throw new IllegalArgumentException("buffer is read-only; expected a writable one");
    }
    HeapCopies.read(this, type, (from, at, n) -> raw.put(bytes(at), from, 0, bytes(n)));
  }

  /**
   * Gives the memory to the {@linkplain Device#pooledBytes pool}, or lets go of borrowed memory.
   * Queued work that uses it is safe, and is not waited for unless the memory goes back to the
   * driver. From then on this tensor, its views and the prepared calls that use them throw {@link
   * AlreadyClosedException}. Closing a view, or closing twice, does nothing.
   *
   * @throws IllegalStateException while a graph is being captured; the tensor then stays open
   */
  @Override
  public void close() {
    if (kind == Kind.OWNER) {
      storage.close();
    }
  }

  /** {@return a description such as "BF16[1, 4096, 32, 128] on cuda:0"} */
  @Override
  public String toString() {
    return type.toString() + layout + " on " + device();
  }

  Storage storage() {
    return storage;
  }

  /** The first element's address, for the library's own use. */
  long start() {
    return storage.region().address() + type.bytes(layout.offset());
  }

  Layout layout() {
    return layout;
  }

  /** A view that, like the views made from it, serves only as an input. */
  Tensor readOnly() {
    return new Tensor(storage, type, layout, Kind.READ_ONLY_VIEW);
  }

  /** A packed view of the same bytes, for a tensor that is itself all of its memory. */
  Tensor reinterpret(DataType other, long... shape) {
    return new Tensor(storage, other, Layout.packed(shape), Kind.VIEW);
  }

  /** The message calls this tensor by the given name. */
  void requireWritable(String name) {
    if (storage.region().loan().isReadOnly()) {
      throw new IllegalArgumentException(
          name + " borrows a read-only buffer or segment; expected writable memory");
    }
    if (kind == Kind.READ_ONLY_VIEW) {
      throw new IllegalArgumentException(name + " is a read-only view; expected writable memory");
    }
  }

  void requireOpen() {
    storage.requireOpen("the tensor");
  }

  private Tensor view(Layout viewed) {
    requireOpen();
    return new Tensor(storage, type, viewed, kind == Kind.OWNER ? Kind.VIEW : kind);
  }

  private void requireLength(int length) {
    if (length != elements()) {
      throw new IllegalArgumentException(
          "values has %s elements; expected %s, for %s".formatted(length, elements(), this));
    }
  }

  private void requirePart(int arrayLength, int offset, int length) {
    if (length != elements()) {
      throw new IllegalArgumentException(
          "length is %s; expected %s, for %s".formatted(length, elements(), this));
    }
    if (offset < 0 || offset > arrayLength - length) {
      throw new IllegalArgumentException(
          "offset is %s and length is %s; expected a part of the %s values"
              .formatted(offset, length, arrayLength));
    }
  }

  private int arrayLength() {
    if (elements() > MAX_ARRAY_LENGTH) {
      throw new IllegalStateException(
          this + " has more elements than an array can hold; copy it in slices");
    }
    return (int) elements();
  }

  private ByteBuffer rawElements(ByteBuffer buffer) {
    Region.requireLittleEndian(requireNonNull(buffer, "buffer is null").order());
    ByteBuffer raw = buffer.slice();
    if (raw.remaining() != type.bytes(elements())) {
      throw new IllegalArgumentException(
          "buffer has %s bytes remaining; expected %s, for %s"
              .formatted(raw.remaining(), type.bytes(elements()), this));
    }
    return raw;
  }

  private int bytes(int elements) {
    return (int) type.bytes(elements);
  }
}
