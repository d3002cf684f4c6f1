package org.flashattn.plans;

import java.util.List;
import java.util.function.Function;
import org.flashattn.AttentionResult;
import org.flashattn.DeviceStream;
import org.flashattn.KernelId.Kind;
import org.flashattn.Plan;
import org.flashattn.Precision;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Plans;

/**
 * What a call's cell in docs/support.md should say.
 *
 * @param evidence the plan, or the message of a refusal
 */
record Finding(String cell, String evidence) {
  static Finding of(Plan plan) {
    return new Finding(plan.isTuned() ? "tuned" : "general", plan.toString());
  }

  static Finding ofForward(Sketch call) {
    Plan plan = explain(call);
    boolean onlyDecodes =
        !call.stream().device().isCpu() && Plans.attentionKinds(plan).equals(List.of(Kind.DECODE));
    return call.isPrompt() && onlyDecodes ? new Finding("as decoding", plan.toString()) : of(plan);
  }

  static Finding ofForwardWithEveryOutput(Sketch call) {
    DeviceStream stream = call.stream();
    AttentionResult plain = call.result();
    Tensor probabilities =
        stream.tensor(
            plain.output().type(), Sketch.SEQUENCES, Sketch.HEADS, Sketch.KEYS, Sketch.KEYS);
    AttentionResult into =
        plain
            .withStatistics(call.result().lse(), call.result().lse())
            .withProbabilities(probabilities);
    return of(call.attention().prepare(stream, call.inputs(), into).plan());
  }

  static Finding ofBackward(Sketch call) {
    return of(
        call.attention()
            .explainBackward(call.stream(), call.inputs(), call.result(), call.result()));
  }

  /** For a call with a precision, which may make no difference to its kernel. */
  static Finding ofPrecision(Sketch call) {
    Finding found = ofForward(call);
    Plan plan = explain(call);
    Plan exact = explain(call.options(it -> it.precision(Precision.EXACT)));
    return found.cell.equals("tuned") && Plans.areAlike(plan, exact)
        ? new Finding("exact", found.evidence)
        : found;
  }

  /** Only a message with the word counts, so that a mistake in the call is no refusal. */
  static Function<Sketch, Finding> orRefusal(Function<Sketch, Finding> find, String word) {
    return call -> {
      try {
        return find.apply(call);
      } catch (IllegalArgumentException e) {
        if (!e.getMessage().contains(word)) {
          throw e;
        }
        return new Finding("refused", e.getMessage());
      }
    };
  }

  private static Plan explain(Sketch call) {
    return call.attention().explain(call.stream(), call.inputs());
  }
}
