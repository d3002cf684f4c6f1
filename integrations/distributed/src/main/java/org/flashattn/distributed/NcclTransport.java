package org.flashattn.distributed;

import static java.util.Objects.requireNonNull;

import java.time.Duration;
import java.util.List;
import java.util.function.ToIntFunction;
import org.bytedeco.cuda.global.nccl;
import org.bytedeco.cuda.nccl.ncclComm;
import org.flashattn.Backend;
import org.flashattn.Device;
import org.flashattn.DeviceStream;

/**
 * The transport between NVIDIA GPUs, within a machine and between machines. <b>It has never
 * run</b>: only its handling of time limits and failures is tested, against a stand-in for NCCL.
 *
 * <p>It needs {@code libnccl.so.2} and {@code libcudart.so.13} on the library path. Transfers run
 * on a CUDA stream of their own. The time limit holds for connecting, for closing, and for each
 * transfer from its start, so it has to cover a step's computation and the lag between the ranks.
 */
public final class NcclTransport implements Transport {
  private final DeviceStream stream;
  private final int rank;
  private final int size;
  private final Watchdog watchdog;

  NcclTransport(
      DeviceStream stream, int rank, int size, Communicator communicator, Duration timeout) {
    this.stream = stream;
    this.rank = rank;
    this.size = size;
    watchdog = new Watchdog(communicator, timeout);
    try {
      watchdog.open();
    } catch (RuntimeException e) {
      watchdog.close();
      throw e;
    }
  }

  /**
   * Joins the other ranks, which make the same call.
   *
   * @param stream the stream that this rank computes on, of an NVIDIA GPU that no other rank has
   * @param rank this rank's number, from 0
   * @param size the number of ranks
   * @param id the same for all ranks
   * @param timeout how long to wait for the others, now and later
   * @return a transport with a communicator of its own
   * @throws IllegalStateException if NCCL cannot be loaded
   * @throws RankFailureException if NCCL fails, or a rank does not join in time
   */
  public static NcclTransport connect(
      DeviceStream stream, int rank, int size, NcclId id, Duration timeout) {
    Checks.rank(rank, Checks.size(size));
    requireNonNull(id, "id is null");
    requireCuda(stream, timeout);
    Communicator communicator = NcclCommunicator.owned(stream, rank, size, id);
    return new NcclTransport(stream, rank, size, communicator, timeout);
  }

  /**
   * Uses a communicator of the caller's, which nothing else may use during a group's call.
   *
   * <p>Closing the transport leaves it open. But a failure aborts it, and so frees it: if {@link
   * #hasFailed}, also after closing, neither use nor destroy it again.
   *
   * <p>It should be nonblocking. NCCL forbids aborting one that a thread is blocked in, so that
   * call would outlast the time limit, and could then use buffers that the group has freed.
   *
   * @param stream the stream that this rank computes on, of the communicator's GPU
   * @param comm an initialised communicator that outlives the transport
   * @param timeout how long to wait for the other ranks
   * @return a transport with the communicator's rank and size
   * @throws IllegalStateException if NCCL cannot be loaded
   * @throws RankFailureException if NCCL or CUDA fails; the communicator is then aborted
   */
  public static NcclTransport wrap(DeviceStream stream, ncclComm comm, Duration timeout) {
    requireCuda(stream, timeout);
    Checks.require(!requireNonNull(comm, "comm is null").isNull(), "comm has the address 0");
    Nccl.load();
    int gpu = ask(answer -> nccl.ncclCommCuDevice(comm, answer));
    Checks.require(
        gpu == stream.device().index(), "comm is on cuda:%s; expected %s", gpu, stream.device());
    return new NcclTransport(
        stream,
        ask(answer -> nccl.ncclCommUserRank(comm, answer)),
        ask(answer -> nccl.ncclCommCount(comm, answer)),
        NcclCommunicator.borrowed(stream, comm),
        timeout);
  }

  /** {@return whether this transport has given up, and aborts its communicator} */
  public boolean hasFailed() {
    return watchdog.hasFailed();
  }

  @Override
  public int rank() {
    return rank;
  }

  @Override
  public int size() {
    return size;
  }

  @Override
  public DeviceStream stream() {
    return stream;
  }

  @Override
  public Transfer start(List<Message> sends, List<Message> receives) {
    Checks.messages(this, sends, receives);
    return watchdog.start(List.copyOf(sends), List.copyOf(receives));
  }

  @Override
  public void abort(String reason) {
    watchdog.fail(reason);
  }

  @Override
  public void close() {
    watchdog.close();
  }

  private static void requireCuda(DeviceStream stream, Duration timeout) {
    Checks.timeout(timeout);
    Device device = requireNonNull(stream, "stream is null").device();
    Checks.require(
        !device.isCpu() && device.backend() != Backend.ROCM,
        "stream is on %s; expected an NVIDIA GPU. ThreadRanks serves any device",
        device);
  }

  private static int ask(ToIntFunction<int[]> question) {
    int[] answer = {0};
    Nccl.check(question.applyAsInt(answer), "describing the communicator");
    return answer[0];
  }
}
