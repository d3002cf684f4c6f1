package org.flashattn.distributed;

import static java.util.Objects.requireNonNull;

import java.time.Duration;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.function.Function;
import org.flashattn.Device;
import org.flashattn.DeviceStream;

/**
 * Ranks that are threads of this JVM, on any device. They serve to test a sharded program without
 * NCCL. Their transfers are copies, which do not overlap with the computation.
 */
public final class ThreadRanks {
  private final Mailboxes mailboxes;
  private final Duration timeout;

  /**
   * Makes room for some ranks, each of which is used once.
   *
   * @param size the number of ranks
   * @param timeout how long a rank waits for a transfer
   */
  public ThreadRanks(int size, Duration timeout) {
    mailboxes = new Mailboxes(Checks.size(size));
    this.timeout = Checks.timeout(timeout);
  }

  /**
   * {@return one rank's transport, for a thread of the caller's}
   *
   * @param stream the stream that the rank computes on, and no other rank does
   * @param rank from 0, and not yet taken
   */
  public Transport join(DeviceStream stream, int rank) {
    requireNonNull(stream, "stream is null");
    mailboxes.join(Checks.rank(rank, mailboxes.size()));
    return new ThreadTransport(mailboxes, rank, stream, timeout);
  }

  /**
   * Runs a program as every rank, each with a new thread, stream and group, and waits for them all.
   * If any throws, so does this, by choice with what is not merely another rank's failure.
   *
   * @param <T> what a rank returns; not a tensor of its stream, which is closed by then
   * @param device where all ranks compute
   * @param program what each rank does
   * @return the results in the order of the ranks
   */
  public <T> List<T> run(Device device, Function<Group, T> program) {
    requireNonNull(device, "device is null");
    requireNonNull(program, "program is null");
    List<CompletableFuture<T>> ranks = new ArrayList<>();
    for (int i = 0; i < mailboxes.size(); i++) {
      int rank = i;
      ranks.add(
          CompletableFuture.supplyAsync(
              () -> runRank(device, rank, program),
              task -> new Thread(task, "flashattn-rank-" + rank).start()));
    }
    List<T> results = new ArrayList<>();
    List<Throwable> failures = new ArrayList<>();
    for (CompletableFuture<T> rank : ranks) {
      try {
        results.add(rank.join());
      } catch (CompletionException e) {
        failures.add(e.getCause());
      }
    }
    if (failures.isEmpty()) {
      return results;
    }
    failures.sort(Comparator.comparing(failure -> failure instanceof RankFailureException));
    Throwable first = failures.get(0);
    failures.stream().filter(other -> !other.equals(first)).forEach(first::addSuppressed);
    if (first instanceof Error error) {
      throw error;
    }
    throw first instanceof RuntimeException unchecked ? unchecked : new CompletionException(first);
  }

  private <T> T runRank(Device device, int rank, Function<Group, T> program) {
    try (DeviceStream stream = device.newStream();
        Group group = new Group(join(stream, rank))) {
      return program.apply(group);
    }
  }
}
