package org.flashattn.distributed;

import static java.util.Objects.requireNonNull;
import static org.flashattn.distributed.Checks.require;

import java.util.function.BiFunction;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionResult;
import org.flashattn.Tensor;

/**
 * Self-attention over a sequence of which each rank of a {@link Group} holds a shard, and gets its
 * shard of the result. {@link Group#ring} and {@link Group#allToAll} make one. It keeps nothing
 * between calls, so it may serve all layers of a model.
 */
public final class ShardedAttention {
  private final Group group;
  private final BiFunction<Attention, Sharding, Form> forms;
  private final Attention attention;
  private final Sharding sharding;

  ShardedAttention(
      Group group,
      BiFunction<Attention, Sharding, Form> forms,
      Attention attention,
      Sharding sharding) {
    this.group = group;
    this.forms = forms;
    this.attention = attention;
    this.sharding = sharding;
  }

  /**
   * Runs forward, together with the other ranks.
   *
   * @param inputs this rank's shard
   * @return its shard of the output and the log-sum-exp, freed when they or the stream are closed
   * @throws IllegalArgumentException if a rank's arguments are bad, or differ from another's
   * @throws RankFailureException if a rank has failed
   */
  public AttentionResult forward(ShardInputs inputs) {
    return group.call(
        terms -> {
          Form form = validate("forward", inputs, terms);
          return (wire, scratch) -> {
            Outputs into = Outputs.result(scratch, inputs.q.type(), inputs.outputShape());
            form.forward(wire, scratch, inputs, into);
            return into.asResult();
          };
        });
  }

  /**
   * Runs backward, together with the other ranks.
   *
   * @param inputs what forward read on this rank
   * @param result what it returned
   * @param resultGradient the loss's gradient by this rank's output and, optionally, log-sum-exp
   * @return this rank's shard of the gradients of q, k and v, freed when they or the stream are
   *     closed. That of any sinks is already the sum over all ranks
   * @throws IllegalArgumentException if a rank's arguments are bad, or differ from another's
   * @throws RankFailureException if a rank has failed
   */
  public AttentionGradients backward(
      ShardInputs inputs, AttentionResult result, AttentionResult resultGradient) {
    return group.call(
        terms -> {
          Form form = validate("backward", inputs, terms);
          attention.explainBackward(group.stream(), inputs.asDense(), result, resultGradient);
          Outputs gradient = Outputs.of(resultGradient);
          terms.presence("d_lse", gradient.lse());
          return (wire, scratch) -> {
            AttentionGradients into =
                AttentionGradients.of(
                    scratch.resultLike(inputs.q),
                    scratch.resultLike(inputs.k),
                    scratch.resultLike(inputs.v));
            SinkTerms dSinks = new SinkTerms(scratch);
            form.backward(
                wire,
                scratch,
                new Form.Backward(inputs, Outputs.of(result), gradient, into, dSinks));
            Tensor sinks = inputs.heads.sinks();
            return sinks == null ? into : into.withSinks(dSinks.total(wire, sinks));
          };
        });
  }

  private Form validate(String pass, ShardInputs inputs, Terms terms) {
    requireNonNull(inputs, "inputs is null");
    int ranks = requireNonNull(sharding, "sharding is null").ranks();
    require(ranks == group.size(), "sharding has %s ranks; expected %s", ranks, group.size());
    Form form = forms.apply(attention, sharding);
    terms.add("call", form.name() + ", " + pass).add("attention", attention);
    terms.add("sharding", sharding);
    validate("q", inputs.q, inputs, terms);
    validate("k", inputs.k, inputs, terms);
    validate("v", inputs.v, inputs, terms);
    inputs.heads.describe(terms);
    require(
        !sharding.isPacked() || inputs.q.size(0) == 1,
        "q is %s; expected a batch of 1 for packed documents",
        inputs.q);
    attention.explain(group.stream(), inputs.asDense());
    form.check(inputs);
    return form;
  }

  private void validate(String name, Tensor tensor, ShardInputs inputs, Terms terms) {
    Checks.floatingRows(name, tensor);
    require(tensor.type() == inputs.q.type(), "%s is %s; expected q's type", name, tensor);
    Sharding.requireTokens(name, tensor, sharding.length(group.rank()));
    terms.shard(name, tensor);
  }
}
