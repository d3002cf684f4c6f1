package org.flashattn.tensors;

import static org.assertj.core.api.Assertions.assertThat;
import static org.flashattn.DataType.FP32;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Numbers.counting;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Random;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;

/** The arithmetic of views, which is the same on every device. */
class ViewsTest {
  private final DeviceStream stream = Device.cpu().newStream();
  private final Tensor x = stream.tensor(FP32, 2, 3, 4).copyFrom(counting(24));

  @AfterEach
  void close() {
    stream.close();
  }

  @Test
  void describesItself() {
    assertThat(x.rank()).isEqualTo(3);
    assertThat(x.elements()).isEqualTo(24);
    assertThat(x.size(-1)).isEqualTo(4);
    assertThat(x.strides()).containsExactly(12, 4, 1);
    assertThat(x.slice(1, 2, 3).address()).isEqualTo(x.address() + 32);
    assertThat(x).hasToString("FP32[2, 3, 4] on cpu");
  }

  @Test
  void sharesNoArrayWithTheCaller() {
    long[] shape = {6, 4};
    Tensor view = x.reshape(shape);
    shape[0] = 1000;
    view.shape()[0] = 1000;
    view.strides()[0] = 1000;
    assertThat(view.toFloatArray()).isEqualTo(counting(24));
  }

  @Test
  void eachKindOfViewPicksItsElements() {
    assertThat(x.slice(-1, 1, 3).select(1, 2).toFloatArray()).containsExactly(9, 10, 21, 22);
    assertThat(x.select(2, 0).transpose(0, -1).toFloatArray()).containsExactly(0, 12, 4, 16, 8, 20);
    assertThat(x.select(0, 1).select(0, 1).select(0, 1).toFloatArray()).containsExactly(17);
    assertThat(x.select(0, 1).slice(1, 0, 1).broadcast(1, 3, 2).toFloatArray())
        .containsExactly(12, 12, 16, 16, 20, 20);
    assertThat(x.select(0, 1).strided(new long[] {2, 2}, new long[] {10, 1}).toFloatArray())
        .containsExactly(12, 13, 22, 23);
    assertThat(x.reshape(4, -1, 2).shape()).containsExactly(4, 3, 2);
    assertThat(x.slice(0, 2, 2).reshape(0, 7).toFloatArray()).isEmpty();
  }

  @Test
  void refusesViewsThatDoNotExist() {
    badArgument(() -> x.size(3), "axis is 3", "[2, 3, 4]");
    badArgument(() -> x.transpose(0, -4), "axis is -4");
    badArgument(() -> x.slice(1, 2, 4), "[2, 4)", "axis 1");
    badArgument(() -> x.slice(1, 2, 1), "[2, 1)");
    badArgument(() -> x.slice(1, -1, 1), "[-1, 1)");
    badArgument(() -> x.select(0, 2), "index is 2");
    badArgument(() -> x.reshape(-1, 5), "[-1, 5]", "24 elements");
    badArgument(() -> x.reshape(-1, -1), "at most one");
    badArgument(() -> x.slice(0, 0, 0).reshape(-1, 0), "[-1, 0]");
    badArgument(() -> x.reshape(5, 5), "[5, 5]", "24 elements");
    badArgument(() -> x.transpose(0, 1).reshape(6, 4), "[6, 4]", "without a copy");
    badArgument(() -> x.broadcast(4, 3, 4), "[4, 3, 4]", "[2, 3, 4]");
    badArgument(() -> x.broadcast(3, 4), "[3, 4]");
    badArgument(() -> x.broadcast(1L << 60, 2, 3, 4), "2^56");
  }

  @Test
  void refusesViewsThatLeaveTheirMemory() {
    badArgument(() -> x.strided(new long[] {25}, new long[] {1}), "100 bytes", "96");
    badArgument(() -> x.select(0, 1).strided(new long[] {2}, new long[] {12}), "52 bytes", "48");
    badArgument(() -> x.strided(new long[] {5}, new long[] {1L << 62}), "strides is", "2^56");
    badArgument(() -> x.strided(new long[] {2}, new long[] {-1}), "strides is [-1]", "negative");
    badArgument(() -> x.strided(new long[] {2, 2}, new long[] {1}), "strides is [1]", "2 numbers");
  }

  /** A reshape succeeds exactly if some strides give the elements in the same order. */
  @Test
  void reshapesRandomViews() {
    Random random = new Random(7);
    Tensor base = stream.tensor(FP32, 4, 6, 2, 6).copyFrom(counting(288));
    int reshaped = 0;
    for (int round = 0; round < 2000; round++) {
      Tensor view = randomView(base, random);
      float[] places = view.toFloatArray();
      long[] shape = randomShape(view.elements(), random);
      if (hasStrides(places, shape)) {
        assertThat(view.reshape(shape).toFloatArray())
            .as("round %s: %s as %s", round, view, Arrays.toString(shape))
            .isEqualTo(places);
        reshaped++;
      } else {
        badArgument(() -> view.reshape(shape), "without a copy");
      }
    }
    assertThat(reshaped).isBetween(200, 1800);
  }

  private static Tensor randomView(Tensor base, Random random) {
    Tensor view = base;
    for (int step = random.nextInt(4); step > 0; step--) {
      int axis = random.nextInt(4);
      long from = random.nextLong(view.size(axis));
      long[] grown = view.shape();
      grown[axis] = 3;
      view =
          switch (random.nextInt(3)) {
            case 0 -> view.transpose(axis, random.nextInt(4));
            case 1 -> view.slice(axis, from, random.nextLong(from, view.size(axis)) + 1);
            default -> view.slice(axis, from, from + 1).broadcast(grown);
          };
    }
    return view;
  }

  private static long[] randomShape(long elements, Random random) {
    List<Long> sizes = new ArrayList<>();
    long rest = elements;
    for (int tries = 0; tries < 7; tries++) {
      long size = random.nextLong(1, 7);
      if (rest % size == 0) {
        sizes.add(size);
        rest /= size;
      }
    }
    sizes.add(rest);
    Collections.shuffle(sizes, random);
    return sizes.stream().mapToLong(Long::longValue).toArray();
  }

  /** Whether each step along an axis of the shape moves equally far. */
  private static boolean hasStrides(float[] places, long[] shape) {
    int inner = 1;
    for (int axis = shape.length - 1; axis >= 0; inner *= (int) shape[axis--]) {
      for (int i = 0; i < places.length; i++) {
        if (i / inner % shape[axis] > 0
            && places[i] - places[i - inner] != places[inner] - places[0]) {
          return false;
        }
      }
    }
    return true;
  }
}
