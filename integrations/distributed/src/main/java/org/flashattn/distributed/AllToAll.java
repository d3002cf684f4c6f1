package org.flashattn.distributed;

import org.flashattn.Attention;
import org.flashattn.AttentionGradients;

/** Each rank makes one plain call, over all tokens of some heads. */
final class AllToAll implements Form {
  private final Attention attention;
  private final Sharding sharding;
  private final Block block;

  AllToAll(Attention attention, Sharding sharding) {
    this.attention = Options.of(attention, name(), "chunk").attention();
    this.sharding = sharding;
    Span tokens = new Span(0, sharding.tokens());
    block = Block.onDiagonal(tokens, sharding.offsetsWithin(tokens));
  }

  @Override
  public String name() {
    return "all-to-all attention";
  }

  @Override
  public void check(ShardInputs inputs) {
    Checks.require(
        inputs.k.size(2) >= sharding.ranks(),
        "k is %s; expected at least %s key heads, one for each rank. The ring takes any number",
        inputs.k,
        sharding.ranks());
  }

  @Override
  public void forward(Wire wire, Scratch scratch, ShardInputs inputs, Outputs into) {
    HeadExchange exchange = new HeadExchange(wire, scratch, sharding, inputs.k.size(2));
    Outputs whole = into.map(exchange::room);
    block.forward(scratch, attention, trade(exchange, inputs), whole);
    exchange.toTokens(whole.out(), into.out());
    exchange.toTokens(whole.lse(), into.lse());
  }

  @Override
  public void backward(Wire wire, Scratch scratch, Backward pass) {
    ShardInputs inputs = pass.inputs();
    AttentionGradients into = pass.into();
    HeadExchange exchange = new HeadExchange(wire, scratch, sharding, inputs.k.size(2));
    AttentionGradients whole =
        AttentionGradients.of(
            exchange.room(into.q()), exchange.room(into.k()), exchange.room(into.v()));
    block.backward(
        scratch,
        attention,
        trade(exchange, inputs),
        pass.result().map(exchange::toHeads),
        pass.gradient().map(exchange::toHeads),
        whole,
        () -> pass.dSinks().next(exchange.heads(wire.rank(), inputs.q.size(2))));
    exchange.toTokens(whole.q(), into.q());
    exchange.toTokens(whole.k(), into.k());
    exchange.toTokens(whole.v(), into.v());
  }

  private static ShardInputs trade(HeadExchange exchange, ShardInputs inputs) {
    Span heads = exchange.heads(exchange.wire().rank(), inputs.q.size(2));
    return new ShardInputs(
        exchange.toHeads(inputs.q),
        exchange.toHeads(inputs.k),
        exchange.toHeads(inputs.v),
        inputs.heads.map(all -> all.slice(0, heads.from(), heads.to())));
  }
}
