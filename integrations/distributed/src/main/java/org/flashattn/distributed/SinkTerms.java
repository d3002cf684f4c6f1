package org.flashattn.distributed;

import java.util.ArrayList;
import java.util.List;
import org.flashattn.DataType;
import org.flashattn.Tensor;

/** What one rank's calls contribute to the sinks' gradient. They are read only at the end. */
final class SinkTerms {
  private record Term(int firstHead, Tensor values) {}

  private final Scratch scratch;
  private final List<Term> terms = new ArrayList<>();

  SinkTerms(Scratch scratch) {
    this.scratch = scratch;
  }

  /** Room for one more term, for some of the heads. */
  Tensor next(Span heads) {
    Tensor values = scratch.tensor(DataType.FP32, heads.length());
    terms.add(new Term((int) heads.from(), values));
    return values;
  }

  /** The sum of every rank's terms, shaped as the sinks. */
  Tensor total(Wire wire, Tensor sinks) {
    double[] own = new double[(int) sinks.elements()];
    for (Term term : terms) {
      float[] values = term.values().toFloatArray();
      for (int i = 0; i < values.length; i++) {
        own[term.firstHead() + i] += values[i];
      }
    }
    return scratch.resultLike(sinks).copyFrom(wire.allSum(own));
  }
}
