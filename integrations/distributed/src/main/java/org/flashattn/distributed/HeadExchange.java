package org.flashattn.distributed;

import java.util.ArrayList;
import java.util.List;
import java.util.function.IntFunction;
import org.flashattn.DataType;
import org.flashattn.Tensor;

/**
 * Trades a rank's tokens of all heads for its heads of all tokens, and back. A rank gets whole key
 * heads, with their query heads. Tensors are [B, tokens, heads, ...].
 */
record HeadExchange(Wire wire, Scratch scratch, Sharding sharding, long keyHeads) {
  private static final int HEAD_AXIS = 2;

  /** A rank's share of the query heads or the key heads, given how many there are. */
  Span heads(int rank, long all) {
    Span keys = Span.part(keyHeads, rank, wire.size());
    long group = all / keyHeads;
    return new Span(keys.from() * group, keys.to() * group);
  }

  /** For this rank's heads of all tokens. */
  Tensor room(Tensor shard) {
    return scratch.like(headsOf(shard, wire.rank()), sharding.tokens());
  }

  Tensor toHeads(Tensor shard) {
    Tensor whole = room(shard);
    List<Message> sends = byHeads(shard);
    List<Message> receives = byTokens(whole);
    sends.forEach(send -> send.tensor().copyFrom(headsOf(shard, send.peer())));
    wire.start(sends, receives).await();
    receives.forEach(received -> sharding.scatter(received.tensor(), received.peer(), whole));
    return whole;
  }

  void toTokens(Tensor whole, Tensor shard) {
    List<Message> sends = byTokens(whole);
    List<Message> receives = byHeads(shard);
    sends.forEach(send -> sharding.gather(whole, send.peer(), send.tensor()));
    wire.start(sends, receives).await();
    receives.forEach(received -> headsOf(shard, received.peer()).copyFrom(received.tensor()));
  }

  private Tensor headsOf(Tensor shard, int rank) {
    Span heads = heads(rank, shard.size(HEAD_AXIS));
    return shard.slice(HEAD_AXIS, heads.from(), heads.to());
  }

  /** Room for each rank's heads of this rank's tokens. */
  private List<Message> byHeads(Tensor shard) {
    return cut("by heads", shard.type(), shard.elements(), peer -> headsOf(shard, peer).shape());
  }

  /** Room for each rank's tokens of this rank's heads. */
  private List<Message> byTokens(Tensor whole) {
    return cut(
        "by tokens",
        whole.type(),
        whole.elements(),
        peer -> Span.shapeWith(sharding.length(peer), whole));
  }

  private List<Message> cut(String role, DataType type, long elements, IntFunction<long[]> shapes) {
    Tensor buffer = wire.buffer(role, type, elements);
    List<Message> messages = new ArrayList<>();
    long used = 0;
    for (int peer = 0; peer < wire.size(); peer++) {
      Tensor part = Wire.packed(buffer, used, shapes.apply(peer));
      messages.add(new Message(peer, part));
      used += part.elements();
    }
    return messages;
  }
}
