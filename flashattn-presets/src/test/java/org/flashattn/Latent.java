package org.flashattn;

import static org.flashattn.Arrangement.PACKED;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import org.flashattn.CacheFormat.Per;

/** Problems in the shape of a DeepSeek-style model's latent attention. */
final class Latent {
  static final CacheFormat FP8 = CacheFormat.of(DataType.E4M3, Per.TENSOR);
  static final CacheFormat MLA656 = CacheFormat.of(DataType.MLA656, Per.NONE);

  /** Each fills a GPU worker of another size with one query. */
  static final List<Integer> HEADS = List.of(16, 32, 64);

  /** How many kinds of cache {@link #inTurn} has. */
  static final int KINDS = 5;

  private Latent() {}

  /** One key head of 576 channels, whose first 512 are its value. */
  static Problem of(Problem problem, int heads) {
    return problem.heads(heads, 1).latent(576, 512);
  }

  /** Causal attention over a cache. */
  static Problem decoding(int heads, int queries, Side keys) {
    return of(Problem.decoding(queries, keys), heads);
  }

  /** The same number of queries for each sequence of a cache, each with a list of its keys. */
  static Problem listing(int heads, int queries, Side keys, Indices indices) {
    return decoding(heads, queries, keys).causal(false).indices(indices);
  }

  /**
   * Gives a problem one of the kinds of cache that have a tuned GPU kernel. The type of q, and
   * whether it comes in parts, change with the turn too.
   */
  static Problem inTurn(int turn, Problem problem) {
    switch (turn % KINDS) {
      case 0 -> {}
      case 1 -> problem.cache(MLA656);
      case 2 -> problem.cache(FP8);
      case 3 -> problem.latent(512, 512);
      default -> problem.latent(512, 512).cache(FP8);
    }
    if (problem.headSize > problem.valueSize && turn % 3 == 1) {
      problem.rotaryQueries(PACKED);
    }
    return problem.type(Variants.sixteenBit(turn)).tuned();
  }

  /** Gives the problems the kinds of cache one after the other. */
  static List<Problem> inTurn(List<Problem> problems) {
    for (int n = 0; n < problems.size(); n++) {
      inTurn(n, problems.get(n));
    }
    return problems;
  }

  /** A copy of a problem for each of {@link #HEADS} with each of the first few kinds of cache. */
  static List<Problem> variants(int kinds, Supplier<Problem> problem) {
    List<Problem> problems = new ArrayList<>();
    for (int size = 0; size < HEADS.size(); size++) {
      for (int kind = 0; kind < kinds; kind++) {
        problems.add(inTurn(size * KINDS + kind, of(problem.get(), HEADS.get(size))));
      }
    }
    return problems;
  }

  /** Likewise with every kind of cache, and in both types. */
  static List<Problem> variants(Supplier<Problem> problem) {
    List<Problem> problems = new ArrayList<>();
    for (DataType type : List.of(DataType.FP16, DataType.BF16)) {
      variants(KINDS, problem).forEach(variant -> problems.add(variant.type(type)));
    }
    return problems;
  }
}
