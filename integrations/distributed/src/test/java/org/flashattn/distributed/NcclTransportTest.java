package org.flashattn.distributed;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatIllegalArgumentException;
import static org.assertj.core.api.Assertions.assertThatIllegalStateException;
import static org.assertj.core.api.Assertions.assertThatThrownBy;
import static org.assertj.core.api.Assertions.catchThrowable;
import static org.junit.jupiter.api.Assumptions.assumeTrue;

import java.time.Duration;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.TimeUnit;
import java.util.function.BooleanSupplier;
import org.assertj.core.api.ThrowableAssert.ThrowingCallable;
import org.bytedeco.javacpp.Loader;
import org.flashattn.Attention;
import org.flashattn.BadDataException;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

/** Time limits and failures, against a stand-in. Nothing here calls NCCL. */
class NcclTransportTest {
  private static final Duration SHORT = Duration.ofSeconds(1);

  private static final class StandIn implements Communicator {
    final List<String> calls = new CopyOnWriteArrayList<>();
    final Set<Thread> threads = ConcurrentHashMap.newKeySet();
    final CompletableFuture<Void> released = new CompletableFuture<>();
    volatile BooleanSupplier ready = () -> true;
    volatile boolean idle = true;
    volatile Duration timeToAbort = Duration.ZERO;

    private void note(String call) {
      calls.add(call);
      threads.add(Thread.currentThread());
    }

    @Override
    public void open() {
      note("open");
    }

    @Override
    public void enqueue(List<Message> sends, List<Message> receives) {
      note("enqueue");
    }

    @Override
    public void flush() {
      note("flush");
    }

    @Override
    public boolean isReady() {
      return ready.getAsBoolean();
    }

    @Override
    public boolean isIdle() {
      return idle;
    }

    @Override
    public void destroy() {
      note("destroy");
      released.complete(null);
    }

    @Override
    public void abort() {
      new CompletableFuture<Void>()
          .completeOnTimeout(null, timeToAbort.toMillis(), TimeUnit.MILLISECONDS)
          .join();
      note("abort");
      released.complete(null);
    }

    void assertReleasedAfter(String... expected) {
      assertThat(released).succeedsWithin(Layer.PATIENCE);
      assertThat(calls).containsExactly(expected);
    }
  }

  private final DeviceStream stream = Device.cpu().newStream();
  private final StandIn nccl = new StandIn();

  @AfterEach
  void closeStream() {
    stream.close();
  }

  @Test
  void aTransferIsUnderWayBetweenItsStartAndItsEnd() {
    NcclTransport transport = connect(Layer.PATIENCE);
    nccl.idle = false;
    Transport.Transfer transfer = transport.start(List.of(), List.of());
    assertThat(nccl.calls).containsExactly("open", "enqueue");
    nccl.idle = true;
    transfer.await();
    transport.close();
    transport.close();
    nccl.assertReleasedAfter("open", "enqueue", "flush", "destroy");
    assertThat(nccl.threads).hasSize(1).doesNotContain(Thread.currentThread());
    assertThat(transport.hasFailed()).isFalse();
    assertThatIllegalStateException()
        .isThrownBy(() -> transport.start(List.of(), List.of()))
        .withMessageContaining("closed");
  }

  @Test
  void aRankThatNeverJoinsEndsTheWait() {
    nccl.ready = () -> false;
    assertFails(() -> connect(SHORT), "did not answer within 1000 ms");
    nccl.assertReleasedAfter("open", "abort");
  }

  @Test
  void aStuckTransferIsAbortedThoughNobodyAwaitsIt() {
    try (NcclTransport transport = connect(SHORT)) {
      nccl.idle = false;
      Transport.Transfer transfer = transport.start(List.of(), List.of());
      nccl.assertReleasedAfter("open", "enqueue", "abort");
      assertFails(transfer::await, "did not answer");
      assertFails(() -> transport.start(List.of(), List.of()), "did not answer");
      assertThat(transport.hasFailed()).isTrue();
    }
    nccl.assertReleasedAfter("open", "enqueue", "abort");
  }

  @Test
  void aCallThatBlocksWithinNcclDoesNotHoldTheCaller() {
    CompletableFuture<Boolean> blocked = new CompletableFuture<>();
    try (NcclTransport transport = connect(SHORT)) {
      nccl.ready = blocked::join;
      assertFails(() -> transport.start(List.of(), List.of()), "did not answer");
    }
    blocked.complete(false);
    nccl.assertReleasedAfter("open", "enqueue", "abort");
  }

  @Test
  void anErrorOfNcclsIsReportedWithoutWaiting() {
    try (NcclTransport transport = connect(Layer.PATIENCE)) {
      nccl.ready =
          () -> {
            throw new IllegalStateException("remote process exited");
          };
      assertFails(() -> transport.start(List.of(), List.of()), "remote process exited");
    }
    nccl.assertReleasedAfter("open", "enqueue", "abort");
  }

  @Test
  void anAbortEndsATransfer() {
    try (NcclTransport transport = connect(Layer.PATIENCE)) {
      nccl.idle = false;
      Transport.Transfer transfer = transport.start(List.of(), List.of());
      transport.abort("out of memory");
      assertFails(transfer::await, "out of memory");
    }
    nccl.assertReleasedAfter("open", "enqueue", "abort");
  }

  @ParameterizedTest
  @MethodSource("org.flashattn.Device#all")
  void aRankWithBadDataSendsNoPartOfADecodingStep(Device device) {
    try (DeviceStream own = device.newStream();
        Group group = new Group(new NcclTransport(own, 0, 1, nccl, Layer.PATIENCE))) {
      Tensor x = own.tensor(DataType.FP32, 1, 1, 1, 4).copyFrom(new float[4]);
      Tensor length = own.tensor(DataType.INT32, 1).copyFrom(new int[] {99});
      CacheShard cache = CacheShard.of(x, x, x).keyLengths(length);
      assertThatThrownBy(() -> group.decode(Attention.causal(), cache))
          .isInstanceOf(BadDataException.class);
    }
    // The one transfer is that of the call's terms.
    nccl.assertReleasedAfter("open", "enqueue", "abort");
  }

  @Test
  void closingAbortsIfTheFlushDoesNotEnd() {
    NcclTransport transport = connect(SHORT);
    nccl.ready = () -> false;
    transport.close();
    nccl.assertReleasedAfter("open", "flush", "abort");
  }

  @Test
  void anInterruptedThreadStillClosesInOrder() {
    NcclTransport transport = connect(Layer.PATIENCE);
    Thread.currentThread().interrupt();
    transport.close();
    assertThat(Thread.interrupted()).isTrue();
    assertThat(nccl.calls).containsExactly("open", "flush", "destroy");
  }

  @Test
  void closingWaitsForTheAbortThatAnInterruptCaused() {
    nccl.timeToAbort = Duration.ofMillis(200);
    try (NcclTransport transport = connect(Layer.PATIENCE)) {
      nccl.idle = false;
      Transport.Transfer transfer = transport.start(List.of(), List.of());
      Thread.currentThread().interrupt();
      assertFails(transfer::await, "interrupted");
    }
    assertThat(Thread.interrupted()).isTrue();
    assertThat(nccl.calls).containsExactly("open", "enqueue", "abort");
  }

  @Test
  void refusesBadArgumentsBeforeItLoadsNccl() {
    NcclId id = NcclId.parse("00".repeat(128));
    assertThatIllegalArgumentException()
        .isThrownBy(() -> NcclTransport.connect(stream, 0, 2, id, SHORT))
        .withMessageContaining("expected an NVIDIA GPU");
    assertThatIllegalArgumentException()
        .isThrownBy(() -> NcclTransport.connect(stream, 2, 2, id, SHORT))
        .withMessageContaining("rank is 2");
  }

  /** A rank that is given its id has made no call of NCCL's before it connects. */
  @Test
  void aMissingLibraryIsNotARanksFailure() {
    assumeTrue(
        catchThrowable(() -> Loader.load(org.bytedeco.cuda.global.nccl.class)) != null,
        "NCCL is installed");
    NcclId id = NcclId.parse("00".repeat(128));
    assertThatThrownBy(() -> NcclCommunicator.owned(stream, 1, 2, id))
        .isExactlyInstanceOf(IllegalStateException.class)
        .hasMessageContaining("cannot load NCCL");
  }

  private NcclTransport connect(Duration timeout) {
    return new NcclTransport(stream, 0, 2, nccl, timeout);
  }

  private static void assertFails(ThrowingCallable call, String message) {
    assertThatThrownBy(call).isInstanceOf(RankFailureException.class).hasMessageContaining(message);
  }
}
