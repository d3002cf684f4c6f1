package org.flashattn.samples.batching;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.flashattn.Append;
import org.flashattn.Attention;
import org.flashattn.AttentionResult;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;

/**
 * Append and attention for every layer, prepared once. The calls read lengths and pages from the
 * batch's tensors when they run, so they, and a graph of them, serve whichever requests are loaded.
 */
final class Step implements Runnable {
  private final SyntheticModel model;
  private final KvCache.Batch batch;
  private final Tensor activations;
  private final Tensor outputs;
  private final List<PreparedCall> calls = new ArrayList<>();

  /** Everything that a step allocates lasts as long as its stream. */
  Step(DeviceStream stream, SyntheticModel model, KvCache cache, int maxRequests, int maxTokens) {
    this.model = model;
    Workload sizes = model.sizes();
    int layers = sizes.layers();
    batch = cache.newBatch(maxRequests, maxTokens, sizes.maxLength());
    activations =
        stream.tensor(
            SyntheticModel.TYPE, layers, maxTokens, sizes.packedHeads(), sizes.headSize());
    outputs =
        stream.tensor(SyntheticModel.TYPE, layers, maxTokens, sizes.queryHeads(), sizes.headSize());
    Append append = Append.rotary(model.rotary());
    for (int layer = 0; layer < layers; layer++) {
      Tensor packed = activations.select(0, layer);
      Tensor q = packed.slice(1, 0, sizes.queryHeads());
      Tensor k = packed.slice(1, sizes.queryHeads(), sizes.firstValueHead());
      Tensor v = packed.slice(1, sizes.firstValueHead(), sizes.packedHeads());
      AttentionResult into = AttentionResult.of(outputs.select(0, layer));
      calls.add(append.prepare(stream, batch.appendInputs(layer, k, v).queries(q)));
      calls.add(Attention.causal().prepare(stream, batch.attentionInputs(layer, q), into));
    }
  }

  /** Gives each request {@code each} new tokens, which are numbered from {@code firstToken} on. */
  void load(List<Request> requests, int each, int firstToken) {
    int[] counts = new int[requests.size()];
    Arrays.fill(counts, each);
    batch.extend(requests.stream().map(Request::sequence).toList(), counts);
    int rows = 0;
    for (Request request : requests) {
      int length = request.sequence().length();
      for (int position = length - each; position < length; position++) {
        request.tokens()[position] = firstToken + rows++;
      }
    }
    activations.slice(1, 0, rows).copyFrom(model.activations(firstToken, rows));
  }

  @Override
  public void run() {
    calls.forEach(PreparedCall::run);
  }

  float[] output(int layer, int row, int head) {
    return outputs.select(0, layer).select(0, row).select(0, head).toFloatArray();
  }

  String attentionKernel() {
    return calls.get(1).plan().kernel();
  }
}
