package org.flashattn.samples.replay;

import static org.flashattn.samples.replay.Request.FLOATS;
import static org.flashattn.samples.replay.Request.INTEGERS;

import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.function.BiFunction;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.samples.replay.Request.Input;
import org.flashattn.samples.safetensors.ElementType;

/** {@code op: attention}. */
final class AttentionOperation implements Operation {
  /** An optional tensor, with the method that adds it to a call. */
  private record Extra(Input input, BiFunction<AttentionInputs, Tensor, AttentionInputs> add) {}

  private final Input q;
  private final Input k;
  private final Input v;
  private final List<Extra> extras = new ArrayList<>();
  private final Attention attention;
  private final Layout layout;

  AttentionOperation(Request request) {
    q = request.tensor("q", FLOATS);
    k = request.tensor("k", FLOATS);
    v = request.tensor("v", FLOATS);
    takeExtra(request, "cu_q", INTEGERS, AttentionInputs::queryOffsets);
    takeExtra(request, "cu_k", INTEGERS, AttentionInputs::keyOffsets);
    takeExtra(request, "k_len", INTEGERS, AttentionInputs::keyLengths);
    attention = takeOptions(request);
    layout = Layout.of(request);
  }

  private void takeExtra(
      Request request,
      String name,
      List<ElementType> types,
      BiFunction<AttentionInputs, Tensor, AttentionInputs> add) {
    request.optionalTensor(name, types).ifPresent(input -> extras.add(new Extra(input, add)));
  }

  private static Attention takeOptions(Request request) {
    Attention attention = request.flag("causal") ? Attention.causal() : Attention.full();
    attention = request.number("scale").map(attention::scale).orElse(attention);
    attention = request.integer("diagonal").map(attention::diagonal).orElse(attention);
    attention = request.integer("window_left").map(attention::windowLeft).orElse(attention);
    attention = request.integer("window_right").map(attention::windowRight).orElse(attention);
    return attention;
  }

  @Override
  public Map<String, Tensor> run(DeviceStream stream) throws IOException {
    AttentionInputs inputs =
        AttentionInputs.of(layout.load(q, stream), layout.load(k, stream), layout.load(v, stream));
    for (Extra extra : extras) {
      inputs = extra.add().apply(inputs, extra.input().load(stream));
    }
    AttentionResult result = attention.forward(stream, inputs);
    return Map.of("out", layout.swap(result.output()), "lse", layout.swap(result.lse()));
  }
}
