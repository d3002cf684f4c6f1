package org.flashattn.samples.layer;

import org.flashattn.BlockSelection;

/**
 * A selection with its default options.
 *
 * @param shared whether it is shared selection rather than exact MoBA
 * @param blockSize the keys in a block
 * @param topK as that kind of selection counts it
 */
public record Sparsity(boolean shared, int blockSize, int topK) {
  /** Returns the selection for prompts. */
  public BlockSelection selection() {
    return shared ? BlockSelection.shared(blockSize, topK) : BlockSelection.moba(blockSize, topK);
  }

  /** Returns the sizes in short, such as {@code block128 top8}. */
  public String sizes() {
    return "block" + blockSize + " top" + topK;
  }

  /** Counts the blocks before its own that a query picks. */
  int picks() {
    return shared ? topK : topK - 1;
  }
}
