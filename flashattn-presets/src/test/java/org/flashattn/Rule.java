package org.flashattn;

import java.util.Arrays;
import org.flashattn.Blocks.Heads;

/** The description of a selection of blocks. Each setter returns this object. */
final class Rule {
  final int block;

  /** How many earlier blocks a query picks by their scores. */
  final int best;

  int first;
  int newest;
  int denseBelow;
  boolean isLearned;

  /** Whether the data leaves no score to rounding, so that ties are ties. */
  boolean hasExactScores;

  /** Null leaves the lists' heads to the library. */
  Heads heads;

  Arrangement arrangement = Arrangement.PACKED;

  private final boolean isShared;
  private boolean isDecoding;

  private Rule(int block, int best, boolean isShared) {
    this.block = block;
    this.best = best;
    this.isShared = isShared;
    first = isShared ? 1 : 0;
    newest = isShared ? 2 : 1;
  }

  static Rule moba(int block, int topK) {
    return new Rule(block, topK - 1, false);
  }

  static Rule shared(int block, int topK) {
    return new Rule(block, topK, true);
  }

  Rule decoding() {
    isDecoding = true;
    return this;
  }

  Rule always(int first, int newest) {
    this.first = first;
    this.newest = newest;
    return this;
  }

  Rule denseBelow(int keys) {
    denseBelow = keys;
    return this;
  }

  Rule learned(boolean isLearned) {
    this.isLearned = isLearned;
    return this;
  }

  Rule exactScores() {
    hasExactScores = true;
    return this;
  }

  Rule heads(Heads heads) {
    this.heads = heads;
    return this;
  }

  /** Arranges the summaries, the weights and the lists. */
  Rule arranged(Arrangement arrangement) {
    this.arrangement = arrangement;
    return this;
  }

  /** The queries that share a list. */
  int queries() {
    return isShared && !isDecoding ? 128 : 1;
  }

  int listHeads(Problem problem) {
    Heads usual = isShared && isDecoding ? Heads.GROUP : Heads.EACH;
    return (heads == null ? usual : heads).rows(problem);
  }

  /** Without weights. Ragged queries with spare tokens get packed lists. */
  BlockSelection selection(Problem problem) {
    BlockSelection selection = selection();
    int longest = Arrays.stream(problem.queries.lengths()).max().orElse(0);
    return isDecoding || problem.queries.spare() == 0
        ? selection.maxQueries(Math.max(longest, 1))
        : selection;
  }

  /** Sets only what differs from the documented defaults, so that these are tested. */
  private BlockSelection selection() {
    BlockSelection selection =
        isShared ? BlockSelection.shared(block, best) : BlockSelection.moba(block, best + 1);
    Rule defaults = new Rule(block, best, isShared);
    selection = first == defaults.first ? selection : selection.firstBlocks(first);
    selection = newest == defaults.newest ? selection : selection.newestBlocks(newest);
    selection = denseBelow == 0 ? selection : selection.denseBelow(denseBelow);
    return isDecoding ? selection.forDecoding() : selection;
  }

  @Override
  public String toString() {
    return selection()
        + (isLearned ? ", learned" : "")
        + (heads == null ? "" : ", lists for " + heads)
        + (arrangement == Arrangement.PACKED ? "" : ", " + arrangement);
  }
}
