package org.flashattn.distributed;

import java.util.ArrayDeque;
import java.util.HashMap;
import java.util.Map;
import java.util.Queue;
import java.util.concurrent.TimeUnit;
import java.util.function.BooleanSupplier;
import org.flashattn.Tensor;

/** What the threads of one group share: a queue of parcels from each to each, and who is there. */
final class Mailboxes {
  /** A tensor that its sender leaves alone until it is delivered. */
  static final class Parcel {
    final Tensor tensor;
    private final int to;
    private boolean delivered;

    private Parcel(int to, Tensor tensor) {
      this.to = to;
      this.tensor = tensor;
    }
  }

  private record Route(int from, int to) {}

  private final Map<Route, Queue<Parcel>> queues = new HashMap<>();
  private final boolean[] joined;
  private final boolean[] left;
  // The first one; null if there is none.
  private String failure;

  Mailboxes(int size) {
    joined = new boolean[size];
    left = new boolean[size];
  }

  int size() {
    return joined.length;
  }

  synchronized void join(int rank) {
    Checks.require(!joined[rank], "rank %s has joined already", rank);
    joined[rank] = true;
  }

  synchronized void leave(int rank) {
    left[rank] = true;
    notifyAll();
  }

  /** Fails every rank, and returns the exception for the first failure. */
  synchronized RankFailureException fail(String reason) {
    failure = failure == null ? reason : failure;
    notifyAll();
    return new RankFailureException(failure);
  }

  synchronized void requireUsable(int rank) {
    if (left[rank]) {
      throw new IllegalStateException("the transport is closed");
    }
    if (failure != null) {
      throw new RankFailureException(failure);
    }
  }

  synchronized Parcel post(int from, int to, Tensor tensor) {
    Parcel parcel = new Parcel(to, tensor);
    queue(from, to).add(parcel);
    notifyAll();
    return parcel;
  }

  synchronized Parcel take(int from, int to, Deadline deadline) {
    Queue<Parcel> queue = queue(from, to);
    await(from, () -> !queue.isEmpty(), deadline);
    return queue.remove();
  }

  synchronized void markDelivered(Parcel parcel) {
    parcel.delivered = true;
    notifyAll();
  }

  synchronized void awaitDelivery(Parcel parcel, Deadline deadline) {
    await(parcel.to, () -> parcel.delivered, deadline);
  }

  private Queue<Parcel> queue(int from, int to) {
    return queues.computeIfAbsent(new Route(from, to), route -> new ArrayDeque<>());
  }

  private void await(int peer, BooleanSupplier done, Deadline deadline) {
    while (!done.getAsBoolean()) {
      if (failure != null || left[peer]) {
        throw fail("rank " + peer + " has left the group");
      }
      if (deadline.hasPassed()) {
        throw fail(deadline.missedBy("rank " + peer));
      }
      try {
        TimeUnit.NANOSECONDS.timedWait(this, deadline.nanosLeft());
      } catch (InterruptedException e) {
        Thread.currentThread().interrupt();
        throw fail("a rank was interrupted while it waited for rank " + peer);
      }
    }
  }
}
