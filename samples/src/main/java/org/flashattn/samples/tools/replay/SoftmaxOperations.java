package org.flashattn.samples.tools.replay;

import static org.flashattn.samples.tools.replay.Request.FLOATS;
import static org.flashattn.samples.tools.replay.Request.FP32;

import java.util.Map;
import org.flashattn.AttentionResult;
import org.flashattn.Softmax;
import org.flashattn.SoftmaxResult;
import org.flashattn.Tensor;
import org.flashattn.samples.tools.replay.Request.Input;

/** {@code op: softmax}, {@code softmax_extend}, {@code softmax_matmul} and {@code merge}. */
final class SoftmaxOperations {
  private SoftmaxOperations() {}

  static Operation softmax(Request request) {
    Softmax softmax = options(request);
    Input scores = request.tensor("scores", FLOATS);
    return stream -> named(softmax.apply(stream, scores.load(stream)));
  }

  static Operation extend(Request request) {
    Softmax softmax = options(request);
    Input probs = request.tensor("old_probs", FLOATS);
    Input lse = request.tensor("old_lse", FP32);
    Input scores = request.tensor("scores", FLOATS);
    return stream -> {
      SoftmaxResult old = SoftmaxResult.of(probs.load(stream), lse.load(stream));
      return named(softmax.extend(stream, old, scores.load(stream)));
    };
  }

  static Operation matmul(Request request) {
    Softmax softmax = options(request);
    Input scores = request.tensor("scores", FLOATS);
    Input v = request.tensor("v", FLOATS);
    return stream -> named(softmax.matmul(stream, scores.load(stream), v.load(stream)));
  }

  static Operation merge(Request request) {
    Input outs = request.tensor("outs", FLOATS);
    Input lses = request.tensor("lses", FP32);
    return stream ->
        named(Softmax.merge(stream, AttentionResult.of(outs.load(stream), lses.load(stream))));
  }

  private static Softmax options(Request request) {
    Softmax softmax = request.flag("causal") ? Softmax.causal() : Softmax.full();
    softmax = request.number("scale").map(softmax::scale).orElse(softmax);
    return request.integer("diagonal").map(softmax::diagonal).orElse(softmax);
  }

  private static Map<String, Tensor> named(SoftmaxResult result) {
    return Map.of("probs", result.probabilities(), "lse", result.lse());
  }

  private static Map<String, Tensor> named(AttentionResult result) {
    return Map.of("out", result.output(), "lse", result.lse());
  }
}
