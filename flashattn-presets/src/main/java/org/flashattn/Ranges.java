package org.flashattn;

import static java.util.Objects.requireNonNull;

/**
 * Makes common masks as {@linkplain AttentionInputs#ranges ranges of keys}. Each method gives a new
 * tensor on the stream's device, which all heads and layers can share.
 */
public final class Ranges {
  private Ranges() {}

  /**
   * {@return the ranges that keep each token within its own document} Add {@link Attention#causal}
   * for a decoder. Tokens after the last document see nothing.
   *
   * @param stream where to allocate them
   * @param tokens Sq and Sk
   * @param lengths for each sequence, the lengths of the documents that are packed into it
   */
  public static Tensor documents(DeviceStream stream, int tokens, int[]... lengths) {
    Table table = new Table(requireNonNull(lengths, "lengths is null").length, tokens, 1);
    for (int b = 0; b < lengths.length; b++) {
      int begin = 0;
      for (int length : requireNonNull(lengths[b], "lengths has a null")) {
        if (requireCount("a document's length", length) > tokens - begin) {
          throw new IllegalArgumentException(
              "the documents of sequence %s are too long; expected %s tokens at most in all"
                  .formatted(b, tokens));
        }
        for (int query = begin; query < begin + length; query++) {
          table.set(b, query, 0, begin, begin + length);
        }
        begin += length;
      }
    }
    return table.upload(stream);
  }

  /**
   * {@return the ranges of a prefix language model} Each token sees its sequence's whole prefix,
   * and the tokens up to its own. Use them with {@link Attention#full}.
   *
   * @param stream where to allocate them
   * @param tokens Sq and Sk
   * @param prefixLengths one for each sequence, or one for all
   */
  public static Tensor prefix(DeviceStream stream, int tokens, int... prefixLengths) {
    Table table = new Table(sequencesOf("prefixLengths", prefixLengths), tokens, 1);
    for (int b = 0; b < prefixLengths.length; b++) {
      for (int query = 0; query < tokens; query++) {
        table.set(b, query, 0, 0, Math.max(prefixLengths[b], query + 1));
      }
    }
    return table.upload(stream);
  }

  /**
   * {@return the ranges that hide each sequence's first keys} They suit any number of queries and
   * keys, and so all steps of decoding.
   *
   * @param stream where to allocate them
   * @param padding for each sequence, how many keys to hide
   */
  public static Tensor leftPadding(DeviceStream stream, int... padding) {
    Table table = new Table(sequencesOf("padding", padding), 1, 1);
    for (int b = 0; b < padding.length; b++) {
      table.set(b, 0, 0, padding[b], Integer.MAX_VALUE);
    }
    return table.upload(stream);
  }

  /**
   * {@return the ranges of a causal window that also keeps the first tokens} A sequence's last
   * query stands at its last key.
   *
   * @param stream where to allocate them
   * @param first how many keys are kept
   * @param left how many keys before its own a query sees, as in {@link Attention#windowLeft}
   * @param queries Sq
   * @param keyLengths the number of keys in each sequence, or one number for all
   */
  public static Tensor firstAndWindow(
      DeviceStream stream, int first, int left, int queries, int... keyLengths) {
    requireCount("first", first);
    requireCount("left", left);
    Table table = new Table(sequencesOf("keyLengths", keyLengths), queries, 2);
    for (int b = 0; b < keyLengths.length; b++) {
      for (int query = Math.max(queries - keyLengths[b], 0); query < queries; query++) {
        int position = keyLengths[b] - queries + query;
        table.set(b, query, 0, 0, Math.min(first, position + 1));
        table.set(b, query, 1, Math.max(position - left, 0), position + 1);
      }
    }
    return table.upload(stream);
  }

  private static int sequencesOf(String name, int[] counts) {
    for (int count : requireNonNull(counts, name + " is null")) {
      requireCount("an entry of " + name, count);
    }
    return counts.length;
  }

  private static int requireCount(String name, int count) {
    if (count < 0) {
      throw new IllegalArgumentException("%s is %s; expected 0 or more".formatted(name, count));
    }
    return count;
  }

  /** Ranges on the heap, which start out empty. */
  private static final class Table {
    private final int sequences;
    private final int queries;
    private final int count;
    private final int[] bounds;

    Table(int sequences, int queries, int count) {
      this.sequences = sequences;
      this.queries = requireCount("the number of queries", queries);
      this.count = count;
      long numbers = (long) sequences * queries;
      if (numbers > Integer.MAX_VALUE / 8) {
        throw new IllegalArgumentException(
            "there are %s queries in all; expected under 2^28".formatted(numbers));
      }
      bounds = new int[(int) numbers * count * 2];
    }

    void set(int sequence, int query, int range, int begin, int end) {
      int at = ((sequence * queries + query) * count + range) * 2;
      bounds[at] = begin;
      bounds[at + 1] = end;
    }

    Tensor upload(DeviceStream stream) {
      return Allocations.allOrNone(
          requireNonNull(stream, "stream is null"),
          allocations ->
              allocations.tensor(DataType.INT32, sequences, 1, queries, count, 2).copyFrom(bounds));
    }
  }
}
