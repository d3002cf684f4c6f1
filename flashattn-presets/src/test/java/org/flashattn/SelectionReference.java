package org.flashattn;

import static org.assertj.core.api.Assertions.assertThat;

import java.util.Arrays;
import java.util.BitSet;
import java.util.Comparator;
import java.util.List;
import java.util.Objects;
import java.util.stream.IntStream;

/**
 * Holds block lists to a rule, with scores in fp64. Where rounding may decide between blocks either
 * is accepted, so each list lies between the blocks that it must have and those that it may have.
 */
final class SelectionReference {
  private final Workload data;
  private final Problem problem;
  private final Rule rule;
  private final SummaryReference summaries;
  private final double summaryRoundoff;

  /** {@code summaryRoundoff} is the relative error with which summaries may enter a score. */
  SelectionReference(Workload data, Rule rule, SummaryReference summaries, double summaryRoundoff) {
    this.data = data;
    this.problem = data.problem;
    this.rule = rule;
    this.summaries = summaries;
    this.summaryRoundoff = summaryRoundoff;
  }

  /** Checks all lists, of which those of no query must be empty. */
  void verify(BlockData lists, long[] shape, String context) {
    int heads = (int) shape[1];
    int rows = (int) shape[2];
    List<String> failures =
        IntStream.range(0, problem.batch() * heads * rows)
            .parallel()
            .mapToObj(n -> check(lists, n / rows / heads, n / rows % heads, heads, n % rows))
            .filter(Objects::nonNull)
            .toList();
    assertThat(failures.subList(0, Math.min(failures.size(), 4)))
        .as("%s: the first of %s wrong lists", context, failures.size())
        .isEmpty();
  }

  /** Says what is wrong with a list; or returns null. */
  private String check(BlockData lists, int b, int listHead, int listHeads, int row) {
    int heads = problem.queryHeads / listHeads;
    int firstQuery = row * rule.queries();
    int end = Math.min(firstQuery + rule.queries(), problem.queries.lengths()[b]);
    BitSet actual = lists.keptBy(b, listHead * heads, firstQuery);
    Bounds bounds = new Bounds();
    for (int head = listHead * heads; head < (listHead + 1) * heads; head++) {
      for (int query = firstQuery; query < end; query++) {
        bounds.add(b, query, head);
      }
    }
    return bounds.admit(actual)
        ? null
        : "sequence %s, head %s, row %s has %s; expected all of %s, and of %s at most %s in all"
            .formatted(b, listHead, row, actual, bounds.must, bounds.may, bounds.most);
  }

  /** What the queries that share a list ask of it. */
  private final class Bounds {
    private final BitSet must = new BitSet();
    private final BitSet may = new BitSet();
    private int least;
    private int most;

    void add(int b, int query, int head) {
      int keys = problem.keys.lengths()[b];
      long position = query + problem.diagonalOf(b);
      if (position < 0 || keys == 0) {
        return;
      }
      int own = (int) Math.min(position, keys - 1L) / rule.block;
      BitSet always = new BitSet();
      boolean takesAll = keys < rule.denseBelow || own <= rule.best;
      always.set(0, takesAll ? own : Math.min(rule.first, own));
      always.set(Math.max(own + 1 - rule.newest, 0), own + 1);
      must.or(always);
      may.or(always);
      least = Math.max(least, Math.min(rule.best, own) + 1);
      most += always.cardinality() + rule.best;
      if (!takesAll && rule.best > 0) {
        addBest(b, query, head, own);
      }
    }

    boolean admit(BitSet actual) {
      int size = actual.cardinality();
      return must.stream().allMatch(actual::get)
          && actual.stream().allMatch(may::get)
          && size >= least
          && size <= most;
    }

    private void addBest(int b, int query, int head, int own) {
      double[] low = new double[own];
      double[] high = new double[own];
      int queryAt = data.q.at(b, query, head);
      for (int n = 0; n < own; n++) {
        int at = summaries.at(b, n, problem.keyHeadOf(head));
        double score = 0;
        double error = 0;
        for (int c = 0; c < problem.headSize; c++) {
          double q = data.q.data[queryAt + c];
          double summary = summaries.value[at + c];
          score += q * summary;
          error +=
              Math.abs(q)
                  * (summaryRoundoff * Math.abs(summary)
                      + SummaryReference.ERROR * summaries.magnitude[at + c]);
        }
        low[n] = Double.isNaN(score) ? Double.NEGATIVE_INFINITY : score;
        high[n] = low[n];
        if (!rule.hasExactScores && !Double.isNaN(score)) {
          low[n] -= error;
          high[n] += error;
        }
      }
      if (rule.hasExactScores) {
        takeBest(low);
      } else {
        takeNearlyBest(low, high);
      }
    }

    /** The sort is stable, so that the lower number wins a tie. */
    private void takeBest(double[] scores) {
      IntStream.range(0, scores.length)
          .boxed()
          .sorted(Comparator.comparingDouble(n -> -scores[n]))
          .limit(rule.best)
          .forEach(must::set);
      may.or(must);
    }

    private void takeNearlyBest(double[] low, double[] high) {
      double bestOfTheRest = largest(high, rule.best + 1);
      double worstOfTheBest = largest(low, rule.best);
      for (int n = 0; n < low.length; n++) {
        must.set(n, must.get(n) || low[n] > bestOfTheRest);
        may.set(n, may.get(n) || high[n] >= worstOfTheBest);
      }
    }
  }

  /** The number of a rank, counted from 1. */
  private static double largest(double[] numbers, int rank) {
    double[] sorted = numbers.clone();
    Arrays.sort(sorted);
    return sorted[sorted.length - rank];
  }
}
