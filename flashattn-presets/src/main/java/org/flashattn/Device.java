package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import java.util.StringJoiner;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_stream;

/**
 * The CPU or one GPU, with the back end that runs on it. Immutable.
 *
 * <p>If the native library cannot be loaded, the static methods throw an {@link
 * IllegalStateException} that says what to add or set.
 */
public final class Device {
  private static final Pattern GPU = Pattern.compile("(cuda|rocm):([0-9]{1,9})");

  // The fastest first. A later one's plug-in is not opened while an earlier one serves.
  private static final List<Backend> CUDA_BACKENDS = List.of(Backend.SM90, Backend.SM80);
  private static final List<Backend> GPU_BACKENDS =
      List.of(Backend.SM90, Backend.SM80, Backend.ROCM);

  private final Backend backend;
  private final int index;
  private final String name;
  private final long memory;

  Device(Backend backend, int index, String name, long memory) {
    this.backend = backend;
    this.index = index;
    this.name = name;
    this.memory = memory;
  }

  /** {@return the first GPU of SM90, SM80 or ROCM, in this order, or else the CPU} */
  public static Device best() {
    for (Backend backend : GPU_BACKENDS) {
      List<Device> devices = backend.devices();
      if (!devices.isEmpty()) {
        return devices.get(0);
      }
    }
    return cpu();
  }

  /** {@return the CPU} It does not touch any GPU driver. */
  public static Device cpu() {
    return find("cpu", 0, List.of(Backend.CPU));
  }

  /**
   * {@return an NVIDIA GPU, under the fastest back end that can run on it}
   *
   * @param index the GPU's number, as CUDA counts
   * @throws IllegalStateException with the reason, if the GPU cannot be used
   */
  public static Device cuda(int index) {
    return find("cuda:" + index, index, CUDA_BACKENDS);
  }

  /**
   * {@return an AMD GPU}
   *
   * @param index the GPU's number, as HIP counts
   * @throws IllegalStateException with the reason, if the GPU cannot be used
   */
  public static Device rocm(int index) {
    return find("rocm:" + index, index, List.of(Backend.ROCM));
  }

  /**
   * {@return the device with a given name}
   *
   * @param name {@code best}, {@code cpu}, or {@code cuda:N} or {@code rocm:N} for NVIDIA's or
   *     AMD's GPU number N
   * @throws IllegalStateException with the reason, if the device cannot be used
   */
  public static Device of(String name) {
    Matcher gpu = GPU.matcher(requireNonNull(name, "name is null"));
    if (gpu.matches()) {
      int index = Integer.parseInt(gpu.group(2));
      return gpu.group(1).equals("cuda") ? cuda(index) : rocm(index);
    }
    return switch (name) {
      case "best" -> best();
      case "cpu" -> cpu();
      default ->
          throw new IllegalArgumentException(
              "device is \"" + name + "\"; expected best, cpu, cuda:N or rocm:N");
    };
  }

  /**
   * {@return every usable device, the CPU first} A GPU comes once for each back end that can run on
   * it.
   */
  public static List<Device> all() {
    List<Device> all = new ArrayList<>();
    for (Backend backend : Backend.values()) {
      all.addAll(backend.devices());
    }
    return List.copyOf(all);
  }

  private static Device find(String name, int index, List<Backend> candidates) {
    if (index < 0) {
      throw new IllegalArgumentException("index is " + index + "; expected 0 or more");
    }
    StringJoiner reasons = new StringJoiner("; ", name + " is unavailable. ", "");
    for (Backend backend : candidates) {
      Discovery found = Discovery.of(backend);
      Optional<Device> device = found.device(index);
      if (device.isPresent()) {
        return device.get();
      }
      reasons.add(backend + ": " + found.refusal(index));
    }
    throw new IllegalStateException(reasons.toString());
  }

  /**
   * {@return the same hardware under a back end chosen by hand}
   *
   * @param backend a back end for this kind of device
   * @throws IllegalStateException with the reason, if the back end cannot run here
   */
  public Device withBackend(Backend backend) {
    if (requireNonNull(backend, "backend is null").deviceType() != this.backend.deviceType()) {
      throw new IllegalArgumentException(
          "backend is " + backend + "; expected one for " + this + ", such as " + this.backend);
    }
    return find(toString(), index, List.of(backend));
  }

  /** {@return the back end whose kernels this device's streams run} */
  public Backend backend() {
    return backend;
  }

  /** {@return the device's number among those of its kind; 0 for the CPU} */
  public int index() {
    return index;
  }

  /** {@return the hardware's name, such as "NVIDIA H100 80GB HBM3"} */
  public String name() {
    return name;
  }

  /** {@return the GPU's memory in bytes; 0 for the CPU} */
  public long memoryBytes() {
    return memory;
  }

  /** {@return whether this is the CPU} */
  public boolean isCpu() {
    return backend == Backend.CPU;
  }

  /** {@return a new stream, which the caller must close} */
  public DeviceStream newStream() {
    return new DeviceStream(this, newPeer(), /* borrowed= */ false);
  }

  flashattn_stream newPeer() {
    flashattn_stream peer = new flashattn_stream();
    Native.call(error -> FlashAttn.flashattn_stream_create(backend.code(), index, peer, error));
    return peer;
  }

  /**
   * {@return a stream that queues its work on one of the caller's} Closing it leaves the caller's
   * stream open.
   *
   * @param nativeHandle a {@code cudaStream_t} or {@code hipStream_t} of this GPU, which must
   *     outlive the result; 0 for the default stream
   */
  public DeviceStream wrapStream(long nativeHandle) {
    flashattn_stream peer = new flashattn_stream();
    Native.call(
        error ->
            FlashAttn.flashattn_stream_wrap(
                backend.code(), index, Native.pointer(nativeHandle), peer, error));
    return new DeviceStream(this, peer, /* borrowed= */ true);
  }

  /**
   * {@return the bytes of closed tensors that are kept for new ones, or for graphs that use them}
   * For a GPU that includes pinned host memory.
   */
  public long pooledBytes() {
    return MemoryPool.allOf(this).stream().mapToLong(MemoryPool::keptBytes).sum();
  }

  /**
   * Gives the {@linkplain #pooledBytes pooled memory} back to the driver, for other libraries to
   * use, and may wait for the device. What a graph may still use stays.
   */
  public void trimPool() {
    MemoryPool.allOf(this).forEach(MemoryPool::trim);
  }

  boolean isSameHardware(Device other) {
    return backend.deviceType() == other.backend.deviceType() && index == other.index;
  }

  /** Devices are equal if they are the same hardware under the same back end. */
  @Override
  public boolean equals(Object other) {
    return other instanceof Device that && backend == that.backend && index == that.index;
  }

  @Override
  public int hashCode() {
    return 31 * index + backend.code();
  }

  /** {@return {@code cpu}, {@code cuda:N} or {@code rocm:N}, as {@link #of} takes it} */
  @Override
  public String toString() {
    return isCpu() ? "cpu" : (backend == Backend.ROCM ? "rocm:" : "cuda:") + index;
  }
}
