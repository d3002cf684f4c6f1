package org.flashattn;

import java.nio.charset.StandardCharsets;
import java.util.function.ToIntFunction;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Loader;
import org.bytedeco.javacpp.Pointer;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_error;

/** Loads the native library, and translates its statuses, strings and addresses. */
final class Native {
  private static volatile boolean loaded;
  // Kept, since a class that has failed to load once no longer tells why.
  private static String failure;

  private Native() {}

  /** Must come before any use of a peer class. */
  static void load() {
    if (!loaded) {
      loadOnce();
    }
  }

  private static synchronized void loadOnce() {
    if (loaded) {
      return;
    }
    if (failure != null) {
      throw new IllegalStateException(failure);
    }
    try {
      Loader.load(FlashAttn.class);
      Cpu.setUp();
      loaded = true;
    } catch (LinkageError | RuntimeException e) {
      failure = LoadFailure.explain(e);
      throw new IllegalStateException(failure, e);
    }
  }

  /** Calls a function that needs no stream, and throws if it fails. */
  static void call(ToIntFunction<flashattn_error> function) {
    load();
    Structs structs = Structs.take();
    try {
      flashattn_error error = structs.create(flashattn_error.class, flashattn_error::new);
      check(function.applyAsInt(error), error);
    } finally {
      structs.recycle();
    }
  }

  static void check(int status, flashattn_error error) {
    if (status != FlashAttn.FLASHATTN_OK) {
      throw exception(status, error);
    }
  }

  static RuntimeException exception(int status, flashattn_error error) {
    String message = string(error.message());
    return switch (status) {
      case FlashAttn.FLASHATTN_INVALID_ARGUMENT -> new IllegalArgumentException(message);
      case FlashAttn.FLASHATTN_INVALID_DATA -> new BadDataException(message);
      case FlashAttn.FLASHATTN_DEVICE_LOST -> new DeviceLostException(message);
      case FlashAttn.FLASHATTN_OUT_OF_MEMORY -> new DeviceOutOfMemoryException(message);
      default -> new IllegalStateException(message);
    };
  }

  static String string(BytePointer text) {
    return new String(text.getStringBytes(), StandardCharsets.UTF_8);
  }

  /** Memory for {@link Pointer#free}, which counts against no limit and joins no scope. */
  static Pointer malloc(long bytes) {
    Pointer memory = Pointer.malloc(bytes);
    if (memory == null) {
      throw new DeviceOutOfMemoryException("cannot allocate " + bytes + " bytes on the CPU");
    }
    return memory.capacity(bytes).limit(bytes);
  }

  /** A pointer that owns nothing. */
  static Pointer pointer(long address) {
    return new Address(address);
  }

  private static final class Address extends Pointer {
    Address(long address) {
      this.address = address;
    }
  }
}
