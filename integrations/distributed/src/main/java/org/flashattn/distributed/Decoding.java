package org.flashattn.distributed;

import static java.util.Objects.requireNonNull;
import static org.flashattn.DataType.FP32;

import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.List;
import java.util.function.UnaryOperator;
import org.flashattn.Attention;
import org.flashattn.AttentionResult;
import org.flashattn.DeviceStream;
import org.flashattn.Softmax;
import org.flashattn.Tensor;

/** Each rank attends to its own keys, and all gather and merge the results in fp32. */
final class Decoding implements Group.Call<AttentionResult> {
  private static final String NAME = "sharded decoding";

  private final Options options;
  private final CacheShard cache;

  /** Validates the call, and writes down its terms. */
  Decoding(DeviceStream stream, Attention attention, CacheShard cache, Terms terms) {
    options = Options.of(attention, NAME);
    this.cache = requireNonNull(cache, "cache is null");
    Checks.floatingRows("q", cache.q);
    attention.explain(stream, cache.asInputs(/* countsSinks= */ true));
    terms.add("call", NAME).add("attention", attention);
    terms.add("q", cache.q.type() + Arrays.toString(cache.q.shape()));
    terms.add("key heads", cache.keyHeads()).add("value size", cache.valueSize());
    cache.heads.describe(terms);
  }

  @Override
  public AttentionResult run(Wire wire, Scratch scratch) {
    long[] shape = Outputs.shapeFor(cache.q, cache.valueSize());
    Outputs result = Outputs.result(scratch, cache.q.type(), shape);
    boolean countsSinks = wire.rank() == 0;
    if (needsPositions()) {
      attendAt(scratch.stream(), diagonals(wire), countsSinks, result);
    } else {
      options.attention().forward(scratch.stream(), cache.asInputs(countsSinks), result.asResult());
    }
    long[] stack = Outputs.stacked(wire.size(), shape);
    Outputs parts =
        new Outputs(
            wire.buffer("outs", FP32, stack), wire.buffer("lses", FP32, Outputs.lseShape(stack)));
    parts.part(wire.rank()).copyFrom(result);
    // A GPU reports a bad length or page only here. The others must not merge a part without keys.
    scratch.stream().synchronize();
    wire.allGather(parts.out(), parts.lse());
    Softmax.merge(scratch.stream(), parts.asResult(), parts.part(0).asResult());
    return result.copyFrom(parts.part(0)).asResult();
  }

  /** A sequence's last query sees all of its keys, unless a window ends before the first. */
  private boolean needsPositions() {
    return cache.heads.alibi() != null
        || options.left() != Options.UNLIMITED
        || (options.right() != Options.UNLIMITED && cache.q.size(1) > 1);
  }

  /** Where each sequence's first query stands, counted from this rank's first key. */
  private long[] diagonals(Wire wire) {
    int[] own = cache.readLengths();
    ByteBuffer bytes = ByteBuffer.allocate(own.length * Integer.BYTES);
    bytes.asIntBuffer().put(own);
    List<ByteBuffer> fromHere = wire.allGather(bytes).subList(wire.rank(), wire.size());
    long[] diagonals = new long[own.length];
    Arrays.setAll(
        diagonals,
        b ->
            fromHere.stream().mapToLong(rank -> rank.getInt(b * Integer.BYTES)).sum()
                - cache.q.size(1));
    return diagonals;
  }

  /** A call has one diagonal, so neighbouring sequences share a call only if they share that. */
  private void attendAt(DeviceStream stream, long[] diagonals, boolean countsSinks, Outputs into) {
    int first = 0;
    for (int end = 1; end <= diagonals.length; end++) {
      if (end == diagonals.length || diagonals[end] != diagonals[first]) {
        Span run = new Span(first, end);
        UnaryOperator<Tensor> slice = batch -> batch.slice(0, run.from(), run.to());
        options
            .attention()
            .diagonal(diagonals[first])
            .forward(
                stream, cache.sequences(slice).asInputs(countsSinks), into.map(slice).asResult());
        first = end;
      }
    }
  }
}
