package org.flashattn;

import java.util.List;

/** What a cache knows of one sequence. Its stream's lock guards it. */
final class SequenceState {
  /** One for each of the cache's pools, all of one length. */
  final List<Chain> chains;

  /** Null for a sequence that takes no part in the prefix cache. */
  final String scope;

  /** How many of the first tokens are known to have been appended in every layer. */
  int appended;

  boolean freed;

  SequenceState(List<Chain> chains, String scope, int appended) {
    this.chains = chains;
    this.scope = scope;
    this.appended = appended;
  }

  int length() {
    return chains.get(0).length();
  }

  static List<Chain> chainsIn(int pool, List<SequenceState> sequences) {
    return sequences.stream().map(sequence -> sequence.chains.get(pool)).toList();
  }
}
