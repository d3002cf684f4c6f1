package org.flashattn.numerics;

import java.util.Arrays;
import org.flashattn.fixtures.Problem;
import org.flashattn.fixtures.Problem.RowChoice;
import org.flashattn.fixtures.Table;

/**
 * Gives some rows of a problem scores so large that fp32 holds nothing small beside them. Two such
 * scores are either the same in any precision or far apart, so the reference stays the right
 * answer.
 */
final class HugeScores {
  /** About 1e7 and 1e30. Under a scale of 1/8, q's channels that make them are powers of two. */
  static final float LARGE = 0x1.4p23f;

  static final float VAST = 0x1.4p99f;

  private static final RowChoice LIFTED = (query, head) -> (query + head) % 3 == 0;
  private static final int CHANNELS = 16;

  /** Every type holds this and its half. */
  private static final float KEY = 320;

  private HugeScores() {}

  /** Adds a bias with {@link Table#farRows}, and clears the queries of those rows. */
  static Problem byBias(Problem problem, Table bias) {
    return problem
        .bias(bias)
        .edit(
            "q = 0 in the far rows",
            data ->
                data.q.edit(
                    (q, at, query, head) ->
                        Arrays.fill(
                            q, at, Table.isStruck(query, 0) ? at + data.q.channels : at, 0)));
  }

  /** In a third of the rows, every key has this score. */
  static Problem equal(Problem problem, double score) {
    return byProduct(problem, score, false);
  }

  /** Likewise, but a third of the keys, and all from 512 to 1,023, have half of it. */
  static Problem unequal(Problem problem, double score) {
    return byProduct(problem, score, true);
  }

  private static Problem byProduct(Problem problem, double score, boolean halves) {
    float factor = (float) (score / problem.effectiveScale() / CHANNELS / KEY);
    // A latent key's rotary channels are in no value.
    int first = problem.isLatent ? problem.valueSize : 0;
    int end = first + CHANNELS;
    return problem.edit(
        "%s scores of %.3g".formatted(halves ? "unequal" : "equal", score),
        data -> {
          data.q.edit(
              (q, at, query, head) -> {
                boolean isLifted = LIFTED.contain(query, head);
                Arrays.fill(q, at, isLifted ? at + problem.headSize : at, 0);
                Arrays.fill(q, at + first, at + end, isLifted ? factor : 0);
              });
          data.k.edit(
              (k, at, key, head) -> {
                boolean isLower = halves && (key % 3 == 1 || key / 512 == 1);
                Arrays.fill(k, at + first, at + end, isLower ? KEY / 2 : KEY);
              });
          if (data.dOut != null) {
            // This keeps dk within fp16.
            data.dOut.multiply(1f / 16);
          }
        });
  }
}
