package org.flashattn.distributed;

import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import java.util.stream.IntStream;
import org.flashattn.distributed.Sharding.Piece;

/** What each rank computes at each step of the ring. At step s, rank r has rank r - s's keys. */
record RingSchedule(Sharding sharding, Options options) {
  /** The rank so many places further on. */
  int after(int rank, int places) {
    return Math.floorMod(rank + places, sharding.ranks());
  }

  /** The ring ends early if no rank sees anything of the shards that would come later. */
  int steps() {
    int steps = sharding.ranks();
    while (steps > 1 && isIdle(steps - 1)) {
      steps--;
    }
    return steps;
  }

  /** Those on the diagonal come first. Queries and keys that see nothing of each other are cut. */
  List<Block> blocks(int rank, int step) {
    List<Block> blocks = new ArrayList<>();
    for (Piece queries : sharding.pieces(rank)) {
      for (Piece keys : sharding.pieces(after(rank, -step))) {
        if (queries.equals(keys)) {
          blocks.add(0, Block.onDiagonal(keys.shard(), sharding.offsetsWithin(keys.whole())));
        } else {
          offDiagonal(queries, keys).ifPresent(blocks::add);
        }
      }
    }
    return blocks;
  }

  private boolean isIdle(int step) {
    return IntStream.range(0, sharding.ranks()).allMatch(rank -> blocks(rank, step).isEmpty());
  }

  private Optional<Block> offDiagonal(Piece queries, Piece keys) {
    // Two pieces share at most one document: that of the later one's first token.
    Span document = sharding.documentOf(Math.max(queries.whole().from(), keys.whole().from()));
    Span q = queries.whole().within(document);
    Span k = keys.whole().within(document);
    Span seeing = q.within(new Span(k.from() - options.right(), k.to() + options.left()));
    Span seen = k.within(new Span(q.from() - options.left(), q.to() + options.right()));
    if (seeing.isEmpty() || seen.isEmpty()) {
      return Optional.empty();
    }
    long diagonal = seeing.from() - seen.from();
    return Optional.of(new Block(queries.inShard(seeing), keys.inShard(seen), diagonal, List.of()));
  }
}
