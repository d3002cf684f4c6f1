package org.flashattn.distributed;

import static java.util.Objects.requireNonNull;

import java.util.function.Function;
import org.flashattn.Attention;
import org.flashattn.AttentionResult;
import org.flashattn.DeviceStream;

/**
 * One rank's part in attention over tokens that are sharded among several.
 *
 * <pre>{@code
 * try (Group group = new Group(NcclTransport.connect(stream, rank, size, id, timeout))) {
 *   ShardedAttention ring = group.ring(Attention.causal(), Sharding.balanced(tokens, size));
 *   AttentionResult result = ring.forward(ShardInputs.of(q, k, v));
 * }
 * }</pre>
 *
 * <p>All ranks make the same calls in the same order. Each call first compares their options and
 * shapes. If these differ, or one rank's are bad, all get an exception and the group stays usable.
 * Any later failure of a rank gives the others a {@link RankFailureException}.
 *
 * <p>A call returns when its transfers are done. Its last kernels may still be queued on the
 * stream. Threads that share a group take turns.
 */
public final class Group implements AutoCloseable {
  /** A call whose arguments are valid on this rank. */
  interface Call<T> {
    T run(Wire wire, Scratch scratch);
  }

  private final Wire wire;
  private final DeviceStream stream;
  private boolean closed;

  /**
   * Makes a group, without a word to the other ranks.
   *
   * @param transport the way to them, which the group closes
   */
  public Group(Transport transport) {
    wire = new Wire(requireNonNull(transport, "transport is null"));
    stream = transport.stream();
  }

  /** {@return this rank's number, from 0} */
  public int rank() {
    return wire.rank();
  }

  /** {@return the number of ranks} */
  public int size() {
    return wire.size();
  }

  /** {@return the stream that the calls run on, and that owns their results} */
  public DeviceStream stream() {
    return stream;
  }

  /**
   * {@return ring attention: the queries stay, and the shards of keys and values pass by} Its
   * gradients lose accuracy where a row's log-sum-exp is in the thousands.
   *
   * @param attention may be causal, and have a scale, windows, a softcap and {@code deterministic}.
   *     Each call refuses any other option by name
   * @param sharding which tokens each rank holds
   */
  public ShardedAttention ring(Attention attention, Sharding sharding) {
    return new ShardedAttention(this, Ring::new, attention, sharding);
  }

  /**
   * {@return attention in which the ranks trade their tokens for some heads of all tokens, and
   * back} It needs at least as many key heads as ranks.
   *
   * @param attention as for {@link #ring}, and it may have chunks
   * @param sharding which tokens each rank holds
   */
  public ShardedAttention allToAll(Attention attention, Sharding sharding) {
    return new ShardedAttention(this, AllToAll::new, attention, sharding);
  }

  /**
   * Attends the same queries to every rank's part of a cache, and merges the results.
   *
   * <p>The queries are the last Sq tokens of their sequences. A sequence's keys are those of rank
   * 0, then those of rank 1, and so on. That order matters only with {@code windowLeft} or ALiBi,
   * or if there are several queries and a causal mask or {@code windowRight}.
   *
   * @param attention as for {@link #ring}
   * @param cache the queries, and this rank's keys and values
   * @return the whole output, [B, Sq, Hq, Dv], and log-sum-exp, on every rank
   * @throws IllegalArgumentException if a rank's arguments are bad, or differ from another's
   * @throws RankFailureException if a rank has failed
   */
  public AttentionResult decode(Attention attention, CacheShard cache) {
    return call(terms -> new Decoding(stream, attention, cache, terms));
  }

  /** Closes the transport and frees the buffers. The stream and the results stay open. */
  @Override
  public synchronized void close() {
    closed = true;
    wire.close();
  }

  /** Validates a call, which also writes down its terms, and runs it if all ranks agree. */
  synchronized <T> T call(Function<Terms, Call<T>> validate) {
    if (closed) {
      throw new IllegalStateException("the group is closed");
    }
    Terms terms = new Terms();
    Call<T> call;
    try {
      call = validate.apply(terms);
    } catch (RuntimeException refusal) {
      try {
        Terms.refuse(wire, refusal);
      } catch (RuntimeException e) {
        e.addSuppressed(refusal);
        throw e;
      }
      throw refusal;
    }
    terms.agree(wire);
    // The abort precedes the freeing of the scratch, which may wait for a transfer.
    return Scratch.with(stream, scratch -> wire.orAbort(() -> call.run(wire, scratch)));
  }
}
