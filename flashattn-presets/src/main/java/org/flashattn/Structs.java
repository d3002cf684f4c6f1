package org.flashattn;

import java.lang.ref.Cleaner;
import java.lang.ref.Reference;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.atomic.AtomicReferenceArray;
import java.util.function.Function;
import org.bytedeco.javacpp.Loader;
import org.bytedeco.javacpp.Pointer;
import org.flashattn.peer.flashattn_tensor;

/**
 * Places zeroed C structs in native memory, which lives as long as this object is reachable.
 *
 * <p>A peer's own constructor will not do: the caller's PointerScope would free what it allocates,
 * and JavaCPP's memory limits force collections and may throw. So does the JVM's limit on {@code
 * ByteBuffer.allocateDirect}, which containers set low.
 */
final class Structs {
  private static final int SHEET_BYTES = 2048;
  // Structs start at multiples of this.
  private static final int GRAIN = 32;
  private static final byte[] ZEROS = new byte[SHEET_BYTES];
  private static final Cleaner CLEANER = Cleaner.create();
  // Threads seldom share an entry. A ThreadLocal would give each virtual thread memory of its own.
  private static final AtomicReferenceArray<Structs> SPARES = new AtomicReferenceArray<>(64);

  private static final ClassValue<Integer> SIZES =
      new ClassValue<>() {
        @Override
        protected Integer computeValue(Class<?> type) {
          return Loader.sizeof(type.asSubclass(Pointer.class));
        }
      };

  /**
   * {@code peers} has the objects made for earlier structs, by offset, for later calls to reuse.
   */
  @SuppressWarnings("ArrayRecordComponent") // The array is meant to be written to.
  private record Sheet(ByteBuffer bytes, long address, Pointer[] peers) {}

  private final List<Sheet> sheets = new ArrayList<>();
  // The sheet that is being filled, its index, and where its room starts.
  private Sheet sheet;
  private int index = -1;
  private int used = SHEET_BYTES;

  private Structs() {}

  static Structs take() {
    Structs spare = SPARES.getAndSet(spareIndex(), null);
    return spare == null ? new Structs() : spare;
  }

  /** Lets a later call have the memory. Without this, the garbage collector frees it. */
  void recycle() {
    index = -1;
    used = SHEET_BYTES;
    SPARES.set(spareIndex(), this);
  }

  /** Keeps the structs' memory up to this point of the caller. */
  @SuppressWarnings("ReachabilityFenceUsage") // Its callers run in finally blocks.
  void keepAlive() {
    Reference.reachabilityFence(this);
  }

  <T extends Pointer> T create(Class<T> type, Function<Pointer, T> cast) {
    return peerAt(reserve(SIZES.get(type)), type, cast);
  }

  /** Writes a descriptor directly, since each of its peer's setters would be a JNI call. */
  flashattn_tensor describe(Region region, Device device, DataType type, Layout layout) {
    int at = reserve(TensorFields.BYTES);
    long start = type.bytes(layout.offset());
    ByteBuffer bytes =
        sheet
            .bytes()
            .putLong(at + TensorFields.DATA, region.address() + start)
            .putLong(at + TensorFields.CAPACITY, region.bytes() - start)
            .putInt(at + TensorFields.DEVICE_TYPE, device.backend().deviceType())
            .putInt(at + TensorFields.DEVICE_ID, device.index())
            .putShort(at + TensorFields.TYPE_CODE, (short) type.code())
            .putShort(at + TensorFields.TYPE_BITS, (short) type.channelBits())
            .putInt(at + TensorFields.RANK, layout.rank());
    for (int axis = 0; axis < layout.rank(); axis++) {
      bytes.putLong(at + TensorFields.SHAPE + axis * Long.BYTES, layout.size(axis));
      bytes.putLong(at + TensorFields.STRIDES + axis * Long.BYTES, layout.stride(axis));
    }
    return peerAt(at, flashattn_tensor.class, flashattn_tensor::new);
  }

  private <T extends Pointer> T peerAt(int at, Class<T> type, Function<Pointer, T> cast) {
    int entry = at / GRAIN;
    if (!type.isInstance(sheet.peers()[entry])) {
      sheet.peers()[entry] = cast.apply(Native.pointer(sheet.address() + at));
    }
    return type.cast(sheet.peers()[entry]);
  }

  private int reserve(int size) {
    int bytes = (size + GRAIN - 1) & -GRAIN;
    if (used + bytes > SHEET_BYTES) {
      if (++index == sheets.size()) {
        sheets.add(newSheet());
      }
      sheet = sheets.get(index);
      used = 0;
    }
    sheet.bytes().put(used, ZEROS, 0, bytes);
    used += bytes;
    return used - bytes;
  }

  private Sheet newSheet() {
    Pointer memory = Native.malloc(SHEET_BYTES);
    CLEANER.register(this, () -> Pointer.free(memory));
    ByteBuffer bytes = memory.asByteBuffer().order(ByteOrder.nativeOrder());
    return new Sheet(bytes, memory.address(), new Pointer[SHEET_BYTES / GRAIN]);
  }

  private static int spareIndex() {
    return System.identityHashCode(Thread.currentThread()) % SPARES.length();
  }

  /** Where the compiler has put the members of a flashattn_tensor. */
  private static final class TensorFields {
    static final int BYTES = SIZES.get(flashattn_tensor.class);
    static final int DATA = offset("data");
    static final int CAPACITY = offset("capacity");
    static final int DEVICE_TYPE = offset("device_type");
    static final int DEVICE_ID = offset("device_id");
    static final int TYPE_CODE = offset("type_code");
    static final int TYPE_BITS = offset("type_bits");
    static final int RANK = offset("rank");
    static final int SHAPE = offset("shape");
    static final int STRIDES = offset("strides");

    private static int offset(String member) {
      return Loader.offsetof(flashattn_tensor.class, member);
    }
  }
}
