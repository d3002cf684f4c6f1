package org.flashattn;

import java.util.Arrays;

/**
 * Along which axes the scales of 8-bit attention differ.
 *
 * @param block the tokens that share a scale; 0 for all of a sequence
 */
record Sharing(boolean sequences, int block, boolean heads, boolean channels) {
  static final Sharing TENSOR = new Sharing(false, 0, false, false);
  static final Sharing HEAD = new Sharing(true, 0, true, false);
  static final Sharing CHANNEL = new Sharing(true, 0, true, true);

  /** Takes an element's place in an input's data, and the number of its scale. */
  interface Visitor {
    void visit(int element, int scale);
  }

  static Sharing blocks(int tokens) {
    return new Sharing(true, tokens, true, false);
  }

  /** The quantiser that makes such scales. */
  Quantizer quantizer(DataType type) {
    if (block > 0) {
      return Quantizer.perBlock(type, block);
    }
    if (channels) {
      return Quantizer.perChannel(type);
    }
    return heads ? Quantizer.perHead(type) : Quantizer.perTensor(type);
  }

  /** The shape of the scales, with just enough blocks for the longest sequence. */
  long[] shape(Workload.Input input) {
    int longest = Math.max(Arrays.stream(input.lengths).max().orElse(0), 1);
    return new long[] {
      sequences ? input.lengths.length : 1,
      block == 0 ? 1 : (longest + block - 1) / block,
      heads ? input.heads : 1,
      channels ? input.channels : 1
    };
  }

  int count(Workload.Input input) {
    return (int) Arrays.stream(shape(input)).reduce(1, (a, b) -> a * b);
  }

  /** Visits the elements that are part of a sequence. */
  void forEach(Workload.Input input, Visitor visitor) {
    long[] shape = shape(input);
    for (int b = 0; b < input.lengths.length; b++) {
      for (int token = 0; token < input.lengths[b]; token++) {
        long group = (sequences ? b : 0) * shape[1] + (block == 0 ? 0 : token / block);
        for (int head = 0; head < input.heads; head++) {
          int first = (int) ((group * shape[2] + (heads ? head : 0)) * shape[3]);
          int at = input.at(b, token, head);
          for (int c = 0; c < input.channels; c++) {
            visitor.visit(at + c, first + (channels ? c : 0));
          }
        }
      }
    }
  }

  @Override
  public String toString() {
    return "[%s, %s, %s, %s]"
        .formatted(
            sequences ? "B" : 1,
            block == 0 ? 1 : "S/" + block,
            heads ? "H" : 1,
            channels ? "D" : 1);
  }
}
