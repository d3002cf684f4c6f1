package org.flashattn.distributed;

import static org.flashattn.DataType.FP32;
import static org.flashattn.DataType.INT32;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import org.flashattn.DeviceStream;
import org.flashattn.Rotary;
import org.flashattn.RotaryInputs;
import org.flashattn.Tensor;

/**
 * A running sum in fp32 of tensors that are [B, tokens, heads, head size].
 *
 * <p>The library has no addition as such, but a rotary embedding with a cosine of 1 and a sine of
 * -1 turns a pair (x, y) into (x + y, y - x), with one rounding. So each row has the sum in its
 * first half, and takes the next term in its second.
 */
final class Sum {
  // Twice this is within the largest head size. Wider rows are cut into slabs.
  private static final int MOST_CHANNELS = 256;

  /** Some channels of every row. */
  private record Slab(Span channels, Tensor pairs, Rotary addition) {
    Tensor channelsOf(Tensor tensor) {
      return tensor.slice(-1, channels.from(), channels.to());
    }

    Tensor sum() {
      return pairs.slice(-1, 0, channels.length());
    }

    Tensor term() {
      return pairs.slice(-1, channels.length(), 2 * channels.length());
    }
  }

  private final DeviceStream stream;
  private final Tensor zero;
  private final Tensor position;
  private final List<Slab> slabs = new ArrayList<>();

  /** Starts from 0. */
  Sum(Scratch scratch, long... shape) {
    stream = scratch.stream();
    zero = scratch.tensor(FP32, 1).copyFrom(new float[] {0});
    position = scratch.tensor(INT32, 1).copyFrom(new int[] {0});
    for (long first = 0; first < shape[3]; first += MOST_CHANNELS) {
      Span channels = new Span(first, Math.min(first + MOST_CHANNELS, shape[3]));
      long width = channels.length();
      slabs.add(
          new Slab(
              channels,
              scratch.tensor(FP32, shape[0], shape[1], shape[2], 2 * width),
              Rotary.halves(row(scratch, 1, width), row(scratch, -1, width))));
    }
    clear();
  }

  void clear() {
    slabs.forEach(slab -> slab.sum().copyFrom(zero.broadcast(slab.sum().shape())));
  }

  /** Adds a term to as many tokens as it has, from one on. */
  void add(long firstToken, Tensor term) {
    Span tokens = new Span(firstToken, firstToken + term.size(1));
    for (Slab slab : slabs) {
      tokens.of(slab.term()).copyFrom(slab.channelsOf(term));
      Tensor positions = position.broadcast(term.size(0), tokens.length());
      slab.addition().run(stream, RotaryInputs.of(tokens.of(slab.pairs())).positions(positions));
    }
  }

  /** Copies as many of the first tokens as the target has. */
  void copyTo(Tensor target) {
    Span tokens = new Span(0, target.size(1));
    slabs.forEach(slab -> slab.channelsOf(target).copyFrom(tokens.of(slab.sum())));
  }

  private static Tensor row(Scratch scratch, float value, long width) {
    float[] values = new float[(int) width];
    Arrays.fill(values, value);
    return scratch.tensor(FP32, 1, width).copyFrom(values);
  }
}
