package org.flashattn.distributed;

import java.time.Duration;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.atomic.AtomicReference;
import java.util.concurrent.locks.LockSupport;
import java.util.function.BooleanSupplier;

/**
 * Drives a communicator from a thread of its own, within a time limit.
 *
 * <p>A transfer with a dead rank is a kernel that never ends. The caller may be stuck behind it, in
 * any call that waits for the device, so it is this thread that aborts the communicator. And should
 * this thread be stuck in NCCL, the caller still gets its exception in time.
 */
final class Watchdog {
  private static final String PEER = "a rank";
  // A small transfer takes less time than a thread takes to wake.
  private static final long SPIN_NANOS = TimeUnit.MICROSECONDS.toNanos(200);
  private static final long NAP_NANOS = TimeUnit.MICROSECONDS.toNanos(50);

  private final Communicator communicator;
  private final Duration timeout;
  private final ExecutorService thread = Executors.newSingleThreadExecutor(Watchdog::daemon);
  // The first one; null if there is none.
  private final AtomicReference<String> failure = new AtomicReference<>();
  // Only the thread uses this.
  private boolean released;

  Watchdog(Communicator communicator, Duration timeout) {
    this.communicator = communicator;
    this.timeout = timeout;
  }

  void open() {
    run(communicator::open, () -> true).await();
  }

  /** Returns once the transfer is on the GPU's queue, and so ahead of the caller's next kernel. */
  Transport.Transfer start(List<Message> sends, List<Message> receives) {
    return run(
        () -> communicator.enqueue(sends, receives),
        () -> communicator.isReady() && communicator.isIdle());
  }

  boolean hasFailed() {
    return failure.get() != null;
  }

  /** Has the communicator aborted, and returns the exception for the first failure. */
  synchronized RankFailureException fail(String reason) {
    if (!thread.isShutdown() && failure.compareAndSet(null, reason)) {
      thread.execute(this::release);
    }
    return new RankFailureException(hasFailed() ? failure.get() : reason);
  }

  /**
   * An earlier interrupt must neither abort a sound communicator, nor let the caller free buffers
   * that NCCL still has.
   */
  void close() {
    if (thread.isShutdown()) {
      return;
    }
    boolean interrupted = Thread.interrupted();
    try {
      run(communicator::flush, () -> true).await();
    } catch (RankFailureException expected) {
      // The communicator is aborted instead, and no call of this rank's is left to fail.
    }
    CompletableFuture<Void> freed;
    synchronized (this) {
      freed = CompletableFuture.runAsync(this::release, thread);
      thread.shutdown();
    }
    freed.completeOnTimeout(null, timeout.toNanos(), TimeUnit.NANOSECONDS).join();
    if (interrupted) {
      Thread.currentThread().interrupt();
    }
  }

  /** Waits until the communicator is ready after an action. The result waits for its end. */
  private Transport.Transfer run(Runnable action, BooleanSupplier hasEnded) {
    if (thread.isShutdown()) {
      throw new IllegalStateException("the transport is closed");
    }
    requireAlive();
    Deadline deadline = new Deadline(timeout);
    CompletableFuture<Void> ready = new CompletableFuture<>();
    CompletableFuture<Void> ended = new CompletableFuture<>();
    thread.execute(
        () -> {
          try {
            requireAlive();
            action.run();
            poll(communicator::isReady, deadline);
            ready.complete(null);
            poll(hasEnded, deadline);
            ended.complete(null);
          } catch (RuntimeException | Error e) {
            fail(e instanceof IllegalStateException ? e.getMessage() : e.toString());
            ready.completeExceptionally(e);
            ended.completeExceptionally(e);
          }
        });
    await(ready, deadline);
    return () -> await(ended, deadline);
  }

  private void poll(BooleanSupplier done, Deadline deadline) {
    long start = System.nanoTime();
    while (!done.getAsBoolean()) {
      requireAlive();
      if (deadline.hasPassed()) {
        throw fail(deadline.missedBy(PEER));
      }
      if (System.nanoTime() - start < SPIN_NANOS) {
        Thread.onSpinWait();
      } else {
        LockSupport.parkNanos(NAP_NANOS);
      }
    }
  }

  private void await(CompletableFuture<Void> event, Deadline deadline) {
    try {
      event.get(deadline.nanosLeft(), TimeUnit.NANOSECONDS);
    } catch (ExecutionException e) {
      RankFailureException failed = fail(e.getCause().toString());
      failed.initCause(e.getCause());
      throw failed;
    } catch (TimeoutException e) {
      throw fail(deadline.missedBy(PEER));
    } catch (InterruptedException e) {
      Thread.currentThread().interrupt();
      throw fail("this rank was interrupted while it waited for the others");
    }
  }

  private void requireAlive() {
    if (hasFailed()) {
      throw new RankFailureException(failure.get());
    }
  }

  private void release() {
    if (released) {
      return;
    }
    released = true;
    try {
      if (hasFailed()) {
        communicator.abort();
      } else {
        communicator.destroy();
      }
    } catch (RuntimeException e) {
      System.getLogger(Watchdog.class.getPackageName())
          .log(System.Logger.Level.WARNING, "cannot free NCCL's communicator", e);
    }
  }

  private static Thread daemon(Runnable work) {
    Thread thread = new Thread(work, "flashattn-nccl");
    thread.setDaemon(true);
    return thread;
  }
}
