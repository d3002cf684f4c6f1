package org.flashattn.samples.examples;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;

import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Softmax;
import org.flashattn.Tensor;

/**
 * Causal attention over one sequence, a shard of queries and a shard of keys at a time. In ring
 * attention each device keeps one shard of the queries, and the shards of keys come by in turn.
 *
 * @param tokens the sequence's length
 * @param count the number of shards
 */
public record Shards(int tokens, int count) {
  /** Runs 2,048 tokens in four shards on the best device. */
  public static void main(String[] args) {
    Shards shards = new Shards(2048, 4);
    try (DeviceStream stream = Device.best().newStream()) {
      RandomTensors random = new RandomTensors(stream);
      Tensor q = random.fill(stream.tensor(BF16, 1, shards.tokens, 8, 128));
      Tensor k = random.fill(stream.tensor(BF16, 1, shards.tokens, 2, 128));
      Tensor v = random.fill(stream.tensor(BF16, 1, shards.tokens, 2, 128));
      for (int i = 0; i < shards.count; i++) {
        try (AttentionResult merged = shards.attend(stream, i, q, k, v)) {
          System.out.println("Shard " + i + " starts with " + merged.output().toFloatArray()[0]);
        }
      }
    }
  }

  /** Attends shard i of the queries to each shard of keys that it sees, and merges the results. */
  public AttentionResult attend(DeviceStream stream, int i, Tensor q, Tensor k, Tensor v) {
    Tensor queries = shard(q, i);
    long length = queries.size(1);
    try (Tensor outs = stream.tensor(q.type(), i + 1, 1, length, q.size(2), v.size(3));
        Tensor lses = stream.tensor(FP32, i + 1, 1, length, q.size(2))) {
      for (int j = 0; j <= i; j++) {
        // The diagonal says where the first query stands, counted from this shard's first key.
        Attention.causal()
            .diagonal(start(i) - start(j))
            .forward(
                stream,
                AttentionInputs.of(queries, shard(k, j), shard(v, j)),
                AttentionResult.of(outs.select(0, j), lses.select(0, j)));
      }
      return Softmax.merge(stream, AttentionResult.of(outs, lses));
    }
  }

  /** Views shard i of a tensor that is [1, tokens, ...]. */
  public Tensor shard(Tensor sequence, int i) {
    return sequence.slice(1, start(i), start(i + 1));
  }

  private long start(int i) {
    return (long) tokens * i / count;
  }
}
