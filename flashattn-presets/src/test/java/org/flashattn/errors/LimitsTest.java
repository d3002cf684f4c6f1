package org.flashattn.errors;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.badState;

import java.util.function.Function;
import org.assertj.core.api.ThrowableAssert.ThrowingCallable;
import org.flashattn.Append;
import org.flashattn.AppendInputs;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.BlockSelection;
import org.flashattn.Cpu;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCacheBuilder;
import org.flashattn.Quantizer;
import org.flashattn.QuantizerInputs;
import org.flashattn.QuantizerResult;
import org.flashattn.Rotary;
import org.flashattn.Softmax;
import org.flashattn.Tensor;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.OnEveryGpu;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;

/**
 * The first size beyond each limit in docs/support.md is refused by name. The tensors are
 * broadcasts of one row, and most calls would need terabytes for their results: a call that
 * allocated or ran before it checked would fail in another way, or never end.
 */
class LimitsTest {
  private static final int BILLION = 1_000_000_000;
  private static final int HEADS = 65_536;

  private DeviceStream stream;
  private Tensor row;
  private Tensor one;
  private Tensor integer;

  @AfterEach
  void close() {
    if (stream != null) {
      stream.close();
    }
  }

  @OnEveryDevice
  void tensors(Target target) {
    open(target);
    assertThat(one.broadcast(1, 1, 1, 1, 1, 1, 1, 1L << 56).elements()).isEqualTo(1L << 56);
    refused(() -> stream.tensor(BF16, 1, 1, 1, 1, 1, 1, 1, 1, 1), "at most 8 axes");
    refused(() -> stream.tensor(BF16, (1L << 56) + 1), "2^56");
    refused(() -> stream.tensor(BF16, 1L << 32, 1L << 32), "2^56");
    badState(one.broadcast(Integer.MAX_VALUE - 7)::toFloatArray, "array");
  }

  @OnEveryDevice
  void theShapesOfAttention(Target target) {
    open(target);
    limit(576, "head size", n -> attention(x(1, 1, 1, n), x(1, 1, 1, n)));
    limit(576, "head size", n -> AttentionInputs.of(x(1, 1, 1, 8), x(1, 1, 1, 8), x(1, 1, 1, n)));
    limit(HEADS, "number of heads", n -> attention(x(1, 1, n, 8), x(1, 1, 1, 8)));
    limit(BILLION, "batch", n -> attention(x(n, 1, 1, 576), x(n, 1, 1, 576)));
    limit(BILLION, "number of tokens", n -> attention(x(1, n, 1, 576), x(1, 1, 1, 576)));
    limit(BILLION, "number of tokens", n -> attention(x(1, 1, 1, 8), x(1, n, 1, 8)));
    limit(BILLION, "number of pages", n -> paged(x(n, 1, 1, 8)));
    limit(BILLION, "page size", n -> paged(x(1, n, 1, 8)));
    limit(BILLION, "entries", n -> tiny().indices(integer.broadcast(1, 1, n)));
    Tensor tokens = x(1, 1, 1, 8).select(0, 0);
    limit(
        BILLION,
        "cu_q",
        n ->
            attention(tokens, tokens)
                .queryOffsets(integer.broadcast(n))
                .keyOffsets(integer.broadcast(n)));
  }

  @OnEveryDevice
  void theOptionsOfAttention(Target target) {
    open(target);
    Attention full = Attention.full();
    double most = Float.MAX_VALUE / 2;
    full.diagonal(-1L << 40).scale(-most).softcap(most).explain(stream, tiny());
    full.diagonal(1L << 40).chunk(Integer.MAX_VALUE).explain(stream, tiny());
    full.windowLeft(Long.MAX_VALUE).windowRight(Long.MAX_VALUE).explain(stream, tiny());
    refused(() -> full.diagonal((1L << 40) + 1).forward(stream, tiny()), "diagonal", "2^40");
    refused(() -> full.scale(Math.nextUp(most)).forward(stream, tiny()), "scale");
    refused(() -> full.softcap(Math.nextUp(most)).forward(stream, tiny()), "softcap");
    refused(() -> full.scaleBlock(BILLION + 64).forward(stream, tiny()), "scale_block");

    AttentionInputs listed = tiny().blockLists(integer.broadcast(1, 1, 1, 1));
    full.blocks(BILLION, BILLION).explain(stream, listed);
    refused(() -> full.blocks(BILLION + 16, 64).forward(stream, listed), "block_q");
    refused(() -> full.blocks(1, BILLION + 64).forward(stream, listed), "block_k");
    Tensor lists = integer.broadcast(1, 1, 1, BILLION + 1);
    refused(() -> full.blocks(1, 64).forward(stream, listed.blockLists(lists)), "entries");
  }

  @OnEveryDevice
  void theOtherOperations(Target target) {
    open(target);
    Tensor tooLong = x(1, BILLION + 1, HEADS, 8);
    AttentionResult result = resultFor(tooLong);
    AttentionInputs inputs = attention(tooLong, x(1, 1, 1, 8));
    refused(() -> Attention.full().backward(stream, inputs, result, result), "number of tokens");

    Quantizer quantizer = Quantizer.perTensor(DataType.INT8);
    QuantizerResult codes =
        QuantizerResult.of(stream.tensor(DataType.INT8, 1), one.reshape(1, 1, 1, 1));
    refused(() -> quantizer.quantize(stream, QuantizerInputs.of(tooLong), codes), "of tokens");
    Tensor manyHeads = x((1 << 29) + 1, 1, 1, 8);
    refused(() -> quantizer.quantize(stream, QuantizerInputs.of(manyHeads), codes), "2^29");

    BlockSelection moba = BlockSelection.moba(64, 2);
    refused(() -> moba.summarize(stream, attention(tooLong, tooLong), one), "of tokens");
    refused(
        () -> moba.select(stream, Attention.causal(), inputs.summaries(one), integer), "of tokens");

    Tensor scores = one.broadcast(1, HEADS, BILLION + 1, 1);
    refused(() -> Softmax.full().matmul(stream, scores, x(1, 1, 1, 8)), "number of queries");
    Tensor parts = x(BILLION + 1, HEADS, 1, 576);
    refused(() -> Softmax.merge(stream, resultFor(parts)), "number of parts");

    Tensor table = one.broadcast(1L << 31, 1);
    Tensor cache = stream.tensor(BF16, 1, 1, 1, 8);
    AppendInputs fresh = AppendInputs.latent(x(1, 1, 1, 8), cache, integer);
    refused(() -> Append.rotary(Rotary.halves(table, table)).run(stream, fresh), "positions");
  }

  @OnEveryDevice
  void caches(Target target) {
    open(target);
    KvCacheBuilder builder = KvCache.builder(stream).layers(1).type(BF16).pageSize(1).pages(1);
    builder.heads(HEADS).headSize(576).heads(1);
    refused(() -> builder.heads(HEADS + 1), "heads", "65536");
    refused(() -> builder.headSize(577), "headSize", "576");
    refused(() -> builder.layers(BILLION + 1), "layers");
    refused(() -> builder.pages(BILLION + 1), "pages");
    refused(() -> builder.pageSize(BILLION + 1), "pageSize");

    KvCache cache = builder.build();
    refused(() -> cache.newBatch(1, BILLION + 1, 1), "maxTokens");
    refused(() -> cache.newBatch(1, 1, BILLION + 1), "maxLength");
    refused(() -> cache.newBatch(1001, 1, BILLION / 1000), "maxSequences", "1 to 1000");
  }

  @OnEveryGpu
  void theGridsOfAGpu(Target target) {
    open(target);
    Tensor few = x(1, 1, HEADS, 64);
    Tensor many = x(1, 1 << 23, HEADS, 64);
    refused(() -> Attention.full().forward(stream, attention(many, few)), "tiles", "2^30");
    AttentionResult result = resultFor(few);
    refused(() -> Attention.full().backward(stream, attention(few, many), result, result), "2^30");
    AttentionInputs decoding = attention(x(1 << 24, 1, 64, 64), x(1 << 24, 9, 64, 64));
    refused(() -> Attention.full().batchInvariant().forward(stream, decoding), "batch_invariant");
  }

  @Test
  void picksAndThreads() {
    BlockSelection.moba(64, 65);
    BlockSelection.shared(64, 64);
    badArgument(() -> BlockSelection.moba(64, 66), "topK", "65");
    badArgument(() -> BlockSelection.shared(64, 65), "topK", "64");
    badArgument(() -> Cpu.setThreads(1025), "1024");
  }

  private void open(Target target) {
    stream = target.open();
    row = stream.tensor(BF16, 640);
    one = stream.tensor(FP32, 1);
    integer = stream.tensor(INT32, 1);
  }

  private void limit(int most, String what, Function<Integer, AttentionInputs> inputs) {
    assertThat(Attention.full().explain(stream, inputs.apply(most)).kernel()).isNotEmpty();
    refused(() -> Attention.full().forward(stream, inputs.apply(most + 1)), what, "" + most);
  }

  private void refused(ThrowingCallable call, String... parts) {
    long allocated = stream.allocatedBytes();
    badArgument(call, parts);
    assertThat(stream.allocatedBytes()).isEqualTo(allocated);
  }

  private Tensor x(long batch, long tokens, long heads, int channels) {
    return row.slice(0, 0, channels).broadcast(batch, tokens, heads, channels);
  }

  private AttentionResult resultFor(Tensor q) {
    return AttentionResult.of(q, one.broadcast(q.size(0), q.size(1), q.size(2)));
  }

  private static AttentionInputs attention(Tensor q, Tensor kv) {
    return AttentionInputs.of(q, kv, kv);
  }

  private AttentionInputs tiny() {
    return attention(x(1, 1, 1, 8), x(1, 1, 1, 8));
  }

  private AttentionInputs paged(Tensor pages) {
    return attention(x(1, 1, 1, 8), pages).keyLengths(integer).pageTable(integer.broadcast(1, 1));
  }
}
