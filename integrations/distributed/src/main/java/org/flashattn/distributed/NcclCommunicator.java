package org.flashattn.distributed;

import static org.flashattn.distributed.Nccl.check;
import static org.flashattn.distributed.Nccl.checkCuda;

import java.util.List;
import java.util.function.Consumer;
import java.util.function.IntSupplier;
import org.bytedeco.cuda.cudart.CUstream_st;
import org.bytedeco.cuda.global.cudart;
import org.bytedeco.cuda.global.nccl;
import org.bytedeco.cuda.nccl.ncclComm;
import org.bytedeco.cuda.nccl.ncclConfig_t;
import org.bytedeco.cuda.nccl.ncclUniqueId;
import org.bytedeco.javacpp.Pointer;
import org.flashattn.DeviceStream;
import org.flashattn.cuda.Cuda;

/** A communicator of NCCL's, and the CUDA stream that its transfers run on. */
final class NcclCommunicator implements Communicator {
  /** NCCL_CONFIG_UNDEF_INT, which the presets lack. */
  private static final int UNSET = Integer.MIN_VALUE;

  private record Bytes(int peer, Pointer start, long count) {}

  private final DeviceStream computing;
  private final ncclComm comm;
  // Null for the caller's communicator, which is neither started nor destroyed here.
  private final Consumer<ncclComm> start;
  // Null until it is open.
  private CUstream_st handle;
  private DeviceStream transfers;

  private NcclCommunicator(DeviceStream computing, ncclComm comm, Consumer<ncclComm> start) {
    this.computing = computing;
    this.comm = comm;
    this.start = start;
  }

  static NcclCommunicator owned(DeviceStream computing, int rank, int size, NcclId id) {
    Nccl.load();
    return new NcclCommunicator(
        computing,
        new ncclComm(),
        comm -> {
          try (ncclUniqueId unique = id.toNative();
              ncclConfig_t config = nonblocking()) {
            check(nccl.ncclCommInitRankConfig(comm, size, unique, rank, config), "joining");
          }
        });
  }

  static NcclCommunicator borrowed(DeviceStream computing, ncclComm comm) {
    return new NcclCommunicator(computing, comm, /* start= */ null);
  }

  /** NCCL_CONFIG_INITIALIZER, but that no call waits for another rank, which may be dead. */
  private static ncclConfig_t nonblocking() {
    ncclConfig_t config = new ncclConfig_t();
    config.zero();
    return config
        .size(config.sizeof())
        .magic(nccl.NCCL_API_MAGIC)
        .version(nccl.NCCL_VERSION_CODE)
        .blocking(0)
        .cgaClusterSize(UNSET)
        .minCTAs(UNSET)
        .maxCTAs(UNSET)
        .splitShare(UNSET)
        .trafficClass(UNSET)
        .collnetEnable(UNSET)
        .CTAPolicy(UNSET)
        .shrinkShare(UNSET)
        .nvlsCTAs(UNSET)
        .nChannelsPerNetPeer(UNSET)
        .nvlinkCentricSched(UNSET)
        .graphUsageMode(UNSET)
        .numRmaCtx(UNSET);
  }

  @Override
  public void open() {
    checkCuda(cudart.cudaSetDevice(computing.device().index()), "selecting the device");
    // A transfer and a block become ready together, and the block's kernel fills the GPU.
    int[] lowest = {0};
    int[] highest = {0};
    checkCuda(cudart.cudaDeviceGetStreamPriorityRange(lowest, highest), "asking for priorities");
    CUstream_st created = new CUstream_st();
    checkCuda(
        cudart.cudaStreamCreateWithPriority(created, cudart.cudaStreamNonBlocking, highest[0]),
        "creating a stream");
    handle = created;
    transfers = Cuda.wrapStream(computing.device(), handle);
    if (start != null) {
      start.accept(comm);
    }
  }

  @Override
  public void enqueue(List<Message> sends, List<Message> receives) {
    List<Bytes> outgoing = bytesOf(sends);
    List<Bytes> incoming = bytesOf(receives);
    transfers.waitFor(computing);
    check(nccl.ncclGroupStart(), "starting a transfer");
    int ended;
    try {
      for (Bytes it : outgoing) {
        check(
            nccl.ncclSend(it.start(), it.count(), nccl.ncclUint8, it.peer(), comm, handle),
            "sending");
      }
      for (Bytes it : incoming) {
        check(
            nccl.ncclRecv(it.start(), it.count(), nccl.ncclUint8, it.peer(), comm, handle),
            "receiving");
      }
    } finally {
      ended = nccl.ncclGroupEnd();
    }
    check(ended, "queuing a transfer");
  }

  /** Both ends leave out an empty message. */
  private static List<Bytes> bytesOf(List<Message> messages) {
    return messages.stream()
        .filter(message -> message.bytes() > 0)
        .map(message -> new Bytes(message.peer(), Cuda.pointer(message.tensor()), message.bytes()))
        .toList();
  }

  @Override
  public void flush() {
    if (start != null) {
      check(nccl.ncclCommFinalize(comm), "leaving");
    }
  }

  @Override
  public boolean isReady() {
    int[] state = {0};
    check(nccl.ncclCommGetAsyncError(comm, state), "asking for its state");
    return check(state[0], "waiting for the other ranks");
  }

  @Override
  public boolean isIdle() {
    int state = cudart.cudaStreamQuery(handle);
    if (state == cudart.cudaErrorNotReady) {
      return false;
    }
    checkCuda(state, "a transfer");
    return true;
  }

  @Override
  public void destroy() {
    release(() -> start == null ? nccl.ncclSuccess : nccl.ncclCommDestroy(comm));
  }

  /** The caller's communicator too, since nothing else ends a kernel that waits for a dead rank. */
  @Override
  public void abort() {
    release(() -> comm.isNull() ? nccl.ncclSuccess : nccl.ncclCommAbort(comm));
  }

  private void release(IntSupplier end) {
    try {
      check(end.getAsInt(), "leaving");
    } finally {
      if (transfers != null) {
        transfers.close();
      }
      if (handle != null) {
        checkCuda(cudart.cudaStreamDestroy(handle), "destroying a stream");
      }
    }
  }
}
