package org.flashattn;

import java.util.SplittableRandom;

/**
 * The description of a block mask or of block lists.
 *
 * @param queries in a block
 * @param keys in a block
 * @param share of the blocks that are kept where the pattern leaves it to chance
 * @param isBroadcast whether one sequence's blocks stand for all
 */
record Blocks(
    int queries,
    int keys,
    boolean areLists,
    Pattern pattern,
    double share,
    Heads heads,
    boolean isBroadcast,
    Arrangement arrangement) {

  /** The query heads that have a row in common. */
  enum Heads {
    EACH,
    GROUP,
    ALL;

    int rows(Problem problem) {
      return this == EACH ? problem.queryHeads : this == GROUP ? problem.keyHeads : 1;
    }
  }

  /** Which blocks are kept. */
  enum Pattern {
    CHANCE,
    /** Some rows keep nothing, nor do whole tiles of queries, and no row keeps some of the keys. */
    HOLES,
    /** Every row also keeps the first block and the last. */
    ENDS,
    /** No row keeps more than a quarter of the blocks. */
    SHORT
  }

  static Blocks mask(int queries, int keys) {
    return new Blocks(
        queries, keys, false, Pattern.CHANCE, 0.5, Heads.EACH, false, Arrangement.PACKED);
  }

  static Blocks lists(int queries, int keys) {
    return mask(queries, keys).asLists(true);
  }

  /** Lists of single queries, from empty ones to full ones. */
  static Blocks shortLists(int keys) {
    return lists(1, keys).pattern(Pattern.SHORT).share(0.25);
  }

  Blocks asLists(boolean areLists) {
    return new Blocks(queries, keys, areLists, pattern, share, heads, isBroadcast, arrangement);
  }

  Blocks pattern(Pattern pattern) {
    return new Blocks(queries, keys, areLists, pattern, share, heads, isBroadcast, arrangement);
  }

  Blocks share(double share) {
    return new Blocks(queries, keys, areLists, pattern, share, heads, isBroadcast, arrangement);
  }

  Blocks heads(Heads heads) {
    return new Blocks(queries, keys, areLists, pattern, share, heads, isBroadcast, arrangement);
  }

  Blocks broadcast(boolean isBroadcast) {
    return new Blocks(queries, keys, areLists, pattern, share, heads, isBroadcast, arrangement);
  }

  Blocks arranged(Arrangement arrangement) {
    return new Blocks(queries, keys, areLists, pattern, share, heads, isBroadcast, arrangement);
  }

  /** That of the mask. */
  long[] shape(Problem problem) {
    long[] full = Table.fullShape(problem);
    return new long[] {
      isBroadcast ? 1 : full[0], heads.rows(problem), count(full[2], queries), count(full[3], keys)
    };
  }

  /** Whether a row keeps one of so many blocks. */
  boolean draw(SplittableRandom random, int row, int block, int blocks) {
    boolean byChance = random.nextDouble() < share;
    return switch (pattern) {
      case CHANCE, SHORT -> byChance;
      case HOLES -> byChance && row % 7 != 3 && row * queries / 192 != 1 && block * keys / 256 != 1;
      case ENDS -> byChance || block == 0 || block == blocks - 1;
    };
  }

  /** How many blocks cover some tokens. */
  static int count(long tokens, int block) {
    return (int) ((tokens + block - 1) / block);
  }

  @Override
  public String toString() {
    return "block %s %s %s, rows for %s%s, %s"
        .formatted(
            areLists ? "lists" : "mask",
            pattern,
            share,
            heads,
            isBroadcast ? ", broadcast" : "",
            arrangement);
  }
}
