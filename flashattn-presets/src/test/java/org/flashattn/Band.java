package org.flashattn;

/** The keys from {@code first} to before {@code end}, which a query's position lets it see. */
record Band(int first, int end) {
  /** Beyond any position, and far from overflow. */
  private static final long FAR = 1L << 50;

  static Band of(Problem problem, int sequence, int query) {
    long position = query + problem.diagonalOf(sequence);
    long last = problem.causal ? position : FAR;
    if (problem.right != null) {
      last = Math.min(last, position + Math.min(problem.right, FAR));
    }
    if (problem.chunk != null) {
      last = Math.min(last, chunkStart(problem, position) + problem.chunk - 1);
    }
    int keys = problem.keys.lengths()[sequence];
    long first = Math.min(Math.max(leftmost(problem, position), 0), keys);
    return new Band((int) first, (int) Math.max(first, Math.min(last + 1, keys)));
  }

  /** The least position that is visible from another. */
  static long leftmost(Problem problem, long position) {
    long first = problem.left == null ? -FAR : position - Math.min(problem.left, FAR);
    return problem.chunk == null ? first : Math.max(first, chunkStart(problem, position));
  }

  int size() {
    return end - first;
  }

  private static long chunkStart(Problem problem, long position) {
    return position - Math.floorMod(position, problem.chunk);
  }
}
