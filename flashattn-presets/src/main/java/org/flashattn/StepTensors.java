package org.flashattn;

import java.util.List;
import org.flashattn.PagePool.Chain;

/** A batch's offsets, lengths and page table, at fixed addresses on the device. */
final class StepTensors {
  /** CUDA queues an upload of up to 64 KiB without waiting for earlier work. */
  private static final int UPLOAD_ENTRIES = 1 << 14;

  private final int rows;
  private final TableMirror mirror;
  // The offsets, the lengths before the step and those after it, which one upload sets.
  private final int[] counts;
  private final Tensor deviceCounts;
  private final Tensor offsets;
  private final Tensor lengthsBefore;
  private final Tensor lengthsAfter;
  private final Tensor table;
  private final Tensor flatTable;

  /** Starts with every row empty. */
  StepTensors(Allocations allocations, int rows, int width) {
    this.rows = rows;
    mirror = new TableMirror(rows, width);
    counts = new int[3 * rows + 1];
    deviceCounts = allocations.tensor(DataType.INT32, counts.length).copyFrom(counts);
    offsets = deviceCounts.slice(0, 0, before(0));
    lengthsBefore = deviceCounts.slice(0, before(0), after(0));
    lengthsAfter = deviceCounts.slice(0, after(0), counts.length);
    table = allocations.tensor(DataType.INT32, rows, width);
    flatTable = table.reshape(table.elements());
  }

  /** A latent cache has no new values. */
  AppendInputs appendInputs(CacheContents cache, int layer, Tensor newKeys, Tensor newValues) {
    return inStep(cache.appendInputs(layer, newKeys, newValues, lengthsBefore))
        .with(cache.summaries().of(layer), lengthsAfter);
  }

  /** For any tensor that has the cache's pages. */
  AppendInputs appendInputs(Tensor newKeys, Tensor pages) {
    return inStep(AppendInputs.latent(newKeys, pages, lengthsBefore));
  }

  private AppendInputs inStep(AppendInputs inputs) {
    return inputs.queryOffsets(offsets).pageTable(table);
  }

  AttentionInputs attentionInputs(CacheContents cache, int layer, Tensor q) {
    return cache
        .attentionInputs(layer, q)
        .queryOffsets(offsets)
        .keyLengths(lengthsAfter)
        .pageTable(table);
  }

  // The host keeps a copy of these three, which a caller's write would put out of date.

  Tensor table() {
    return table.readOnly();
  }

  Tensor offsets() {
    return offsets.readOnly();
  }

  Tensor lengths() {
    return lengthsAfter.readOnly();
  }

  /** Describes a step for chains that have yet to grow by their tokens. Other rows are empty. */
  void uploadCounts(List<Chain> chains, int[] tokens) {
    for (int row = 0; row < rows; row++) {
      int length = row < tokens.length ? chains.get(row).length() : 0;
      int added = row < tokens.length ? tokens[row] : 0;
      counts[row + 1] = counts[row] + added;
      counts[before(row)] = length;
      counts[after(row)] = length + added;
    }
    upload(deviceCounts, counts, 0, counts.length);
  }

  void uploadPages(List<Chain> chains) {
    mirror.update(chains, (entries, from, to) -> upload(flatTable, entries, from, to));
  }

  /** Returns the step's new tokens, over all rows. */
  int tokens() {
    return counts[rows];
  }

  /** Gives a row a length that kernels refuse, so that they skip its pages and report it. */
  void revoke(int row) {
    for (int at : new int[] {before(row), after(row)}) {
      upload(deviceCounts.slice(0, at, at + 1), new int[] {-1}, 0, 1);
    }
  }

  private int before(int row) {
    return rows + 1 + row;
  }

  private int after(int row) {
    return 2 * rows + 1 + row;
  }

  private static void upload(Tensor target, int[] values, int from, int to) {
    for (long start = from; start < to; start += UPLOAD_ENTRIES) {
      int first = (int) start;
      Copies.write(
          target.slice(0, start, Math.min(start + UPLOAD_ENTRIES, to)),
          DataType.INT32,
          (staged, at, count) -> staged.asIntBuffer().put(values, first + at, count));
    }
  }
}
