package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.nio.Buffer;
import java.util.HashSet;
import java.util.Set;
import java.util.concurrent.locks.ReentrantLock;
import java.util.function.Supplier;
import org.bytedeco.javacpp.Pointer;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_error;
import org.flashattn.peer.flashattn_event;
import org.flashattn.peer.flashattn_stream;

/**
 * An ordered queue of work on one device, and the owner of the memory allocated through it.
 *
 * <p>On a GPU a call returns once its work is queued; on the CPU, once it is done. Threads may
 * share a stream, and then take turns. A call may use tensors of other streams of the same device,
 * but work on different streams has no order: let the one that reads a tensor {@linkplain #waitFor
 * wait for} the one that writes it.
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

  private final MemoryPool pool;
  // Keeps the peer from being destroyed while another stream's thread records an event on it.
  private final Object recording = new Object();

  // The lock guards these, and the writing of the volatile ones.
  private final Structs structs = Structs.take();
  private final flashattn_error error = structs.create(flashattn_error.class, flashattn_error::new);
  private final Set<Storage> storages = new HashSet<>();
  private final long[] graphNumber = {0};
  private CapturedGraph lastGraph;
  private Storage sharedWorkspace;
  private Blanks blanks;
  private long allocatedBytes;
  // Only a caller who has the handle can capture a graph.
  private boolean capturable;
  // Counts the closing of tensors, and how many of those came before the last synchronize.
  private long clock;
  private volatile long finishedAt;
  private volatile boolean closed;

  DeviceStream(Device device, flashattn_stream peer, boolean borrowed) {
    this.device = device;
    this.peer = peer;
    pool = MemoryPool.of(device);
    capturable = borrowed && !device.isCpu();
  }

  /** {@return the device that runs this stream's work} */
  public Device device() {
    return device;
  }

  /** {@return the stream's {@code cudaStream_t} or {@code hipStream_t}; 0 on the CPU} */
  public long handle() {
    Pointer handle =
        exclusively(
            () -> {
              capturable = !device.isCpu();
              return FlashAttn.flashattn_stream_handle(peer);
            });
    return handle == null ? 0 : handle.address();
  }

  /**
   * Allocates a packed, row-major tensor on this stream's device. It takes the memory of a closed
   * one if that fits, and then neither waits nor calls the driver.
   *
   * @param type the type of the elements
   * @param shape up to 8 sizes, any of which may be 0
   * @return an uninitialised tensor, freed when it or this stream is closed
   * @throws DeviceOutOfMemoryException if the device has no room for it
   */
  public Tensor tensor(DataType type, long... shape) {
    return tensorIn(pool, type, shape);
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
   * Allocates a packed, row-major tensor in pinned host memory. It is on the CPU, but {@link
   * Tensor#copyFrom(Tensor)} between it and a GPU of this stream's kind only queues the copy.
   * Whatever uses the tensor next waits for that copy, and not for the work behind it.
   *
   * @param type the type of the elements
   * @param shape up to 8 sizes, any of which may be 0
   * @return an uninitialised tensor, freed when it or this stream is closed; on the CPU's stream an
   *     ordinary one
   * @throws DeviceOutOfMemoryException if so much memory cannot be pinned
   */
  public Tensor pinnedTensor(DataType type, long... shape) {
    return tensorIn(MemoryPool.onHostFor(device), type, shape);
  }

  /**
   * {@return the same as {@link #pinnedTensor(DataType, long...)}} It is for languages that do not
   * widen an int, such as Kotlin.
   *
   * @param type as there
   * @param shape as there
   */
  public Tensor pinnedTensor(DataType type, int... shape) {
    return pinnedTensor(type, Layout.widen(shape));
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
    Region region = new Region(device, address, bytes, Loan.NONE);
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

  /**
   * {@return the bytes of the open tensors allocated through this stream, and of its workspaces}
   */
  public long allocatedBytes() {
    lock.lock();
    try {
      return allocatedBytes;
    } finally {
      unlock();
    }
  }

  /**
   * Waits for the queued work, then does what {@link #check} does.
   *
   * @throws BadDataException if a GPU's kernel has found any
   * @throws IllegalStateException while a graph is being captured
   */
  public void synchronize() {
    runLocked(
        () -> {
          call(FlashAttn::flashattn_stream_synchronize);
          finishedAt = clock;
        });
  }

  /**
   * Makes this stream's later work wait for all that another has queued so far. Between GPUs of one
   * kind the caller does not wait. Bad data is still reported by the stream that finds it.
   *
   * @param other a stream of any device
   * @throws IllegalStateException while a graph is being captured from either
   */
  public void waitFor(DeviceStream other) {
    requireNonNull(other, "other is null").requireOpen();
    try (Event event = other.record()) {
      event.orderBefore(this);
    }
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
      refuseDuringCapture("close");
      storages.forEach(Storage::retire);
      int status;
      synchronized (recording) {
        status = FlashAttn.flashattn_stream_destroy(peer, error);
        closed = status != FlashAttn.FLASHATTN_INVALID_STATE;
      }
      Cleanup cleanup = new Cleanup();
      cleanup.attempt(() -> Native.check(status, error));
      if (closed) {
        storages.forEach(storage -> cleanup.attempt(() -> free(storage)));
        storages.clear();
        cleanup.attempt(() -> pool.forget(this));
      } else {
        storages.forEach(Storage::reinstate);
      }
      cleanup.finish();
    } finally {
      unlock();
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
      unlock();
    }
  }

  /** Runs an action while no other thread uses the stream, which may be closed. */
  void runLocked(Runnable action) {
    lock.lock();
    try {
      action.run();
    } finally {
      unlock();
    }
  }

  /** Calls a function while its operands' memory cannot be freed. Allocates nothing. */
  void call(Operands operands, Function function) {
    lock.lock();
    try {
      requireOpen();
      operands.pin();
      try {
        operands.admit(this, capturedGraph());
        Native.check(function.call(peer, error), error);
      } finally {
        operands.unpin();
      }
    } finally {
      unlock();
    }
  }

  void call(Function function) {
    runLocked(
        () -> {
          requireOpen();
          Native.check(function.call(peer, error), error);
        });
  }

  /** Does what {@link #check} does, unless the stream is closed or another thread is using it. */
  void checkUnlessBusy() {
    if (lock.tryLock()) {
      try {
        if (!closed) {
          check();
        }
      } finally {
        unlock();
      }
    }
  }

  /**
   * The end of the work queued so far. It needs no lock, so a thread may hold another stream's.
   *
   * @throws IllegalStateException while a graph is being captured
   */
  Event record() {
    flashattn_event event = new flashattn_event();
    synchronized (recording) {
      if (!closed) {
        Native.call(cause -> FlashAttn.flashattn_event_record(peer, event, cause));
      }
    }
    return new Event(event);
  }

  /**
   * The caller holds the lock. A driver that cannot tell is left for the action to report, so that
   * a lost GPU's streams and tensors can still be closed.
   */
  void refuseDuringCapture(String action) {
    if (capturable
        && !closed
        && FlashAttn.flashattn_stream_capture(peer, graphNumber, error) == FlashAttn.FLASHATTN_OK
        && graphNumber[0] != 0) {
      throw new IllegalStateException(
          "cannot " + action + " while the stream is captured into a graph");
    }
  }

  /** Null if there is none. Allocates only for a new one. */
  private CapturedGraph capturedGraph() {
    if (!capturable) {
      return null;
    }
    Native.check(FlashAttn.flashattn_stream_capture(peer, graphNumber, error), error);
    if (graphNumber[0] == 0) {
      return null;
    }
    if (lastGraph == null || lastGraph.number() != graphNumber[0]) {
      lastGraph = new CapturedGraph(this, graphNumber[0]);
    }
    return lastGraph;
  }

  /** A time after all of the work queued so far. The caller holds the lock. */
  long tick() {
    return ++clock;
  }

  /** Whether the work before a {@link #tick} is known to be done. */
  boolean hasFinished(long time) {
    return time <= finishedAt;
  }

  boolean isClosed() {
    return closed;
  }

  MemoryPool pool() {
    return pool;
  }

  Tensor tensorIn(MemoryPool source, DataType type, long... shape) {
    Layout layout = Layout.packed(shape);
    return Tensor.owner(allocate(source, bytes(type, layout)), type, layout);
  }

  private Storage allocate(MemoryPool source, long bytes) {
    return exclusively(
        () -> {
          Block block = bytes == 0 ? null : source.take(this, bytes);
          allocatedBytes += bytes;
          long address = block == null ? 0 : block.address;
          return track(new Region(source.place(), address, bytes, Loan.NONE), block);
        });
  }

  /**
   * The workspace of this stream's calls, to be asked for under the lock. An outgrown one stays
   * until the stream closes, since prepared calls and graphs may use it; doubling bounds what that
   * costs.
   */
  Storage sharedWorkspace(long bytes) {
    if (sharedWorkspace == null) {
      sharedWorkspace = allocate(pool, bytes);
    } else if (sharedWorkspace.region().bytes() < bytes) {
      sharedWorkspace = allocate(pool, Math.max(bytes, 2 * sharedWorkspace.region().bytes()));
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
    return exclusively(() -> track(new Region(device, 0, 0, Loan.NONE), /* block= */ null));
  }

  /** Closes one of this stream's storages, if it is open. */
  void release(Storage storage, boolean evenIfCaptured) {
    lock.lock();
    try {
      if (!storages.contains(storage)) {
        return;
      }
      if (storage.block() != null && !evenIfCaptured) {
        refuseDuringCapture("free memory");
      }
      storage.retire();
      storages.remove(storage);
      free(storage);
    } finally {
      unlock();
    }
  }

  private void unlock() {
    lock.unlock();
    structs.keepAlive();
  }

  private void free(Storage storage) {
    Block block = storage.block();
    if (block != null) {
      allocatedBytes -= storage.region().bytes();
      block.pool.give(block);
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
    return Tensor.owner(exclusively(() -> track(region, /* block= */ null)), type, layout);
  }

  private Storage track(Region region, Block block) {
    Storage storage = new Storage(this, region, block);
    storages.add(storage);
    return storage;
  }

  private static long bytes(DataType type, Layout layout) {
    return requireNonNull(type, "type is null").bytes(layout.elements());
  }

  void requireOpen() {
    if (closed) {
      throw new AlreadyClosedException("the stream is closed");
    }
  }
}
