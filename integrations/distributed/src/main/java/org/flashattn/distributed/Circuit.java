package org.flashattn.distributed;

import java.util.ArrayList;
import java.util.List;

/** The keys and values going round the ring: one shard to compute with, and the next in flight. */
final class Circuit {
  final int steps;
  private final Wire wire;
  private final RingSchedule schedule;
  private final ShardInputs own;
  private final List<Relay> relays;

  Circuit(Wire wire, RingSchedule schedule, ShardInputs own) {
    this.wire = wire;
    this.schedule = schedule;
    this.own = own;
    steps = schedule.steps();
    relays =
        List.of(
            new Relay(wire, "even", own.k.type(), schedule.sharding(), own),
            new Relay(wire, "odd", own.k.type(), schedule.sharding(), own));
    relay(0).k(wire.rank()).copyFrom(own.k);
    relay(0).v(wire.rank()).copyFrom(own.v);
  }

  int next() {
    return schedule.after(wire.rank(), 1);
  }

  int previous() {
    return schedule.after(wire.rank(), -1);
  }

  /** Whose keys are here at a step. */
  int owner(int step) {
    return schedule.after(wire.rank(), -step);
  }

  /** This rank's queries, with those keys. */
  ShardInputs inputs(int step) {
    Relay here = relay(step);
    return new ShardInputs(own.q, here.k(owner(step)), here.v(owner(step)), own.heads);
  }

  /** Starts to pass a step's keys on, and to fetch the next step's, with some further messages. */
  Transport.Transfer pass(int step, List<Message> furtherSends, List<Message> furtherReceives) {
    List<Message> sends = new ArrayList<>(furtherSends);
    List<Message> receives = new ArrayList<>(furtherReceives);
    if (step + 1 < steps) {
      sends.addAll(relay(step).messages(next(), owner(step)));
      receives.addAll(relay(step + 1).messages(previous(), owner(step + 1)));
    }
    return sends.isEmpty() ? () -> {} : wire.start(sends, receives);
  }

  private Relay relay(int step) {
    return relays.get(step % 2);
  }
}
