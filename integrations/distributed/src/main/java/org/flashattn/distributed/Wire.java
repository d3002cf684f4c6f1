package org.flashattn.distributed;

import static java.nio.ByteOrder.LITTLE_ENDIAN;

import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Supplier;
import java.util.stream.IntStream;
import org.flashattn.DataType;
import org.flashattn.Tensor;

/**
 * A transport with the buffers that it sends from and receives in.
 *
 * <p>They are kept from call to call: a tensor whose address NCCL has had does not go back to the
 * stream's pool, and freeing it waits for the whole device.
 */
final class Wire implements AutoCloseable {
  private record Key(String role, DataType type) {}

  private final Transport transport;
  private final Map<Key, Tensor> buffers = new HashMap<>();

  Wire(Transport transport) {
    this.transport = transport;
  }

  int rank() {
    return transport.rank();
  }

  int size() {
    return transport.size();
  }

  Transport.Transfer start(List<Message> sends, List<Message> receives) {
    return transport.start(sends, receives);
  }

  /** Runs a part of a call that the other ranks count on. If it throws, they must not wait. */
  <T> T orAbort(Supplier<T> action) {
    try {
      return action.get();
    } catch (RuntimeException | Error e) {
      transport.abort("rank %s failed during a call: %s".formatted(rank(), e));
      throw e;
    }
  }

  /** A packed buffer, good until the next for that role. Not while a transfer is under way. */
  Tensor buffer(String role, DataType type, long... shape) {
    Key key = new Key(role, type);
    Tensor kept = buffers.get(key);
    if (kept == null || kept.elements() < elements(shape)) {
      if (kept != null) {
        buffers.remove(key).close();
      }
      kept = transport.stream().tensor(type, elements(shape));
      buffers.put(key, kept);
    }
    return packed(kept, 0, shape);
  }

  /** Views some of a packed buffer's elements as another packed tensor. */
  static Tensor packed(Tensor buffer, long first, long... shape) {
    return buffer
        .reshape(buffer.elements())
        .slice(0, first, first + elements(shape))
        .reshape(shape);
  }

  static long elements(long... shape) {
    return Arrays.stream(shape).reduce(1, Math::multiplyExact);
  }

  /** Fills buffers that are [ranks, ...], in which each rank has written its own part. */
  void allGather(Tensor... stacks) {
    List<Message> sends = new ArrayList<>();
    List<Message> receives = new ArrayList<>();
    for (int peer = 0; peer < size(); peer++) {
      if (peer != rank()) {
        for (Tensor stack : stacks) {
          sends.add(new Message(peer, stack.select(0, rank())));
          receives.add(new Message(peer, stack.select(0, peer)));
        }
      }
    }
    start(sends, receives).await();
  }

  /** Returns every rank's bytes, of which each has as many. */
  List<ByteBuffer> allGather(ByteBuffer own) {
    int length = own.remaining();
    return orAbort(
        () -> {
          Tensor stack = buffer("host", DataType.UINT8, size(), length);
          stack.select(0, rank()).copyFrom(own.duplicate().order(LITTLE_ENDIAN));
          allGather(stack);
          ByteBuffer all = ByteBuffer.allocate(size() * length).order(LITTLE_ENDIAN);
          stack.copyTo(all);
          return IntStream.range(0, size()).mapToObj(r -> all.slice(r * length, length)).toList();
        });
  }

  /** Returns the sums of the ranks' numbers, with the same bits on each. */
  float[] allSum(double[] own) {
    ByteBuffer bytes = ByteBuffer.allocate(own.length * Double.BYTES);
    bytes.asDoubleBuffer().put(own);
    List<ByteBuffer> all = allGather(bytes);
    float[] sums = new float[own.length];
    for (int i = 0; i < own.length; i++) {
      int at = i * Double.BYTES;
      sums[i] = (float) all.stream().mapToDouble(theirs -> theirs.getDouble(at)).sum();
    }
    return sums;
  }

  /** The transport goes first, since it may still be using the buffers. */
  @Override
  public void close() {
    try {
      transport.close();
    } finally {
      buffers.values().forEach(Tensor::close);
      buffers.clear();
    }
  }
}
