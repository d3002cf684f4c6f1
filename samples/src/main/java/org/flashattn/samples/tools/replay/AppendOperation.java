package org.flashattn.samples.tools.replay;

import static org.flashattn.samples.tools.replay.Request.FLOATS;
import static org.flashattn.samples.tools.replay.Request.FP32;
import static org.flashattn.samples.tools.replay.Request.INTEGERS;

import java.io.IOException;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import org.flashattn.Append;
import org.flashattn.AppendInputs;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Quantization;
import org.flashattn.Rotary;
import org.flashattn.Tensor;
import org.flashattn.samples.tools.replay.Request.Input;

/** {@code op: append}. */
final class AppendOperation implements Operation {
  private final Optional<Input> q;
  private final Cache cache;
  private final Input lengths;
  private final Input newKeys;
  private final Optional<Input> newValues;
  private final Extras<AppendInputs> extras;
  private final Optional<Rotation> rotation;
  private final boolean dynamicScales;

  AppendOperation(Request request) {
    q = request.optionalTensor("q", FLOATS);
    cache = Cache.of(request);
    lengths = request.tensor("k_len", INTEGERS);
    newKeys = request.tensor("k_new", FLOATS);
    newValues = cache.values().map(values -> request.tensor("v_new", FLOATS));
    if (newValues.isEmpty()) {
      requireValuesWithinKeys();
    }
    extras = new Extras<>(request);
    extras.take("cu_q", INTEGERS, AppendInputs::queryOffsets);
    extras.take("page_table", INTEGERS, AppendInputs::pageTable);
    extras.take("positions", INTEGERS, AppendInputs::positions);
    extras.take("parents", INTEGERS, AppendInputs::parents);
    rotation = Rotation.of(request);
    dynamicScales = request.flag("dynamic_scales");
  }

  /** An append has no use for the option's number, so the library does not check it. */
  private void requireValuesWithinKeys() {
    List<Long> shape = newKeys.stored().shape();
    if (!shape.isEmpty()
        && (cache.valuesFromKeys() < 1 || cache.valuesFromKeys() > shape.get(shape.size() - 1))) {
      throw new IllegalArgumentException(
          "option 'v_from_k' is %s; expected 1 to the last size of k_new, which is %s"
              .formatted(cache.valuesFromKeys(), shape));
    }
  }

  @Override
  public Map<String, Tensor> run(DeviceStream stream) throws IOException {
    Tensor k = cache.keys().data().load(stream);
    Tensor before = lengths.load(stream);
    Tensor after = stream.tensor(DataType.INT32, before.shape());
    Map<String, Tensor> results = new HashMap<>(Map.of("k", k, "k_len", after));

    AppendInputs inputs;
    if (newValues.isPresent()) {
      Tensor v = cache.values().orElseThrow().data().load(stream);
      results.put("v", v);
      inputs = AppendInputs.of(newKeys.load(stream), newValues.get().load(stream), k, v, before);
    } else {
      inputs = AppendInputs.latent(newKeys.load(stream), k, before);
    }
    inputs = inputs.newKeyLengths(after);
    Optional<Quantization> ofKeys = cache.keys().loadQuantization(stream);
    Optional<Quantization> ofValues = cache.loadValueQuantization(stream);
    inputs = ofKeys.map(inputs::keyQuantization).orElse(inputs);
    inputs = ofValues.map(inputs::valueQuantization).orElse(inputs);
    if (q.isPresent()) {
      results.put("q", q.get().load(stream));
    }

    Append append = Append.plain();
    if (rotation.isPresent()) {
      append = Append.rotary(rotation.get().load(stream));
      inputs = q.isPresent() ? inputs.queries(results.get("q")) : inputs;
    }
    if (dynamicScales) {
      append = append.dynamicScales();
      ofKeys.ifPresent(quantization -> results.put("k_scale", quantization.scale()));
      ofValues.ifPresent(quantization -> results.put("v_scale", quantization.scale()));
    }
    append.run(stream, extras.addTo(inputs, stream));
    return results;
  }

  /** A file's rotary embedding. */
  private record Rotation(boolean interleaved, Input cos, Input sin, int start) {
    static Optional<Rotation> of(Request request) {
      Optional<String> form = request.choice("rotary", List.of("interleaved", "halves"));
      Optional<Integer> start = request.smallInteger("rotary_start");
      Optional<Input> cos = request.optionalTensor("cos", FP32);
      Optional<Input> sin = request.optionalTensor("sin", FP32);
      if (form.isEmpty()) {
        if (start.isPresent() || cos.isPresent() || sin.isPresent()) {
          throw new IllegalArgumentException(
              "option 'rotary' is missing; with cos, sin or rotary_start, expected halves or"
                  + " interleaved");
        }
        return Optional.empty();
      }
      return Optional.of(
          new Rotation(
              form.get().equals("interleaved"),
              request.tensor("cos", FP32),
              request.tensor("sin", FP32),
              start.orElse(0)));
    }

    Rotary load(DeviceStream stream) throws IOException {
      Tensor cosines = cos.load(stream);
      Tensor sines = sin.load(stream);
      return (interleaved ? Rotary.interleaved(cosines, sines) : Rotary.halves(cosines, sines))
          .start(start);
    }
  }
}
