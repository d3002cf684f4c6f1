package org.flashattn.distributed;

import static org.flashattn.DataType.FP32;

import java.util.List;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.Softmax;
import org.flashattn.Tensor;

/**
 * Ring attention. Each step starts its transfer, queues its blocks, and only then waits for the
 * transfer. Results and gradients are accumulated in fp32.
 */
final class Ring implements Form {
  private final Attention attention;
  private final Sharding sharding;
  private final RingSchedule schedule;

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
    // The result so far, and a block's, stacked as a merge takes them.
    Outputs parts = Outputs.temporary(scratch, FP32, Outputs.stacked(2, inputs.outputShape()));
    Circuit circuit = new Circuit(wire, schedule, inputs);
    for (int step = 0; step < circuit.steps; step++) {
      Transport.Transfer transfer = circuit.pass(step, List.of(), List.of());
      for (Block block : schedule.blocks(wire.rank(), step)) {
        Span rows = block.queries();
        // The final result's memory is free until the end.
        Outputs partial = into.map(rows::of);
        block.forward(scratch, attention, circuit.inputs(step), partial);
        Outputs pair = parts.map(stack -> stack.slice(2, rows.from(), rows.to()));
        if (block.isOnDiagonal()) {
          pair.part(0).copyFrom(partial);
        } else {
          pair.part(1).copyFrom(partial);
          Softmax.merge(scratch.stream(), pair.asResult(), pair.part(0).asResult());
        }
      }
      transfer.await();
    }
    into.copyFrom(parts.part(0));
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
    Tensor blockDk = scratch.like(inputs.k, sharding.longestPiece());
    Tensor blockDv = scratch.like(inputs.v, sharding.longestPiece());
    Relay summed = new Relay(wire, "summed", FP32, sharding, inputs);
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
      Tensor dk = cleared(summed.k(owner), zero);
      Tensor dv = cleared(summed.v(owner), zero);
      for (Block block : schedule.blocks(wire.rank(), step)) {
        Span keys = block.keys();
        AttentionGradients terms =
            AttentionGradients.of(
                block.queries().of(into.q()), keys.roomIn(blockDk), keys.roomIn(blockDv));
        block.backward(
            scratch,
            attention.mergedLse(),
            circuit.inputs(step),
            pass.result(),
            pass.gradient(),
            terms,
            () -> pass.dSinks().next(heads));
        block.queries().of(dq).add(terms.q());
        keys.of(dk).add(terms.k());
        keys.of(dv).add(terms.v());
      }
      transfer.await();
      if (step > 0) {
        dk.add(arriving.k(owner));
        dv.add(arriving.v(owner));
      }
      Relay sent = leaving;
      leaving = summed;
      summed = sent;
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
