package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.nio.Buffer;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import java.util.concurrent.locks.ReentrantLock;
import java.util.function.Supplier;
import org.bytedeco.javacpp.Pointer;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_error;
import org.flashattn.peer.flashattn_stream;

/**
 * An ordered queue of work on one device, and the owner of the memory allocated through it.
 *
 * <p>On a GPU a call returns once its work is queued; on the CPU, once it is done. Threads may
 * share a stream, and then take turns. A call may use tensors of other streams of the same device,
 * but work on different streams has no order: {@linkplain #synchronize synchronize} the stream that
 * writes a tensor before another one reads it.
 *
 * <p>The stream's calls share one workspace, which grows to suit the largest. A graph that was
 * captured from the stream must therefore not run at the same time as the stream's other work, or
 * as another such graph. Launching it on this stream ensures that.
 *
 * <p>The stream holds on to each tensor that it makes, borrowed ones too, until one of the two is
 * closed. The garbage collector frees nothing, since a captured graph may still use the memory.
 */
public final class DeviceStream extends SegmentWrapper implements AutoCloseable {
  /** A function of the C ABI that takes a stream and returns a status. */
  interface Function {
    int call(flashattn_stream stream, flashattn_error error);
  }

  private final Device device;
  private final flashattn_stream peer;
  // Fair, or a thread that runs calls in a loop could keep close waiting for ever.
  private final ReentrantLock lock = new ReentrantLock(/* fair= */ true);

  // The lock guards these.
  private final flashattn_error error = Native.newError();
  private final Set<Storage> storages = new HashSet<>();
  private Storage sharedWorkspace;
  private Blanks blanks;
  private long allocatedBytes;
  private boolean closed;

  DeviceStream(Device device, flashattn_stream peer) {
    this.device = device;
    this.peer = peer;
  }

  /** {@return the device that runs this stream's work} */
  public Device device() {
    return device;
  }

  /** {@return the stream's {@code cudaStream_t} or {@code hipStream_t}; 0 on the CPU} */
  public long handle() {
    Pointer handle = exclusively(() -> FlashAttn.flashattn_stream_handle(peer));
    return handle == null ? 0 : handle.address();
  }

  /**
   * Allocates a packed, row-major tensor on this stream's device.
   *
   * @param type the type of the elements
   * @param shape up to 8 sizes, any of which may be 0
   * @return an uninitialised tensor, freed when it or this stream is closed
   * @throws DeviceOutOfMemoryException if the device has no room for it
   */
  public Tensor tensor(DataType type, long... shape) {
    Layout layout = Layout.packed(shape);
    return Tensor.owner(allocate(bytes(type, layout)), type, layout);
  }

  /**
   * {@return the same as {@link #tensor(DataType, long...)}} It is for languages that do not widen
   * an int, such as Kotlin.
   *
   * @param type as there
   * @param shape as there
   */
  public Tensor tensor(DataType type, int... shape) {
    return tensor(type, Layout.widen(shape));
  }

  /**
   * Borrows the memory between a buffer's position and its limit, without a copy.
   *
   * <p>The tensor is on the CPU whatever this stream's device, so on a GPU's stream it serves as
   * the source or the target of {@link Tensor#copyFrom(Tensor)}. A buffer over a {@code
   * MemorySegment} follows that one's arena: once it is closed, the tensor throws {@link
   * AlreadyClosedException}.
   *
   * @param buffer a direct, little-endian {@code ByteBuffer}, or a view of one that suits the type:
   *     {@code FloatBuffer}, {@code IntBuffer}, or {@code ShortBuffer} for the 16-bit types. A
   *     read-only one can only be an input
   * @param type the type of the elements
   * @param shape the sizes, which may leave part of the memory unused
   * @return a packed, row-major tensor
   */
  public Tensor wrap(Buffer buffer, DataType type, long... shape) {
    Region region = Region.of(buffer, requireNonNull(type, "type is null"));
    return borrow("buffer", region, type, Layout.packed(shape));
  }

  /**
   * {@return the same as {@link #wrap(Buffer, DataType, long...)}} It is for languages that do not
   * widen an int, such as Kotlin.
   *
   * @param buffer as there
   * @param type as there
   * @param shape as there
   */
  public Tensor wrap(Buffer buffer, DataType type, int... shape) {
    return wrap(buffer, type, Layout.widen(shape));
  }

  /**
   * Borrows the memory between a pointer's position and its limit, without a copy.
   *
   * <p>Once the pointer that owns the memory is closed, this one or one that it was derived from,
   * the tensor throws {@link AlreadyClosedException}. A close during a call takes effect when that
   * returns, which {@link Pointer#deallocate()} does not wait for.
   *
   * @param pointer memory on this stream's device, which must stay allocated until the work that
   *     uses it is done. On a GPU it may lack a limit, as one from {@code cudaMalloc} does
   * @param type the type of the elements
   * @param shape the sizes, which may leave part of the memory unused
   * @return a packed, row-major tensor
   */
  public Tensor wrap(Pointer pointer, DataType type, long... shape) {
    Layout layout = Layout.packed(shape);
    Region region = Region.of(pointer, device, bytes(type, layout));
    return borrow("pointer", reachable(region), type, layout);
  }

  /**
   * {@return the same as {@link #wrap(Pointer, DataType, long...)}} It is for languages that do not
   * widen an int, such as Kotlin.
   *
   * @param pointer as there
   * @param type as there
   * @param shape as there
   */
  public Tensor wrap(Pointer pointer, DataType type, int... shape) {
    return wrap(pointer, type, Layout.widen(shape));
  }

  /**
   * Borrows memory by its address, without a copy: that of another library's tensor, say.
   *
   * <p>A GPU's driver is asked whether the memory exists. On the CPU, the caller vouches for it.
   *
   * @param address memory on this stream's device, which must stay allocated until the work that
   *     uses it is done
   * @param bytes how many bytes from the address on may be touched
   * @param type the type of the elements
   * @param shape the sizes, which may leave part of the memory unused
   * @return a packed, row-major tensor
   */
  public Tensor wrap(long address, long bytes, DataType type, long... shape) {
    if (bytes < 0) {
      throw new IllegalArgumentException("bytes is " + bytes + "; expected 0 or more");
    }
    Region region = new Region(device, address, bytes, false, Loan.NONE);
    return borrow("the memory", reachable(region), type, Layout.packed(shape));
  }

  /**
   * {@return the same as {@link #wrap(long, long, DataType, long...)}} It is for languages that do
   * not widen an int, such as Kotlin.
   *
   * @param address as there
   * @param bytes as there
   * @param type as there
   * @param shape as there
   */
  public Tensor wrap(long address, long bytes, DataType type, int... shape) {
    return wrap(address, bytes, type, Layout.widen(shape));
  }

  @Override
  Tensor wrapSegment(Object segment, DataType type, long... shape) {
    return borrow("segment", Region.ofSegment(segment), type, Layout.packed(shape));
  }

  /** {@return the bytes allocated through this stream and not yet freed, workspaces included} */
  public long allocatedBytes() {
    lock.lock();
    try {
      return allocatedBytes;
    } finally {
      lock.unlock();
    }
  }

  /**
   * Waits for the queued work, then does what {@link #check} does.
   *
   * @throws BadDataException if a GPU's kernel has found any
   * @throws IllegalStateException while a graph is being captured
   */
  public void synchronize() {
    call(FlashAttn::flashattn_stream_synchronize);
  }

  /**
   * Reports, once, bad data that finished work on a GPU has found. It does not wait, and is for
   * callers who wait by other means, such as events. The stream stays usable.
   *
   * @throws BadDataException naming the tensor, if a kernel has found any
   */
  public void check() {
    call(FlashAttn::flashattn_stream_check);
  }

  /**
   * Waits for the queued work, then closes the stream with its tensors and prepared calls. Closing
   * twice does nothing.
   *
   * @throws BadDataException if a kernel has found any that is not yet reported; the stream is
   *     closed all the same, as it is after a {@link DeviceLostException}
   * @throws IllegalStateException while a graph is being captured; the stream then stays open
   */
  @Override
  public void close() {
    lock.lock();
    try {
      if (closed) {
        return;
      }
      // What has to be freed comes first, so that a refusal comes before anything is lost.
      List<Storage> all = new ArrayList<>(storages);
      all.sort(Comparator.comparing(storage -> !needsFree(storage.region())));
      all.forEach(Storage::retire);
      List<RuntimeException> failures = new ArrayList<>();
      try {
        all.forEach(storage -> free(storage, failures));
        settle(FlashAttn.flashattn_stream_destroy(peer, error), failures);
        closed = true;
        storages.clear();
      } finally {
        storages.forEach(Storage::reinstate);
      }
      throwFirst(failures);
    } finally {
      lock.unlock();
    }
  }

  /** {@return a description such as "stream on cuda:0"} */
  @Override
  public String toString() {
    return "stream on " + device;
  }

  /** Runs an action while the stream is open and no other thread uses it. */
  <T> T exclusively(Supplier<T> action) {
    lock.lock();
    try {
      requireOpen();
      return action.get();
    } finally {
      lock.unlock();
    }
  }

  /** Runs an action while no other thread uses the stream, which may be closed. */
  void runLocked(Runnable action) {
    lock.lock();
    try {
      action.run();
    } finally {
      lock.unlock();
    }
  }

  /** Calls a function while its operands' memory cannot be freed. Allocates nothing. */
  void call(Operands operands, Function function) {
    lock.lock();
    try {
      requireOpen();
      operands.pin();
      try {
        Native.check(function.call(peer, error), error);
      } finally {
        operands.unpin();
      }
    } finally {
      lock.unlock();
    }
  }

  private void call(Function function) {
    call(new Operands(), function);
  }

  private Storage allocate(long bytes) {
    return exclusively(
        () -> {
          Pointer memory = new Pointer();
          Native.check(FlashAttn.flashattn_allocate(peer, bytes, memory, error), error);
          allocatedBytes += bytes;
          return track(new Region(device, memory.address(), bytes, true, Loan.NONE));
        });
  }

  /**
   * The workspace of this stream's calls, to be asked for within {@link #exclusively}. An outgrown
   * one stays until the stream closes, since prepared calls and graphs may use it; doubling bounds
   * what that costs.
   */
  Storage sharedWorkspace(long bytes) {
    if (!storages.contains(sharedWorkspace)) {
      sharedWorkspace = allocate(bytes);
    } else if (sharedWorkspace.region().bytes() < bytes) {
      sharedWorkspace = allocate(Math.max(bytes, 2 * sharedWorkspace.region().bytes()));
    }
    return sharedWorkspace;
  }

  Blanks blanks() {
    return exclusively(
        () -> {
          if (blanks == null) {
            blanks = Allocations.allOrNone(this, Blanks::new);
          }
          return blanks;
        });
  }

  /** A storage of no bytes, for an object that has to close with the stream. */
  Storage newToken() {
    return exclusively(() -> track(new Region(device, 0, 0, false, Loan.NONE)));
  }

  /** Closes one of this stream's storages, if it is open. */
  void release(Storage storage) {
    lock.lock();
    try {
      if (!storages.contains(storage)) {
        return;
      }
      storage.retire();
      List<RuntimeException> failures = new ArrayList<>();
      try {
        free(storage, failures);
      } catch (IllegalStateException e) {
        storage.reinstate();
        throw e;
      }
      storages.remove(storage);
      throwFirst(failures);
    } finally {
      lock.unlock();
    }
  }

  private void free(Storage storage, List<RuntimeException> failures) {
    Region region = storage.region();
    if (needsFree(region)) {
      settle(FlashAttn.flashattn_free(peer, Native.pointer(region.address()), error), failures);
      allocatedBytes -= region.bytes();
      storages.remove(storage);
    }
  }

  private static boolean needsFree(Region region) {
    return region.owned() && region.bytes() > 0;
  }

  /** Throws if the object still exists. Other failures are final, and must not stop the closing. */
  private void settle(int status, List<RuntimeException> failures) {
    if (status == FlashAttn.FLASHATTN_INVALID_STATE) {
      throw Native.exception(status, error);
    } else if (status != FlashAttn.FLASHATTN_OK) {
      failures.add(Native.exception(status, error));
    }
  }

  private static void throwFirst(List<RuntimeException> failures) {
    if (!failures.isEmpty()) {
      failures.subList(1, failures.size()).forEach(failures.get(0)::addSuppressed);
      throw failures.get(0);
    }
  }

  private Region reachable(Region region) {
    Pointer start = Native.pointer(region.address());
    call((stream, cause) -> FlashAttn.flashattn_check_memory(stream, start, region.bytes(), cause));
    return region;
  }

  private Tensor borrow(String name, Region region, DataType type, Layout layout) {
    long needed = bytes(type, layout);
    region.loan().requireOpen(name);
    if (region.bytes() < needed) {
      throw new IllegalArgumentException(
          "%s has %s bytes; expected at least %s, for %s%s"
              .formatted(name, region.bytes(), needed, type, layout));
    }
    return Tensor.owner(exclusively(() -> track(region)), type, layout);
  }

  private Storage track(Region region) {
    Storage storage = new Storage(this, region);
    storages.add(storage);
    return storage;
  }

  private static long bytes(DataType type, Layout layout) {
    return requireNonNull(type, "type is null").bytes(layout.elements());
  }

  /** The caller holds the lock. */
  void requireOpen() {
    if (closed) {
      throw new AlreadyClosedException("the stream is closed");
    }
  }
}
