package org.flashattn.samples.examples;

import java.util.SplittableRandom;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/**
 * Standard normal numbers, which stand in for a model's activations. They are drawn once and kept
 * on the device, since drawing and uploading each large tensor would take seconds.
 */
public final class RandomTensors {
  private static final int SIZE = 1 << 22;
  private static final int RUN = SIZE / 2;
  private static final int PHASES = 8;

  private final SplittableRandom random = new SplittableRandom(1);
  private final Tensor pool;
  private int phase;

  /** Draws the numbers, always the same ones. They last as long as the stream. */
  public RandomTensors(DeviceStream stream) {
    float[] numbers = new float[SIZE];
    for (int i = 0; i < SIZE; i++) {
      numbers[i] = (float) random.nextGaussian();
    }
    pool = stream.tensor(DataType.FP32, SIZE).copyFrom(numbers);
    stream.synchronize();
  }

  /**
   * Fills a packed tensor with runs that start at random places in the pool, and returns it. Their
   * places differ modulo 8 from those of the last seven tensors, so that no query equals a key.
   */
  public Tensor fill(Tensor tensor) {
    Tensor flat = tensor.reshape(tensor.elements());
    for (long at = 0; at < flat.elements(); at += RUN) {
      long length = Math.min(RUN, flat.elements() - at);
      long from = (long) random.nextInt((SIZE - RUN) / PHASES) * PHASES + phase;
      flat.slice(0, at, at + length).copyFrom(pool.slice(0, from, from + length));
    }
    phase = (phase + 1) % PHASES;
    return tensor;
  }
}
