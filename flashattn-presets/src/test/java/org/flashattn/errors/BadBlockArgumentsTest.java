package org.flashattn.errors;

import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.BOOL;
import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Expect.nullArgument;

import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.BlockSelection;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.Tensor;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;

/** Blocks, summaries and selections that are refused before anything runs. */
class BadBlockArgumentsTest {
  private final DeviceStream stream = Device.cpu().newStream();
  private final Tensor keys = stream.tensor(BF16, 2, 300, 2, 32);
  private final AttentionInputs inputs =
      AttentionInputs.of(stream.tensor(BF16, 2, 40, 4, 32), keys, keys);
  private final Tensor mask = stream.tensor(BOOL, 2, 4, 3, 5);
  private final Attention sparse = Attention.causal().blocks(16, 64);
  private final BlockSelection moba = BlockSelection.moba(64, 3);

  @AfterEach
  void close() {
    stream.close();
  }

  @Test
  void blockSizes() {
    for (int queries : new int[] {0, -16, 8, 24}) {
      refuse(sparse.blocks(queries, 64), inputs.blockMask(mask), "block_q is " + queries, "16");
    }
    for (int size : new int[] {0, -64, 32, 96}) {
      refuse(sparse.blocks(16, size), inputs.blockMask(mask), "block_k is " + size, "64");
      badArgument(() -> BlockSelection.moba(size, 2), "blockSize is " + size);
      badArgument(() -> KvCache.builder(stream).summaries(size), "blockSize is " + size);
    }
  }

  @Test
  void sizesComeWithEitherAMaskOrLists() {
    Tensor lists = stream.tensor(INT32, 2, 4, 3, 2);
    refuse(sparse, inputs, "block_mask or block_lists");
    refuse(Attention.causal(), inputs.blockMask(mask), "block_mask", "block_q");
    refuse(Attention.causal(), inputs.blockLists(lists), "block_lists", "block_q");
    refuse(sparse, inputs.blockMask(mask).blockLists(lists), "both");
    nullArgument(() -> sparse.blocks(null), "selection");
  }

  @Test
  void masksAndListsOfOtherTypesOrShapes() {
    refuse(sparse, inputs.blockLists(mask), "block_lists", "int32");
    refuse(sparse, inputs.blockMask(stream.tensor(INT32, mask.shape())), "block_mask", "bool");
    refuse(sparse, inputs.blockMask(mask.select(0, 0)), "block_mask");
    for (long[] shape : new long[][] {{3, 4, 3, 5}, {2, 3, 3, 5}, {2, 4, 2, 5}, {2, 4, 4, 5}}) {
      refuse(sparse, inputs.blockMask(stream.tensor(BOOL, shape)), "block_mask", "expected");
      refuse(sparse, inputs.blockLists(stream.tensor(INT32, shape)), "block_lists", "expected");
    }
    refuse(sparse, inputs.blockMask(mask.slice(3, 0, 4)), "4 blocks of keys", "expected 5");
  }

  @Test
  void theNumbersOfASelection() {
    badArgument(() -> BlockSelection.moba(64, 0), "topK is 0");
    badArgument(() -> BlockSelection.moba(64, 66), "topK is 66");
    badArgument(() -> BlockSelection.shared(64, 65), "topK is 65");
    badArgument(() -> moba.firstBlocks(-1), "firstBlocks is -1");
    badArgument(() -> moba.newestBlocks(0), "newestBlocks is 0");
    badArgument(() -> moba.denseBelow(-1), "denseBelow is -1");
    badArgument(() -> moba.maxQueries(0), "maxQueries is 0");
  }

  @Test
  void summariesAndWeightsOfOtherTypesOrShapes() {
    for (Tensor wrong : new Tensor[] {stream.tensor(FP32, 2, 4, 2, 32), keys.slice(1, 0, 5)}) {
      badArgument(() -> moba.summarize(stream, inputs, wrong), "summaries");
      badArgument(() -> moba.select(stream, sparse, inputs.summaries(wrong)), "summaries");
    }
    badArgument(
        () -> moba.weights(stream.tensor(FP32, 2, 128, 32)).summarize(stream, inputs), "weights");
    badArgument(
        () -> moba.weights(stream.tensor(BF16, 2, 64, 32)).summarize(stream, inputs), "weights");
  }

  @Test
  void selectingNeedsCausalAttentionSummariesAndRoom() {
    Tensor lists = moba.newLists(stream, inputs);
    AttentionInputs summarised = inputs.summaries(moba.newSummaries(stream, inputs));
    badArgument(() -> moba.select(stream, Attention.full(), summarised, lists), "causal");
    badArgument(() -> moba.select(stream, sparse, inputs, lists), "no summaries");
    Tensor one = lists.slice(0, 0, 1);
    for (Tensor wrong : new Tensor[] {lists.slice(3, 0, 2), one, one.broadcast(lists.shape())}) {
      badArgument(() -> moba.select(stream, sparse, summarised, wrong), "block_lists");
    }
  }

  @Test
  void aCacheServesOnlyItsOwnBlockSize() {
    KvCache cache =
        KvCache.builder(stream)
            .layers(1)
            .heads(2)
            .headSize(32)
            .type(BF16)
            .pageSize(16)
            .pages(8)
            .summaries(128)
            .build();
    AttentionInputs step =
        cache.newBatch(1, 1, 128).attentionInputs(0, stream.tensor(BF16, 1, 4, 32));
    badArgument(() -> moba.select(stream, sparse, step), "blockSize is 64", "128");
  }

  private void refuse(Attention attention, AttentionInputs wrong, String... parts) {
    badArgument(() -> attention.forward(stream, wrong), parts);
  }
}
