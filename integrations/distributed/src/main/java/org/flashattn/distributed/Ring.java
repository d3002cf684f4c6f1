package org.flashattn.distributed;

import static org.flashattn.DataType.FP32;

import java.util.ArrayList;
import java.util.List;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.Tensor;

/**
 * Ring attention. Each step starts its transfer, queues its blocks, and only then waits for the
 * transfer. Results and gradients are accumulated in fp32.
 */
final class Ring implements Form {
  private final Attention attention;
  private final Sharding sharding;
  private final RingSchedule schedule;

  /** A block's terms of dk and dv, while the sums of the ranks before are on their way. */
  private record KeyTerms(Span keys, Tensor dk, Tensor dv) {
    void moveInto(Tensor keySums, Tensor valueSums) {
      try (dk;
          dv) {
        keys.of(keySums).add(dk);
        keys.of(valueSums).add(dv);
      }
    }
  }

  Ring(Attention attention, Sharding sharding) {
    this.attention = attention;
    this.sharding = sharding;
    schedule = new RingSchedule(sharding, Options.of(attention, name()));
  }

  @Override
  public String name() {
    return "ring attention";
  }

  @Override
  public void forward(Wire wire, Scratch scratch, ShardInputs inputs, Outputs into) {
    RunningResult result = new RunningResult(scratch, inputs.outputShape());
    Circuit circuit = new Circuit(wire, schedule, inputs);
    for (int step = 0; step < circuit.steps; step++) {
      Transport.Transfer transfer = circuit.pass(step, List.of(), List.of());
      for (Block block : schedule.blocks(wire.rank(), step)) {
        Span rows = block.queries();
        // The final result's memory is free until the end.
        Outputs partial = into.map(rows::of);
        block.forward(scratch, attention, circuit.inputs(step), partial);
        if (block.isOnDiagonal()) {
          result.of(rows).copyFrom(partial);
        } else {
          result.merge(rows, partial);
        }
      }
      transfer.await();
    }
    into.copyFrom(result.of(new Span(0, inputs.q.size(Span.TOKEN_AXIS))));
  }

  /**
   * A shard's gradients follow it round the ring a step later, so that they too travel while blocks
   * are computed. Only their last way, back to their owner, is not hidden.
   */
  @Override
  public void backward(Wire wire, Scratch scratch, Backward pass) {
    ShardInputs inputs = pass.inputs();
    AttentionGradients into = pass.into();
    Tensor zero = scratch.tensor(FP32, 1).copyFrom(new float[] {0});
    Tensor dq = cleared(scratch.tensor(FP32, inputs.q.shape()), zero);
    Relay leaving = new Relay(wire, "leaving", FP32, sharding, inputs);
    Relay arriving = new Relay(wire, "arriving", FP32, sharding, inputs);
    Span heads = new Span(0, inputs.q.size(2));
    Circuit circuit = new Circuit(wire, schedule, inputs);
    for (int step = 0; step < circuit.steps; step++) {
      int owner = circuit.owner(step);
      Transport.Transfer transfer =
          step == 0
              ? circuit.pass(step, List.of(), List.of())
              : circuit.pass(
                  step,
                  leaving.messages(circuit.next(), circuit.owner(step - 1)),
                  arriving.messages(circuit.previous(), owner));
      List<KeyTerms> waiting = new ArrayList<>();
      for (Block block : schedule.blocks(wire.rank(), step)) {
        Span keys = block.keys();
        AttentionGradients terms =
            AttentionGradients.of(
                block.queries().of(into.q()),
                scratch.like(inputs.k, keys.length()),
                scratch.like(inputs.v, keys.length()));
        block.backward(
            scratch,
            attention.mergedLse(),
            circuit.inputs(step),
            pass.result(),
            pass.gradient(),
            terms,
            () -> pass.dSinks().next(heads));
        block.queries().of(dq).add(terms.q());
        waiting.add(new KeyTerms(keys, terms.k(), terms.v()));
      }
      transfer.await();
      if (step == 0) {
        cleared(arriving.k(owner), zero);
        cleared(arriving.v(owner), zero);
      }
      for (KeyTerms terms : waiting) {
        terms.moveInto(arriving.k(owner), arriving.v(owner));
      }
      Relay sent = leaving;
      leaving = arriving;
      arriving = sent;
    }
    int rank = wire.rank();
    int lastOwner = circuit.owner(circuit.steps - 1);
    int lastHolder = schedule.after(rank, circuit.steps - 1);
    Transport.Transfer home =
        wire.start(leaving.messages(lastOwner, lastOwner), arriving.messages(lastHolder, rank));
    into.q().copyFrom(dq);
    home.await();
    into.k().copyFrom(arriving.k(rank));
    into.v().copyFrom(arriving.v(rank));
  }

  private static Tensor cleared(Tensor sum, Tensor zero) {
    return sum.copyFrom(zero.broadcast(sum.shape()));
  }
}
