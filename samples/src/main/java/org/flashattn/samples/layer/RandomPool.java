package org.flashattn.samples.layer;

import java.util.SplittableRandom;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/**
 * Standard normal numbers, drawn once and kept on a device. Filling a tensor from them takes a few
 * copies on the device, where drawing and uploading its own would take seconds.
 */
public final class RandomPool implements AutoCloseable {
  private static final int SIZE = 1 << 22;
  private static final int RUN = SIZE / 2;

  private final SplittableRandom random = new SplittableRandom(1);
  private final DeviceStream stream;
  private final Tensor pool;

  /** Draws the numbers, always the same ones, and uploads them. */
  public RandomPool(Device device) {
    float[] numbers = new float[SIZE];
    for (int i = 0; i < SIZE; i++) {
      numbers[i] = (float) random.nextGaussian();
    }
    stream = device.newStream();
    try {
      pool = stream.tensor(DataType.FP32, SIZE).copyFrom(numbers);
      stream.synchronize();
    } catch (RuntimeException e) {
      stream.close();
      throw e;
    }
  }

  /** Fills a packed tensor with runs that start at random places in the pool. */
  public void fill(Tensor tensor) {
    Tensor flat = tensor.reshape(tensor.elements());
    for (long at = 0; at < flat.elements(); at += RUN) {
      long length = Math.min(RUN, flat.elements() - at);
      long from = random.nextInt(SIZE - RUN);
      flat.slice(0, at, at + length).copyFrom(pool.slice(0, from, from + length));
    }
  }

  @Override
  public void close() {
    stream.close();
  }
}
