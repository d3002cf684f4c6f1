package org.flashattn.samples.tools.replay;

import static org.flashattn.samples.tools.replay.Request.BOOLEANS;
import static org.flashattn.samples.tools.replay.Request.FLOATS;
import static org.flashattn.samples.tools.replay.Request.FP32;
import static org.flashattn.samples.tools.replay.Request.INTEGERS;
import static org.flashattn.samples.tools.replay.Request.QUERIES;

import java.io.IOException;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Optional;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Precision;
import org.flashattn.Quantization;
import org.flashattn.Tensor;
import org.flashattn.samples.tools.replay.Request.Input;

/** {@code op: attention}: forward and, if the file has {@code d_out}, backward. */
final class AttentionOperation implements Operation {
  private final Input q;
  private final Cache cache;
  private final Sequences sequences;
  private final Extras<AttentionInputs> extras;
  private final boolean hasSinks;
  private final boolean biasGradient;
  private final Optional<Input> outputGradient;
  private final Optional<Input> lseGradient;
  private final Attention attention;
  private final Optional<Moba> moba;
  private final boolean statistics;
  private final boolean probabilities;
  private final Layout layout;

  AttentionOperation(Request request) {
    q = request.tensor("q", QUERIES);
    cache = Cache.of(request);
    extras = new Extras<>(request);
    sequences =
        new Sequences(
            extras.take("cu_q", INTEGERS, AttentionInputs::queryOffsets),
            extras.take("cu_k", INTEGERS, AttentionInputs::keyOffsets),
            extras.take("q_len", INTEGERS, AttentionInputs::queryLengths),
            extras.take("k_len", INTEGERS, AttentionInputs::keyLengths),
            extras.take("page_table", INTEGERS, AttentionInputs::pageTable));
    extras.take(
        "q_scale", FP32, (inputs, scale) -> inputs.queryQuantization(Quantization.of(scale)));
    extras.take("indices", INTEGERS, AttentionInputs::indices);
    extras.take("parents", INTEGERS, AttentionInputs::parents);
    extras.take("device_offset", INTEGERS, AttentionInputs::dropoutOffset);
    extras.take("bias", FLOATS, AttentionInputs::bias);
    extras.take("mask", BOOLEANS, AttentionInputs::mask);
    extras.take("ranges", INTEGERS, AttentionInputs::ranges);
    Optional<Input> blockMask = extras.take("block_mask", BOOLEANS, AttentionInputs::blockMask);
    Optional<Input> blockLists = extras.take("block_lists", INTEGERS, AttentionInputs::blockLists);
    moba = Moba.of(request);
    if (moba.isPresent() && (blockMask.isPresent() || blockLists.isPresent())) {
      throw new IllegalArgumentException(
          "option 'moba_block' chooses the blocks; expected no block_mask or block_lists with it");
    }
    extras.take("alibi", FP32, AttentionInputs::alibi);
    hasSinks = extras.take("sinks", FP32, AttentionInputs::sinks).isPresent();
    outputGradient = request.optionalTensor("d_out", FLOATS);
    lseGradient = request.optionalTensor("d_lse", FP32);
    if (lseGradient.isPresent() && outputGradient.isEmpty()) {
      throw new IllegalArgumentException("tensor 'd_out' is missing; expected it with d_lse");
    }
    biasGradient = request.flag("bias_gradient");
    if (biasGradient && outputGradient.isEmpty()) {
      throw new IllegalArgumentException(
          "tensor 'd_out' is missing; expected it with bias_gradient");
    }
    Attention options = takeOptions(request).allRows();
    attention = biasGradient ? options.biasGradient() : options;
    statistics = request.flag("stats");
    probabilities = request.flag("probs");
    layout = Layout.of(request);
  }

  private static Attention takeOptions(Request request) {
    Attention attention = request.flag("causal") ? Attention.causal() : Attention.full();
    attention = request.number("scale").map(attention::scale).orElse(attention);
    attention = request.integer("diagonal").map(attention::diagonal).orElse(attention);
    attention = request.integer("window_left").map(attention::windowLeft).orElse(attention);
    attention = request.integer("window_right").map(attention::windowRight).orElse(attention);
    attention = request.smallInteger("chunk").map(attention::chunk).orElse(attention);
    attention = request.number("softcap").map(attention::softcap).orElse(attention);
    attention = request.smallInteger("scale_block").map(attention::scaleBlock).orElse(attention);
    attention = request.<Attention>pair("block_q", "block_k", attention::blocks).orElse(attention);
    attention = attention.precision(takePrecision(request));
    attention = takeDropout(request, attention);
    attention = request.flag("deterministic") ? attention.deterministic() : attention;
    attention = request.flag("shared_prefix") ? attention.sharedPrefix() : attention;
    return request.flag("batch_invariant") ? attention.batchInvariant() : attention;
  }

  private static Precision takePrecision(Request request) {
    String name =
        request
            .choice("precision", List.of("exact", "fp16", "int8", "fp8", "bf16"))
            .orElse("exact");
    return Precision.valueOf(name.toUpperCase(Locale.ROOT));
  }

  private static Attention takeDropout(Request request, Attention attention) {
    Optional<Double> share = request.number("dropout");
    Optional<Long> seed = request.bits("seed");
    Optional<Long> offset = request.bits("offset");
    if (share.isPresent()) {
      return attention.dropout(share.get(), seed.orElse(0L), offset.orElse(0L));
    }
    if (seed.isPresent() || offset.isPresent()) {
      throw new IllegalArgumentException(
          "option 'dropout' is missing; expected it with '%s'"
              .formatted(seed.isPresent() ? "seed" : "offset"));
    }
    return attention;
  }

  @Override
  public Map<String, Tensor> run(DeviceStream stream) throws IOException {
    Tensor queries = layout.load(q, stream);
    Tensor keys = layout.load(cache.keys().data(), stream);
    AttentionInputs inputs =
        cache.values().isPresent()
            ? AttentionInputs.of(queries, keys, layout.load(cache.values().get().data(), stream))
            : AttentionInputs.latent(queries, keys, cache.valuesFromKeys());
    inputs = extras.addTo(inputs, stream);
    inputs = cache.keys().loadQuantization(stream).map(inputs::keyQuantization).orElse(inputs);
    inputs = cache.loadValueQuantization(stream).map(inputs::valueQuantization).orElse(inputs);
    attention.explain(stream, inputs); // Refuses bad shapes before they size the results.

    Map<String, Tensor> results = new HashMap<>();
    Attention chosen = attention;
    if (moba.isPresent()) {
      long[] scores = sequences.shapeOfScores(stream, queries, keys);
      Tensor lists = moba.get().selection().select(stream, attention, inputs);
      results.put(
          "block_mask",
          moba.get().asMask(stream, lists, sequences.readQueryOffsets(stream), scores));
      chosen = attention.blocks(moba.get().selection());
      inputs = inputs.blockLists(lists);
    }
    AttentionResult result = allocateResult(stream, queries, keys);
    chosen.forward(stream, inputs, result);
    name(result, results);
    if (outputGradient.isPresent()) {
      name(chosen.backward(stream, inputs, result, loadGradient(stream)), results);
    }
    return results;
  }

  private AttentionResult allocateResult(DeviceStream stream, Tensor queries, Tensor keys)
      throws IOException {
    long[] shape = queries.shape();
    long[] rows = Arrays.copyOf(shape, shape.length - 1);
    shape[rows.length] = cache.valueSize();
    DataType type = queries.type().bits() == Byte.SIZE ? DataType.BF16 : queries.type();
    AttentionResult result =
        AttentionResult.of(stream.tensor(type, shape), stream.tensor(DataType.FP32, rows));
    if (statistics) {
      result =
          result.withStatistics(
              stream.tensor(DataType.FP32, rows), stream.tensor(DataType.FP32, rows));
    }
    if (probabilities) {
      long[] scores = sequences.shapeOfScores(stream, queries, keys);
      result = result.withProbabilities(stream.tensor(type, scores));
    }
    return result;
  }

  private AttentionResult loadGradient(DeviceStream stream) throws IOException {
    Tensor dOut = layout.load(outputGradient.orElseThrow(), stream);
    return lseGradient.isPresent()
        ? AttentionResult.of(dOut, layout.loadStatistic(lseGradient.get(), stream))
        : AttentionResult.of(dOut);
  }

  private void name(AttentionResult result, Map<String, Tensor> results) {
    results.put("out", layout.swap(result.output()));
    results.put("lse", layout.swap(result.lse()));
    if (statistics) {
      results.put("row_max", layout.swap(result.rowMax()));
      results.put("row_sum", layout.swap(result.rowSum()));
    }
    if (probabilities) {
      results.put("probs", result.probabilities());
    }
  }

  private void name(AttentionGradients gradients, Map<String, Tensor> results) {
    results.put("dq", layout.swap(gradients.q()));
    results.put("dk", layout.swap(gradients.k()));
    results.put("dv", layout.swap(gradients.v()));
    if (hasSinks) {
      results.put("d_sinks", gradients.sinks());
    }
    if (biasGradient) {
      results.put("d_bias", gradients.bias());
    }
  }
}
