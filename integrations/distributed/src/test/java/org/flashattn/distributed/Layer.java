package org.flashattn.distributed;

import static org.flashattn.DataType.FP32;

import java.time.Duration;
import java.util.List;
import java.util.Random;
import java.util.function.Function;
import java.util.stream.IntStream;
import org.flashattn.Attention;
import org.flashattn.AttentionGradients;
import org.flashattn.AttentionResult;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.testkit.AttentionRow;
import org.flashattn.testkit.KeyRange;
import org.flashattn.testkit.Query;
import org.flashattn.testkit.RowGradients;
import org.flashattn.testkit.Rows;
import org.flashattn.testkit.VectorSum;

/** Random inputs of self-attention, and the comparison of a sharded form with the reference. */
final class Layer {
  /** No test waits for this, unless it fails. */
  static final Duration PATIENCE = Duration.ofSeconds(60);

  enum Kind {
    RING,
    ALL_TO_ALL;

    ShardedAttention of(Group group, Attention attention, Sharding sharding) {
      return this == RING ? group.ring(attention, sharding) : group.allToAll(attention, sharding);
    }
  }

  record Sizes(int batch, int queryHeads, int keyHeads, int headSize, int valueSize) {}

  /** One rank's results, copied to a stream that outlives it. */
  private record Shard(Tensor out, Tensor lse, Tensor dq, Tensor dk, Tensor dv, Tensor dSinks) {}

  private final Sizes sizes;
  private final Scoring scoring;
  private final Sharding sharding;
  private final int[] documents;
  private final Numbers q;
  private final Numbers k;
  private final Numbers v;
  private final Numbers dOut;
  // Null if the loss does not use lse.
  private final Numbers dLse;

  Layer(
      Random random,
      DataType type,
      Sizes sizes,
      Scoring scoring,
      Sharding sharding,
      int... documents) {
    this.sizes = sizes;
    this.scoring = scoring;
    int tokens = sharding.tokens();
    this.documents = documents.length == 0 ? new int[] {tokens} : documents;
    this.sharding = sharding.documents(this.documents);
    int batch = sizes.batch();
    q = new Numbers(random, type, batch, tokens, sizes.queryHeads(), sizes.headSize());
    k = new Numbers(random, type, batch, tokens, sizes.keyHeads(), sizes.headSize());
    v = new Numbers(random, type, batch, tokens, sizes.keyHeads(), sizes.valueSize());
    dOut = new Numbers(random, type, batch, tokens, sizes.queryHeads(), sizes.valueSize());
    dLse =
        random.nextBoolean() ? new Numbers(random, FP32, batch, tokens, sizes.queryHeads()) : null;
  }

  /** A causal layer in fp32. */
  static Layer small(Sharding sharding) {
    return new Layer(new Random(1), FP32, new Sizes(1, 4, 4, 8, 8), Scoring.causal(), sharding);
  }

  static <T> List<T> onRanks(int ranks, Function<Group, T> program) {
    return new ThreadRanks(ranks, PATIENCE).run(Device.cpu(), program);
  }

  /** Gives the first channel of all queries and keys one value, which raises all scores alike. */
  Layer raiseScores(float value) {
    for (Numbers rows : List.of(q, k)) {
      for (int i = 0; i < rows.values.length; i += sizes.headSize()) {
        rows.values[i] = value;
      }
    }
    return this;
  }

  ShardInputs inputs(Group group) {
    ShardInputs inputs = ShardInputs.of(shard(group, q), shard(group, k), shard(group, v));
    inputs = scoring.sinks() == null ? inputs : inputs.sinks(scoring.sinks().on(group.stream()));
    return scoring.alibi() == null ? inputs : inputs.alibi(scoring.alibi().on(group.stream()));
  }

  AttentionResult gradient(Group group) {
    Tensor out = shard(group, dOut);
    return dLse == null ? AttentionResult.of(out) : AttentionResult.of(out, shard(group, dLse));
  }

  /** Runs forward and backward, and checks every element of every result. */
  void verify(Device device, Kind kind) {
    try (DeviceStream host = Device.cpu().newStream()) {
      List<Shard> shards =
          new ThreadRanks(sharding.ranks(), PATIENCE).run(device, group -> run(group, kind, host));
      Function<Function<Shard, Tensor>, float[]> joined =
          part -> sharding.join(host, shards.stream().map(part).toList()).toFloatArray();
      Reference exact = new Reference();
      String context = "%s (%s) of %s %s, %s: ".formatted(kind, scoring, q.type, sizes, sharding);
      Expected.assertRows(context + "out", joined.apply(Shard::out), exact.out, q.type);
      Expected.assertLse(joined.apply(Shard::lse), exact.lse);
      Expected.assertRows(context + "dq", joined.apply(Shard::dq), exact.dq, q.type);
      Expected.assertRows(context + "dk", joined.apply(Shard::dk), exact.dk, q.type);
      Expected.assertRows(context + "dv", joined.apply(Shard::dv), exact.dv, q.type);
      if (scoring.sinks() != null) {
        shards.forEach(
            it ->
                Expected.assertRows(
                    context + "d_sinks", it.dSinks().toFloatArray(), exact.dSinks, q.type));
      }
    }
  }

  private Shard run(Group group, Kind kind, DeviceStream host) {
    ShardedAttention attention = kind.of(group, scoring.attention(), sharding);
    ShardInputs inputs = inputs(group);
    AttentionResult result = attention.forward(inputs);
    AttentionGradients gradients = attention.backward(inputs, result, gradient(group));
    Function<Tensor, Tensor> kept = it -> host.tensor(it.type(), it.shape()).copyFrom(it);
    return new Shard(
        kept.apply(result.output()),
        kept.apply(result.lse()),
        kept.apply(gradients.q()),
        kept.apply(gradients.k()),
        kept.apply(gradients.v()),
        scoring.sinks() == null ? null : kept.apply(gradients.sinks()));
  }

  private Tensor shard(Group group, Numbers whole) {
    try (Tensor uploaded = whole.on(group.stream())) {
      return sharding.shard(group.stream(), uploaded, group.rank());
    }
  }

  /** The unsharded results in fp64. */
  private final class Reference {
    private final int rows = sizes.batch() * sharding.tokens() * sizes.queryHeads();
    private final int keyRows = sizes.batch() * sharding.tokens() * sizes.keyHeads();
    final VectorSum[] out = new VectorSum[rows];
    final double[] lse = new double[rows];
    final VectorSum[] dq = new VectorSum[rows];
    final VectorSum[] dk = Expected.zeros(keyRows, sizes.headSize());
    final VectorSum[] dv = Expected.zeros(keyRows, sizes.valueSize());
    final VectorSum[] dSinks = Expected.zeros(sizes.queryHeads(), 1);

    Reference() {
      for (int b = 0; b < sizes.batch(); b++) {
        int start = 0;
        for (int length : documents) {
          for (int i = 0; i < length; i++) {
            KeyRange seen = scoring.window().keysSeenFrom(i, length);
            addToken(b, start + i, new KeyRange(start + seen.first(), start + seen.end()));
          }
          start += length;
        }
      }
    }

    private void addToken(int b, int token, KeyRange seen) {
      IntStream.range(0, sizes.queryHeads()).forEach(head -> addRow(b, token, head, seen));
    }

    private void addRow(int b, int token, int head, KeyRange seen) {
      int keyHead = head / (sizes.queryHeads() / sizes.keyHeads());
      int at = q.row(b, token, head);
      Rows values = v.head(b, keyHead);
      Query query = new Query(q.head(b, head).get(token), k.head(b, keyHead), seen);
      AttentionRow row = scoring.applyTo(query, head, token).attend();
      out[at] = row.output(values);
      lse[at] = row.softmax().lse();
      RowGradients terms =
          row.backward(
              values,
              out[at].value(),
              dOut.head(b, head).get(token),
              dLse == null ? 0 : dLse.values[at]);
      dq[at] = terms.dq();
      terms.addDSink(dSinks[head]);
      for (int key = seen.first(); key < seen.end(); key++) {
        terms.addDk(key, dk[k.row(b, key, keyHead)]);
        terms.addDv(key, dv[k.row(b, key, keyHead)]);
      }
    }
  }
}
