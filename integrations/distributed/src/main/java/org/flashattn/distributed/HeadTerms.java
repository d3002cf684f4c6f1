package org.flashattn.distributed;

import static java.util.Objects.requireNonNull;

import java.util.function.UnaryOperator;
import org.flashattn.AttentionInputs;
import org.flashattn.Tensor;

/** The inputs that have one number for each query head. Either may be null. */
record HeadTerms(Tensor sinks, Tensor alibi) {
  static final HeadTerms NONE = new HeadTerms(null, null);

  HeadTerms withSinks(Tensor given) {
    return new HeadTerms(requireNonNull(given, "sinks is null"), alibi);
  }

  HeadTerms withAlibi(Tensor given) {
    return new HeadTerms(sinks, requireNonNull(given, "slopes is null"));
  }

  /** A query's sink must be counted in just one of the calls that are merged for it. */
  HeadTerms countingSinks(boolean counts) {
    return counts ? this : new HeadTerms(null, alibi);
  }

  HeadTerms map(UnaryOperator<Tensor> view) {
    return new HeadTerms(
        sinks == null ? null : view.apply(sinks), alibi == null ? null : view.apply(alibi));
  }

  AttentionInputs addTo(AttentionInputs inputs) {
    AttentionInputs withSinks = sinks == null ? inputs : inputs.sinks(sinks);
    return alibi == null ? withSinks : withSinks.alibi(alibi);
  }

  void describe(Terms terms) {
    terms.presence("sinks", sinks).presence("alibi", alibi);
  }
}
