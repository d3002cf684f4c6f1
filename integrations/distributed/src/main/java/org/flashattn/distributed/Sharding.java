package org.flashattn.distributed;

import static java.util.Objects.requireNonNull;
import static org.flashattn.distributed.Checks.require;
import static org.flashattn.distributed.Span.TOKEN_AXIS;

import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.UUID;
import java.util.stream.IntStream;
import java.util.stream.LongStream;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/**
 * Which tokens of a sequence each rank holds. Immutable.
 *
 * <p>The length need not divide evenly, and a shard may be empty. Tensors are [B, tokens, ...], and
 * every sequence of the batch is cut alike.
 */
public final class Sharding {
  /** Consecutive tokens of a shard: where they lie in the whole, and where in the shard. */
  record Piece(Span whole, Span shard) {
    /** Where some of these tokens lie in the shard. */
    Span inShard(Span ofWhole) {
      return ofWhole.shift(shard.from() - whole.from());
    }
  }

  private final int ranks;
  private final boolean balanced;
  // Where each document starts, and then the number of tokens. They ascend strictly.
  private final int[] offsets;

  private Sharding(int ranks, boolean balanced, int... offsets) {
    this.ranks = Checks.size(ranks);
    this.balanced = balanced;
    this.offsets = offsets;
    require(tokens() >= 1, "tokens is %s; expected at least 1", tokens());
  }

  /**
   * {@return a sharding that gives each rank the same causal work} The sequence is cut into 2N
   * pieces, and rank r holds piece r and then piece 2N - 1 - r.
   *
   * @param tokens the length of the whole sequence
   * @param ranks N
   */
  public static Sharding balanced(int tokens, int ranks) {
    return new Sharding(ranks, /* balanced= */ true, 0, tokens);
  }

  /**
   * {@return a sharding into consecutive runs} It suits a causal window that is shorter than a
   * shard, for which the ring then takes only two steps.
   *
   * @param tokens the length of the whole sequence
   * @param ranks how many runs
   */
  public static Sharding contiguous(int tokens, int ranks) {
    return new Sharding(ranks, /* balanced= */ false, 0, tokens);
  }

  /**
   * {@return this sharding for packed documents, each of whose tokens see only their own} The cuts
   * stay where they are, and B has to be 1.
   *
   * @param lengths those of the documents in order, any of which may be 0; they add up to the
   *     tokens
   */
  public Sharding documents(int... lengths) {
    int[] starts = new int[requireNonNull(lengths, "lengths is null").length + 1];
    long sum = 0;
    for (int i = 0; i < lengths.length; i++) {
      require(lengths[i] >= 0, "document %s has %s tokens; expected 0 or more", i, lengths[i]);
      sum += lengths[i];
      starts[i + 1] = (int) sum;
    }
    require(sum == tokens(), "the documents have %s tokens; expected %s", sum, tokens());
    return new Sharding(ranks, balanced, Arrays.stream(starts).distinct().toArray());
  }

  /** {@return the length of the whole sequence} */
  public int tokens() {
    return offsets[offsets.length - 1];
  }

  /** {@return the number of shards} */
  public int ranks() {
    return ranks;
  }

  /**
   * {@return the number of tokens in a shard}
   *
   * @param rank whose shard
   */
  public int length(int rank) {
    return (int) pieces(rank).stream().mapToLong(piece -> piece.whole().length()).sum();
  }

  /**
   * {@return the place in the whole sequence of each of a shard's tokens} Rotary embedding needs
   * these, and so does a loader that reads only its own tokens.
   *
   * @param rank whose shard
   */
  public int[] positions(int rank) {
    return pieces(rank).stream()
        .flatMapToLong(piece -> LongStream.range(piece.whole().from(), piece.whole().to()))
        .mapToInt(Math::toIntExact)
        .toArray();
  }

  /**
   * {@return a copy of one rank's tokens, freed when it or the stream is closed}
   *
   * @param stream where to allocate it
   * @param whole [B, tokens, ...], on any device that can be copied from
   * @param rank whose shard
   */
  public Tensor shard(DeviceStream stream, Tensor whole, int rank) {
    requireTokens("whole", whole, tokens());
    return Scratch.with(
        stream,
        scratch -> {
          Tensor shard = scratch.result(whole.type(), Span.shapeWith(length(rank), whole));
          gather(whole, rank, shard);
          return shard;
        });
  }

  /**
   * {@return a copy of all shards' tokens in their order, freed when it or the stream is closed}
   *
   * @param stream where to allocate it
   * @param shards one for each rank, [B, its length, ...], of the first one's type and other sizes
   */
  public Tensor join(DeviceStream stream, List<Tensor> shards) {
    int count = requireNonNull(shards, "shards is null").size();
    require(count == ranks, "there are %s shards; expected %s", count, ranks);
    Tensor first = shards.get(0);
    for (int rank = 0; rank < ranks; rank++) {
      Tensor shard = shards.get(rank);
      requireTokens("shard " + rank, shard, length(rank));
      require(
          shard.type() == first.type()
              && Arrays.equals(shard.shape(), Span.shapeWith(length(rank), first)),
          "shard %s is %s; expected the type and the other sizes of %s",
          rank,
          shard,
          first);
    }
    return Scratch.with(
        stream,
        scratch -> {
          Tensor whole = scratch.result(first.type(), Span.shapeWith(tokens(), first));
          for (int rank = 0; rank < ranks; rank++) {
            scatter(shards.get(rank), rank, whole);
          }
          return whole;
        });
  }

  /** {@return a description such as "balanced, 4096 tokens, 8 ranks"} */
  @Override
  public String toString() {
    String text =
        "%s, %s tokens, %s ranks".formatted(balanced ? "balanced" : "contiguous", tokens(), ranks);
    if (!isPacked()) {
      return text;
    }
    // Ranks compare this text, whose length has a bound.
    ByteBuffer bytes = ByteBuffer.allocate(offsets.length * Integer.BYTES);
    bytes.asIntBuffer().put(offsets);
    return "%s, %s documents with the digest %s"
        .formatted(text, offsets.length - 1, UUID.nameUUIDFromBytes(bytes.array()));
  }

  boolean isPacked() {
    return offsets.length > 2;
  }

  /** None of them is empty. */
  List<Piece> pieces(int rank) {
    Checks.rank(rank, ranks);
    long parts = balanced ? 2L * ranks : ranks;
    List<Piece> pieces = new ArrayList<>();
    long filled = 0;
    for (long index : balanced ? new long[] {rank, parts - 1 - rank} : new long[] {rank}) {
      Span whole = Span.part(tokens(), index, parts);
      if (!whole.isEmpty()) {
        pieces.add(new Piece(whole, new Span(filled, filled + whole.length())));
        filled += whole.length();
      }
    }
    return pieces;
  }

  int longestShard() {
    return IntStream.range(0, ranks).map(this::length).max().orElseThrow();
  }

  Span documentOf(long token) {
    int index = documentIndex(token);
    return new Span(offsets[index], offsets[index + 1]);
  }

  /** The offsets of the documents' parts within some tokens; none if these are of one document. */
  List<Integer> offsetsWithin(Span span) {
    int first = documentIndex(span.from());
    int last = documentIndex(span.to() - 1);
    return first == last
        ? List.of()
        : IntStream.rangeClosed(first, last + 1)
            .mapToObj(i -> (int) Math.max(Math.min(offsets[i], span.to()) - span.from(), 0))
            .toList();
  }

  void gather(Tensor whole, int rank, Tensor shard) {
    pieces(rank).forEach(piece -> piece.shard().of(shard).copyFrom(piece.whole().of(whole)));
  }

  void scatter(Tensor shard, int rank, Tensor whole) {
    pieces(rank).forEach(piece -> piece.whole().of(whole).copyFrom(piece.shard().of(shard)));
  }

  static void requireTokens(String name, Tensor tensor, int tokens) {
    require(
        requireNonNull(tensor, name + " is null").rank() > TOKEN_AXIS
            && tensor.size(TOKEN_AXIS) == tokens,
        "%s is %s; expected [B, %s, ...]",
        name,
        tensor,
        tokens);
  }

  private int documentIndex(long token) {
    int found = Arrays.binarySearch(offsets, (int) token);
    return found >= 0 ? found : -found - 2;
  }
}
