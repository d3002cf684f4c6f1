package org.flashattn.errors;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.BOOL;
import static org.flashattn.DataType.E4M3;
import static org.flashattn.DataType.FP16;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.DataType.MLA656;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.badState;
import static org.flashattn.fixtures.Expect.nullArgument;

import java.util.List;
import java.util.Map;
import org.flashattn.Append;
import org.flashattn.AppendInputs;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.BlockSelection;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCacheBuilder;
import org.flashattn.Quantization;
import org.flashattn.Rotary;
import org.flashattn.Tensor;
import org.flashattn.fixtures.Expect;
import org.flashattn.fixtures.Rig;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;

/** Latent calls, indices and latent caches that are refused before anything runs. */
class BadLatentArgumentsTest {
  private final DeviceStream stream = Device.cpu().newStream();
  private final Tensor q = stream.tensor(BF16, 2, 3, 4, 576);
  private final Tensor absorbed = q.slice(3, 0, 512);
  private final Tensor rotary = stream.tensor(BF16, 2, 3, 4, 64);
  private final Tensor k = stream.tensor(BF16, 2, 70, 1, 576);
  private final Tensor packed = stream.tensor(MLA656, 2, 70, 1, 656);
  private final Tensor indices = stream.tensor(INT32, 2, 3, 5);
  private final Quantization one = Quantization.of(stream.tensor(FP32, 1, 1, 1, 1));
  private final AttentionInputs latent = AttentionInputs.latent(q, k, 512);
  private final AttentionInputs parts = AttentionInputs.latent(absorbed, k, 512);
  private final AttentionInputs plain = AttentionInputs.of(q, k, k);

  @AfterEach
  void close() {
    stream.close();
  }

  /** The other tests spoil these. */
  @Test
  void theGoodCallsAreTaken() {
    for (AttentionInputs good :
        List.of(
            latent, parts.rotaryQueries(rotary), AttentionInputs.latent(q, packed, 512), plain)) {
      assertThat(Attention.full().explain(stream, good.indices(indices)).kernel()).isNotEmpty();
    }
  }

  @Test
  void nulls() {
    nullArgument(() -> AttentionInputs.latent(null, k, 512), "q");
    nullArgument(() -> AttentionInputs.latent(q, null, 512), "k");
    nullArgument(() -> latent.indices(null), "indices");
    Expect.thrown(NullPointerException.class, () -> parts.rotaryQueries(null), "is null");
  }

  @Test
  void valueSizesOutsideTheKeys() {
    for (int size : new int[] {0, -1, 577, Integer.MAX_VALUE, Integer.MIN_VALUE}) {
      refuse(AttentionInputs.latent(q, k, size), "v_from_k is " + size, "576");
    }
  }

  @Test
  void whatOnlyOrdinaryAttentionHas() {
    refuse(latent.valueQuantization(one), "v_scale", "v_from_k");
    Tensor bytes = stream.tensor(E4M3, k.shape());
    refuse(AttentionInputs.latent(stream.tensor(E4M3, q.shape()), bytes, 512), "q ", "v_from_k");
    AttentionResult result = outputs(512);
    badArgument(
        () -> Attention.full().backward(stream, latent, result, result), "v_from_k", "backward");
    badArgument(() -> Attention.full().forward(stream, latent, outputs(576)), "out", "v_from_k");
  }

  @Test
  void queriesThatDoNotAddUp() {
    refuse(parts, "k ", "512");
    refuse(latent.rotaryQueries(rotary), "q ", "512", "q_rotary");
    refuse(plain.rotaryQueries(rotary), "q_rotary", "v_from_k");
    refuse(AttentionInputs.latent(q, k, 576).rotaryQueries(rotary.slice(3, 0, 0)), "q_rotary");
    refuse(parts.rotaryQueries(stream.tensor(FP16, rotary.shape())), "q_rotary", "type");
    refuse(parts.rotaryQueries(rotary.select(0, 0)), "q_rotary");
    for (int axis = 0; axis < 4; axis++) {
      refuse(parts.rotaryQueries(rotary.slice(axis, 0, 1)), "q_rotary", "expected");
    }
  }

  @Test
  void mla656OutsideItsOneUse() {
    refuse(AttentionInputs.latent(q, packed, 576), "v_from_k is 576", "512", "mla656");
    refuse(AttentionInputs.latent(absorbed, packed, 512), "mla656", "576");
    refuse(AttentionInputs.latent(q, packed.slice(3, 0, 576), 512), "k ", "656");
    refuse(AttentionInputs.latent(q, packed, 512).keyQuantization(one), "k_scale", "mla656");
    refuse(AttentionInputs.latent(stream.tensor(MLA656, q.shape()), packed, 512), "q ", "mla656");
    refuse(AttentionInputs.of(q, packed, k), "k ", "mla656");
    refuse(AttentionInputs.of(q, k, packed), "v ", "mla656");
    badArgument(
        () -> BlockSelection.moba(64, 2).summarize(stream, AttentionInputs.latent(q, packed, 512)),
        "mla656");
    badArgument(() -> stream.tensor(E4M3, packed.shape()).copyFrom(packed), "type");
    badArgument(() -> stream.tensor(BF16, packed.shape()).copyFrom(packed), "type");
  }

  @Test
  void indicesOfOtherTypesOrShapes() {
    refuse(latent.indices(stream.tensor(FP32, indices.shape())), "indices", "int32");
    for (long[] shape : new long[][] {{6, 5}, {1, 3, 5}, {2, 2, 5}, {2, 4, 5}, {2, 3, 4, 5}}) {
      refuse(latent.indices(stream.tensor(INT32, shape)), "indices", "expected");
    }
    refuse(latent.indices(indices.slice(2, 0, 1).broadcast(2, 3, 1L << 31)), "indices", "entries");
    AttentionInputs ragged =
        AttentionInputs.latent(q.select(0, 0), k, 512).queryOffsets(Rig.ints(stream, 0, 1, 3));
    refuse(ragged.indices(indices), "indices", "ragged");
  }

  @Test
  void indicesWithWhatDependsOnAPosition() {
    Attention full = Attention.full();
    Attention blocks = full.blocks(16, 64);
    for (AttentionInputs listed : List.of(latent.indices(indices), plain.indices(indices))) {
      Map.of(
              "causal", Attention.causal(),
              "diagonal", full.diagonal(0),
              "window_left", full.windowLeft(9),
              "window_right", full.windowRight(9),
              "chunk", full.chunk(64),
              "dropout", full.dropout(0.1, 1, 0))
          .forEach((name, attention) -> refuse(attention, listed, name, "indices"));
      refuse(listed.alibi(stream.tensor(FP32, 4)), "alibi", "indices");
      refuse(listed.bias(stream.tensor(FP32, 2, 4, 3, 70)), "bias", "indices");
      refuse(listed.mask(stream.tensor(BOOL, 2, 4, 3, 70)), "mask", "indices");
      refuse(blocks, listed.blockMask(stream.tensor(BOOL, 2, 4, 1, 2)), "block_mask", "indices");
      refuse(blocks, listed.blockLists(stream.tensor(INT32, 2, 4, 1, 2)), "block_lists", "indices");
    }
    AttentionResult probs = outputs(512).withProbabilities(stream.tensor(BF16, 2, 4, 3, 70));
    badArgument(() -> full.forward(stream, latent.indices(indices), probs), "probs", "indices");
  }

  @Test
  void otherOperationsTakeNeitherIndicesNorRotaryQueries() {
    AttentionResult result = outputs(576);
    badArgument(
        () -> Attention.full().backward(stream, plain.indices(indices), result, result),
        "indices",
        "backward");
    Tensor bytes = stream.tensor(E4M3, 2, 3, 4, 64);
    refuse(AttentionInputs.of(bytes, bytes, bytes).indices(indices), "q ", "indices");

    BlockSelection moba = BlockSelection.moba(64, 2);
    Tensor summaries = moba.newSummaries(stream, latent);
    AttentionInputs inParts = parts.rotaryQueries(rotary).summaries(summaries);
    badArgument(() -> moba.select(stream, Attention.causal(), inParts), "q_rotary", "select");
    AttentionInputs listed = latent.indices(indices).summaries(summaries);
    badArgument(() -> moba.select(stream, Attention.causal(), listed), "indices", "select");
  }

  @Test
  void outputsOverRotaryQueriesOrIndices() {
    Tensor out = stream.tensor(BF16, absorbed.shape());
    AttentionInputs inputs = parts.rotaryQueries(out.slice(3, 448, 512));
    badArgument(
        () -> Attention.full().forward(stream, inputs, AttentionResult.of(out)), "out", "q_rotary");

    AttentionResult over =
        AttentionResult.of(out, stream.wrap(indices.address(), 96, FP32, 2, 3, 4));
    badArgument(
        () -> Attention.full().forward(stream, latent.indices(indices), over), "lse", "indices");
  }

  @Test
  void appends() {
    Tensor fresh = stream.tensor(BF16, 2, 3, 1, 576);
    Tensor lengths = Rig.ints(stream, 0, 0);
    Tensor table = stream.tensor(FP32, 100, 32);
    Append rotating = Append.rotary(Rotary.halves(table, table).start(512));
    AppendInputs inputs = AppendInputs.latent(fresh, packed, lengths);
    rotating.prepare(stream, inputs.rotaryQueries(rotary)).close();

    refuse(Append.plain(), inputs.rotaryQueries(rotary), "q_rotary");
    refuse(rotating, inputs.queries(q).rotaryQueries(rotary), "q and q_rotary");
    refuse(rotating, inputs.rotaryQueries(q), "q_rotary", "rotary_start");
    refuse(rotating, inputs.rotaryQueries(stream.tensor(FP16, rotary.shape())), "q_rotary", "type");
    refuse(rotating, inputs.rotaryQueries(fresh.slice(3, 512, 576)), "q_rotary", "k_new");
    refuse(rotating.dynamicScales(), inputs, "dynamic_scales", "mla656");
    refuse(rotating, inputs.keyQuantization(one), "k_scale", "mla656");
    refuse(Append.plain(), AppendInputs.latent(fresh.slice(3, 0, 512), packed, lengths), "576");
    refuse(Append.plain(), AppendInputs.latent(fresh, packed.slice(3, 0, 576), lengths), "656");
    refuse(Append.plain(), AppendInputs.of(fresh, fresh, packed, k, lengths), "v ", "mla656");
    refuse(Append.plain(), AppendInputs.of(fresh, fresh, k, packed, lengths), "v ", "mla656");
  }

  @Test
  void cacheSettings() {
    badArgument(() -> cache(BF16).latent(0), "is 0");
    badArgument(cache(BF16).headSize(64).latent(65)::build, "is 65", "64");
    badArgument(cache(MLA656)::build, "latent", "MLA656");
    badArgument(cache(MLA656).latent(256)::build, "512", "MLA656");
    badArgument(cache(MLA656).latent(512).headSize(512)::build, "576", "MLA656");
    badArgument(cache(MLA656).latent(512).quantization(0, one)::build, "quantization", "MLA656");
    badArgument(cache(MLA656).latent(512).dynamicScales()::build, "dynamicScales", "MLA656");
    badArgument(cache(MLA656).latent(512).summaries(64)::build, "summaries", "MLA656");
    badArgument(cache(E4M3).latent(512).quantization(0, one, one)::build, "values", "latent");
    badArgument(cache(E4M3).quantization(0, one)::build, "values", "latent");
  }

  @Test
  void stepsOfTheOtherKindOfCache() {
    Tensor fresh = stream.tensor(BF16, 1, 1, 576);
    KvCache.Batch keysOnly = cache(BF16).latent(512).build().newBatch(1, 1, 16);
    badState(() -> keysOnly.appendInputs(0, fresh, fresh), "latent");
    KvCache.Batch both = cache(BF16).build().newBatch(1, 1, 16);
    badState(() -> both.appendInputs(0, fresh), "latent");
  }

  @Test
  void slotsOfTokensThatASequenceLacks() {
    KvCache cache = cache(MLA656).latent(512).build();
    KvCache.Sequence sequence = cache.add();
    cache.newBatch(1, 20, 20).extend(List.of(sequence), 20);
    assertThat(cache.slots(sequence, -1, Integer.MIN_VALUE)).containsExactly(-1, -1);
    badArgument(() -> cache.slots(sequence, 19, 20), "tokens[1] is 20");
    nullArgument(() -> cache.slots(sequence, (int[]) null), "tokens");
  }

  private KvCacheBuilder cache(DataType type) {
    return KvCache.builder(stream).layers(1).heads(1).headSize(576).type(type).pages(2);
  }

  private AttentionResult outputs(int channels) {
    return AttentionResult.of(stream.tensor(BF16, 2, 3, 4, channels), stream.tensor(FP32, 2, 3, 4));
  }

  private void refuse(AttentionInputs wrong, String... words) {
    refuse(Attention.full(), wrong, words);
  }

  private void refuse(Attention attention, AttentionInputs wrong, String... words) {
    badArgument(() -> attention.forward(stream, wrong), words);
  }

  private void refuse(Append append, AppendInputs wrong, String... words) {
    badArgument(() -> append.prepare(stream, wrong), words);
  }
}
