package org.flashattn.samples.replay;

import static org.flashattn.samples.replay.Request.FLOATS;
import static org.flashattn.samples.replay.Request.FP32;
import static org.flashattn.samples.replay.Request.INTEGERS;

import java.io.IOException;
import java.util.Map;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.samples.replay.Request.Input;

/** {@code op: attention}. */
final class AttentionOperation implements Operation {
  private final Input q;
  private final Cache cache;
  private final Extras<AttentionInputs> extras;
  private final Attention attention;
  private final Layout layout;

  AttentionOperation(Request request) {
    q = request.tensor("q", FLOATS);
    cache = Cache.of(request);
    extras = new Extras<>(request);
    extras.take("cu_q", INTEGERS, AttentionInputs::queryOffsets);
    extras.take("cu_k", INTEGERS, AttentionInputs::keyOffsets);
    extras.take("k_len", INTEGERS, AttentionInputs::keyLengths);
    extras.take("page_table", INTEGERS, AttentionInputs::pageTable);
    extras.take("alibi", FP32, AttentionInputs::alibi);
    extras.take("sinks", FP32, AttentionInputs::sinks);
    attention = takeOptions(request);
    layout = Layout.of(request);
  }

  private static Attention takeOptions(Request request) {
    Attention attention = request.flag("causal") ? Attention.causal() : Attention.full();
    attention = request.number("scale").map(attention::scale).orElse(attention);
    attention = request.integer("diagonal").map(attention::diagonal).orElse(attention);
    attention = request.integer("window_left").map(attention::windowLeft).orElse(attention);
    attention = request.integer("window_right").map(attention::windowRight).orElse(attention);
    attention = request.number("softcap").map(attention::softcap).orElse(attention);
    return request.flag("batch_invariant") ? attention.batchInvariant() : attention;
  }

  @Override
  public Map<String, Tensor> run(DeviceStream stream) throws IOException {
    AttentionInputs inputs =
        AttentionInputs.of(
            layout.load(q, stream),
            layout.load(cache.keys().data(), stream),
            layout.load(cache.values().data(), stream));
    inputs = cache.keys().loadQuantization(stream).map(inputs::keyQuantization).orElse(inputs);
    inputs = cache.values().loadQuantization(stream).map(inputs::valueQuantization).orElse(inputs);
    AttentionResult result = attention.forward(stream, extras.addTo(inputs, stream));
    return Map.of("out", layout.swap(result.output()), "lse", layout.swap(result.lse()));
  }
}
