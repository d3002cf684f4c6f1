package org.flashattn;

import java.util.List;

/**
 * The types and the scales of 8-bit attention.
 *
 * @param types those of q, k and v
 * @param scales what shares a scale in q, k and v; empty if there are no scales
 * @param signed whether some scales are negative, and some 0
 */
record EightBit(List<DataType> types, List<Sharing> scales, boolean signed) {
  static final EightBit FP8 = of(DataType.E4M3, DataType.E4M3, DataType.E4M3);
  static final EightBit INT8 = of(DataType.INT8, DataType.INT8, DataType.E4M3);

  /** One for each kind of instruction. */
  static final List<EightBit> USUAL = List.of(FP8, INT8);

  static EightBit of(DataType q, DataType k, DataType v) {
    return new EightBit(List.of(q, k, v), List.of(Sharing.HEAD, Sharing.HEAD, Sharing.HEAD), false);
  }

  EightBit scaled(Sharing... sharings) {
    return new EightBit(types, List.of(sharings), signed);
  }

  EightBit inBlocks(int tokens) {
    return scaled(Sharing.blocks(tokens), Sharing.blocks(tokens), Sharing.CHANNEL);
  }

  EightBit withSigns() {
    return new EightBit(types, scales, true);
  }

  /** The value of scale_block, or 0. */
  int block() {
    return scales.stream().mapToInt(Sharing::block).max().orElse(0);
  }

  @Override
  public String toString() {
    return types + " scaled " + scales + (signed ? " with signs" : "");
  }
}
