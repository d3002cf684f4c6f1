package org.flashattn.distributed;

import java.util.Random;
import org.flashattn.Attention;
import org.flashattn.DataType;
import org.flashattn.testkit.Query;
import org.flashattn.testkit.Window;

/** Options for the library and for the reference alike. A softcap or a scale of 0 is not set. */
record Scoring(Window window, double softcap, double scale, Numbers sinks, Numbers alibi) {
  static final long ALL = Window.UNLIMITED;

  static Scoring of(long left, long right) {
    return new Scoring(new Window(left, right, 0), 0, 0, null, null);
  }

  static Scoring causal() {
    return of(ALL, 0);
  }

  /** Any options at all, for a sequence of about some length. */
  static Scoring random(Random random, int heads, int tokens) {
    long left = random.nextBoolean() ? ALL : random.nextInt(tokens);
    long right = random.nextBoolean() ? 0 : random.nextBoolean() ? ALL : random.nextInt(tokens);
    Numbers slopes = new Numbers(random, DataType.FP32, heads);
    for (int head = 0; head < heads; head++) {
      slopes.values[head] = Math.abs(slopes.values[head]) / 16;
    }
    return new Scoring(
        new Window(left, right, 0),
        random.nextInt(3) == 0 ? 2.5 : 0,
        random.nextInt(3) == 0 ? 0.11 : 0,
        random.nextBoolean() ? new Numbers(random, DataType.FP32, heads) : null,
        random.nextInt(3) == 0 ? slopes : null);
  }

  Attention attention() {
    Attention attention = window.right() == 0 ? Attention.causal() : Attention.full();
    attention = window.left() == ALL ? attention : attention.windowLeft(window.left());
    if (window.right() != 0 && window.right() != ALL) {
      attention = attention.windowRight(window.right());
    }
    attention = window.chunk() == 0 ? attention : attention.chunk(window.chunk());
    attention = softcap == 0 ? attention : attention.softcap(softcap);
    return scale == 0 ? attention : attention.scale(scale);
  }

  Query applyTo(Query query, int head, long position) {
    query.softcap(softcap).alibi(alibi == null ? 0 : alibi.values[head], position);
    query.sink(sinks == null ? Double.NEGATIVE_INFINITY : sinks.values[head]);
    return scale == 0 ? query : query.scale(scale);
  }

  @Override
  public String toString() {
    return attention() + (sinks == null ? "" : ", sinks") + (alibi == null ? "" : ", alibi");
  }
}
