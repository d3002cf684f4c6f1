package org.flashattn;

import java.util.Arrays;
import java.util.BitSet;
import java.util.SplittableRandom;

/** The blocks of keys that each block of queries keeps. Lists of no query hold wild numbers. */
final class BlockData {
  private final Problem problem;
  private final Blocks blocks;
  private final long[] shape;
  private final BitSet[] rows;

  BlockData(Problem problem, SplittableRandom random) {
    this(problem, problem.blocks, problem.blocks.shape(problem));
    for (int row = 0; row < rows.length; row++) {
      for (int block = 0; block < shape[3]; block++) {
        rows[row].set(block, blocks.draw(random, row % (int) shape[2], block, (int) shape[3]));
      }
      while (blocks.pattern() == Blocks.Pattern.SHORT
          && rows[row].cardinality() > Math.max(shape[3] / 4, 1)) {
        rows[row].clear(random.nextInt((int) shape[3]));
      }
    }
  }

  private BlockData(Problem problem, Blocks blocks, long[] shape) {
    this.problem = problem;
    this.blocks = blocks;
    this.shape = shape;
    rows = new BitSet[(int) (shape[0] * shape[1] * shape[2])];
    Arrays.setAll(rows, row -> new BitSet());
  }

  /** Reads lists, and fails unless each ascends and then has only -1. */
  static BlockData of(Problem problem, Blocks blocks, long[] shape, int[] entries) {
    BlockData data = new BlockData(problem, blocks, shape);
    int width = (int) shape[3];
    for (int row = 0; row < data.rows.length; row++) {
      int[] list = Arrays.copyOfRange(entries, row * width, (row + 1) * width);
      Arrays.stream(list).filter(n -> n >= 0 && n < 1 << 20).forEach(data.rows[row]::set);
      if (!Arrays.equals(list, data.list(row, width))) {
        throw new AssertionError(
            "%s: list %s of %s is out of order: %s"
                .formatted(problem, row, Arrays.toString(shape), Arrays.toString(list)));
      }
    }
    return data;
  }

  /** The blocks that a query keeps in a query head. */
  BitSet keptBy(int sequence, int head, int query) {
    long heads = shape[0] == 1 ? 0 : sequence * shape[1];
    return rows[
        (int) ((heads + head * shape[1] / problem.queryHeads) * shape[2])
            + query / blocks.queries()];
  }

  boolean keepsTheSameAs(BlockData other) {
    return Arrays.equals(rows, other.rows);
  }

  int blockOf(int key) {
    return key / blocks.keys();
  }

  /** The share of all blocks that are kept. */
  double density() {
    double all = (double) rows.length * Blocks.count(Table.fullShape(problem)[3], blocks.keys());
    return Arrays.stream(rows).mapToInt(BitSet::cardinality).sum() / Math.max(all, 1);
  }

  Tensor upload(DeviceStream stream) {
    return blocks.areLists() ? uploadLists(stream) : uploadMask(stream);
  }

  private Tensor uploadMask(DeviceStream stream) {
    int width = (int) shape[3];
    byte[] bytes = new byte[rows.length * width];
    for (int i = 0; i < bytes.length; i++) {
      // Any byte but 0 is true.
      bytes[i] = (byte) (rows[i / width].get(i % width) ? 1 << (i % 9 % 8) : 0);
    }
    return new Placed(stream, DataType.BOOL, shape, blocks.arrangement()).fill(bytes).view(false);
  }

  private Tensor uploadLists(DeviceStream stream) {
    int width = Arrays.stream(rows).mapToInt(BitSet::cardinality).max().orElse(0);
    float[] entries = new float[rows.length * width];
    for (int row = 0; row < rows.length; row++) {
      int[] list = list(row, width);
      for (int i = 0; i < width; i++) {
        entries[row * width + i] = hasQueries(row) ? list[i] : (i % 2 == 0 ? 1e9f : -7);
      }
    }
    long[] ofLists = RowOutputs.withColumns(shape, width);
    return RowOutputs.input(stream, DataType.INT32, ofLists, blocks.arrangement(), entries);
  }

  private boolean hasQueries(int row) {
    int[] lengths = problem.queries.lengths();
    int queries =
        blocks.isBroadcast()
            ? Arrays.stream(lengths).max().orElse(0)
            : lengths[(int) (row / shape[2] / shape[1])];
    return row % shape[2] * blocks.queries() < queries;
  }

  private int[] list(int row, int width) {
    int[] list = Arrays.copyOf(rows[row].stream().toArray(), width);
    Arrays.fill(list, rows[row].cardinality(), width, -1);
    return list;
  }
}
