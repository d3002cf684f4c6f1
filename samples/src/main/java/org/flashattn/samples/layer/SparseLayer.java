package org.flashattn.samples.layer;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.BitSet;
import java.util.List;
import java.util.SplittableRandom;
import java.util.function.Function;
import org.flashattn.Attention;
import org.flashattn.AttentionInputs;
import org.flashattn.AttentionResult;
import org.flashattn.BlockSelection;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.PreparedCall;
import org.flashattn.Tensor;
import org.flashattn.samples.layer.BlockSource.Query;

/** Attention over some blocks of a layer's keys, with the calls that choose them. */
public final class SparseLayer implements Runnable {
  private static final int TILE_QUERIES = 128;

  private final BlockSource source;
  private final BlockCheck check;
  private final List<PreparedCall> calls = new ArrayList<>();
  private long choiceBytes;
  // Gives a query's blocks, and throws if they were chosen wrongly.
  private Function<Query, BitSet> kept;

  private SparseLayer(BlockSource source, int blockSize) {
    this.source = source;
    check = new BlockCheck(source, blockSize);
  }

  /** Prepares dense attention, as a yardstick that is as quick to check. */
  public static SparseLayer dense(Layer layer) {
    SparseLayer sparse = new SparseLayer(layer.blocks(), TILE_QUERIES);
    BitSet all = new BitSet();
    all.set(0, sparse.source.length() / TILE_QUERIES + 1);
    sparse.kept = query -> all;
    sparse.attend(layer.attention(), sparse.source.inputs());
    return sparse;
  }

  /** Prepares attention over square blocks, of which each row keeps a random one in so many. */
  public static SparseLayer masked(Layer layer, int blockSize, int oneIn) {
    SparseLayer sparse = new SparseLayer(layer.blocks(), blockSize);
    int blocks = (sparse.source.length() + blockSize - 1) / blockSize;
    int heads = layer.shape().queryHeads();
    Tensor mask = layer.stream().tensor(DataType.BOOL, layer.q().size(0), heads, blocks, blocks);
    boolean[] flags = new boolean[(int) mask.elements()];
    SplittableRandom random = new SplittableRandom(1);
    for (int row = 0; row < flags.length; row += blocks) {
      for (int block : random.ints(0, blocks).distinct().limit(blocks / oneIn).toArray()) {
        flags[row + block] = true;
      }
    }
    sparse.kept =
        query -> {
          int row = (query.sequence() * heads + query.head()) * blocks + query.row() / blockSize;
          BitSet set = new BitSet();
          for (int block = 0; block < blocks; block++) {
            set.set(block, flags[row * blocks + block]);
          }
          return set;
        };
    sparse.attend(
        layer.attention().blocks(blockSize, blockSize),
        sparse.source.inputs().blockMask(mask.copyFrom(flags)));
    return sparse;
  }

  /** Prepares a causal prompt's summaries, selection and attention. */
  public static SparseLayer prompt(Layer layer, Sparsity sparsity) {
    SparseLayer sparse = new SparseLayer(layer.blocks(), sparsity.blockSize());
    BlockSelection selection = sparsity.selection();
    Tensor summaries = selection.newSummaries(layer.stream(), sparse.source.inputs());
    sparse.calls.add(selection.prepareSummarize(layer.stream(), sparse.source.inputs(), summaries));
    sparse.selectAndAttend(sparsity, selection, summaries, sparsity.shared() ? TILE_QUERIES : 1);
    return sparse;
  }

  /** Summarises a cache now, and prepares a decoding step's selection and attention. */
  public static SparseLayer decoding(PagedLayer layer, Sparsity sparsity) {
    SparseLayer sparse = new SparseLayer(layer.blocks(), sparsity.blockSize());
    BlockSelection selection = sparsity.selection().forDecoding();
    Tensor summaries = selection.summarize(sparse.source.stream(), sparse.source.inputs());
    sparse.selectAndAttend(sparsity, selection, summaries, 1);
    return sparse;
  }

  /** Returns the calls in order; attention is the last. */
  public List<PreparedCall> calls() {
    return List.copyOf(calls);
  }

  /** Queues all of the calls. */
  @Override
  public void run() {
    calls.forEach(PreparedCall::run);
  }

  /** Counts the bytes beyond the inputs and the output: workspace, summaries and lists. */
  public long workspaceBytes() {
    return choiceBytes
        + calls.stream().mapToLong(call -> call.plan().workspaceBytes()).max().orElseThrow();
  }

  /** As {@link Layer#check}, and also of the sampled queries' choice. */
  public double check() {
    source.stream().synchronize();
    return check.sample().stream()
        .mapToDouble(query -> check.output(query, kept.apply(query)))
        .max()
        .orElseThrow();
  }

  private void selectAndAttend(
      Sparsity sparsity, BlockSelection selection, Tensor summaries, int listQueries) {
    DeviceStream stream = source.stream();
    AttentionInputs inputs = source.inputs().summaries(summaries);
    Attention attention = source.shape().mask().attention().blocks(selection);
    Tensor lists = selection.newLists(stream, inputs);
    calls.add(selection.prepareSelect(stream, attention, inputs, lists));
    attend(attention, inputs.blockLists(lists));
    choiceBytes = summaries.elements() * Float.BYTES + lists.elements() * Integer.BYTES;
    long listHeads = source.shape().queryHeads() / lists.size(1);
    kept =
        query -> {
          Tensor list =
              lists
                  .select(0, query.sequence())
                  .select(0, query.head() / listHeads)
                  .select(0, query.row() / listQueries);
          BitSet set = new BitSet();
          Arrays.stream(list.toIntArray()).filter(block -> block >= 0).forEach(set::set);
          check.choice(query, set, summaries, sparsity.picks());
          return set;
        };
  }

  private void attend(Attention attention, AttentionInputs inputs) {
    calls.add(attention.prepare(source.stream(), inputs, AttentionResult.of(source.out())));
  }
}
