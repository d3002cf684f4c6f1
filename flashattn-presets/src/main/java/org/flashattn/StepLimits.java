package org.flashattn;

import static org.flashattn.CacheSettings.requireWithin;

import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** The largest step that a batch takes. */
record StepLimits(int maxSequences, int maxTokens, int maxLength) {
  /** Returns each sequence's row, or throws unless they are distinct and within the limits. */
  Map<SequenceState, Integer> admit(List<SequenceState> sequences, int[] tokens) {
    requireWithin("the number of sequences", sequences.size(), 0, maxSequences);
    if (tokens.length != sequences.size()) {
      throw new IllegalArgumentException(
          "newTokens has %s entries; expected %s, one for each sequence"
              .formatted(tokens.length, sequences.size()));
    }
    Map<SequenceState, Integer> rows = new HashMap<>();
    long total = 0;
    for (int i = 0; i < tokens.length; i++) {
      int length = sequences.get(i).length();
      if (rows.put(sequences.get(i), i) != null) {
        throw new IllegalArgumentException(
            "sequences[%s] repeats an earlier one; expected distinct sequences".formatted(i));
      }
      if (tokens[i] < 0 || tokens[i] > maxLength - length) {
        throw new IllegalArgumentException(
            "newTokens[%s] is %s, on top of %s; expected 0 or more, up to a maxLength of %s"
                .formatted(i, tokens[i], length, maxLength));
      }
      total += tokens[i];
    }
    if (total > maxTokens) {
      throw new IllegalArgumentException(
          "newTokens adds up to %s; expected at most maxTokens, %s".formatted(total, maxTokens));
    }
    return rows;
  }
}
