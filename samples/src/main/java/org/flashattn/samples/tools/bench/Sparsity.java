package org.flashattn.samples.tools.bench;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.BitSet;
import java.util.List;
import java.util.Optional;
import java.util.SplittableRandom;
import java.util.stream.IntStream;
import org.flashattn.AttentionInputs;
import org.flashattn.BlockSelection;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;
import org.flashattn.samples.check.SelectionCheck;

/**
 * Attention over some of the blocks of keys.
 *
 * @param kind how the blocks are chosen
 * @param blockSize the keys in a block
 * @param count a selection's top k, or of how many blocks a mask keeps one
 */
record Sparsity(Kind kind, int blockSize, int count) {
  /** The queries that share a list in a prompt's shared selection. */
  private static final int TILE_QUERIES = 128;

  enum Kind {
    MASK,
    MOBA,
    SHARED
  }

  /**
   * The calls in order, of which attention is the last.
   *
   * @param selectionBytes the size of the summaries and the lists
   */
  record Calls(List<PreparedCall> all, long selectionBytes) {}

  /** Takes {@code blocksN keep1inN}, or {@code moba} or {@code shared} with {@code blockN topN}. */
  static Optional<Sparsity> take(Words words) {
    int masked = words.optionalNumber("blocks");
    if (masked > 0) {
      return Optional.of(new Sparsity(Kind.MASK, masked, words.number("keep1in")));
    }
    // A decoding row that is named for MoBA may add that its selection is the shared one.
    boolean moba = words.has("moba");
    Kind kind = words.has("shared") ? Kind.SHARED : moba ? Kind.MOBA : null;
    return Optional.ofNullable(kind)
        .map(given -> new Sparsity(given, words.number("block"), words.number("top")));
  }

  /** Returns the share of dense attention's work that counts. For a selection, that is all. */
  double shareOfWork() {
    return kind == Kind.MASK ? 1.0 / count : 1;
  }

  /** Prepares the calls. A decoding step finds its summaries made, and a prompt makes them. */
  Calls prepare(Layer layer, boolean decoding) {
    if (kind == Kind.MASK) {
      return new Calls(List.of(masked(layer)), 0);
    }
    boolean shared = kind == Kind.SHARED;
    BlockSelection ofPrompt =
        shared ? BlockSelection.shared(blockSize, count) : BlockSelection.moba(blockSize, count);
    BlockSelection selection = decoding ? ofPrompt.forDecoding() : ofPrompt;
    DeviceStream stream = layer.stream;
    AttentionInputs plain = layer.newInputs();
    List<PreparedCall> calls = new ArrayList<>();
    Tensor summaries =
        decoding ? selection.summarize(stream, plain) : selection.newSummaries(stream, plain);
    if (!decoding) {
      calls.add(selection.prepareSummarize(stream, plain, summaries));
    }
    AttentionInputs inputs = plain.summaries(summaries);
    Tensor lists = selection.newLists(stream, inputs);
    layer.attention = layer.attention.blocks(selection);
    calls.add(selection.prepareSelect(stream, layer.attention, inputs, lists));
    calls.add(layer.prepare(inputs.blockLists(lists)));

    // MoBA's top k counts the query's own block.
    SelectionCheck check =
        new SelectionCheck(
            layer.shape, layer.q, layer.store, summaries, blockSize, shared ? count : count - 1);
    long headsPerList = layer.shape.queryHeads() / lists.size(1);
    int queriesPerList = shared && !decoding ? TILE_QUERIES : 1;
    layer.check.limitKeys(
        place -> {
          Tensor ofHead = lists.select(0, place.sequence()).select(0, place.head() / headsPerList);
          BitSet kept = new BitSet();
          int[] list = ofHead.select(0, place.row() / queriesPerList).toIntArray();
          Arrays.stream(list).filter(block -> block >= 0).forEach(kept::set);
          check.check(place, kept);
          return keysOf(kept.stream());
        });
    return new Calls(calls, summaries.elements() * Float.BYTES + lists.elements() * Integer.BYTES);
  }

  /** Square blocks, of which each row keeps some at random. */
  private PreparedCall masked(Layer layer) {
    int blocks = (layer.shape.length() + blockSize - 1) / blockSize;
    int heads = layer.shape.queryHeads();
    Tensor mask = layer.stream.tensor(DataType.BOOL, layer.shape.batch(), heads, blocks, blocks);
    boolean[] kept = new boolean[Math.toIntExact(mask.elements())];
    SplittableRandom random = new SplittableRandom(1);
    for (int row = 0; row < kept.length; row += blocks) {
      for (int block : random.ints(0, blocks).distinct().limit(blocks / count).toArray()) {
        kept[row + block] = true;
      }
    }
    layer.check.limitKeys(
        place -> {
          int row = (place.sequence() * heads + place.head()) * blocks + place.row() / blockSize;
          return keysOf(IntStream.range(0, blocks).filter(block -> kept[row * blocks + block]));
        });
    layer.attention = layer.attention.blocks(blockSize, blockSize);
    return layer.prepare(layer.newInputs().blockMask(mask.copyFrom(kept)));
  }

  private BitSet keysOf(IntStream blocks) {
    BitSet keys = new BitSet();
    blocks.forEach(block -> keys.set(block * blockSize, (block + 1) * blockSize));
    return keys;
  }
}
