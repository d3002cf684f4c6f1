package org.flashattn.samples.examples.generate;

import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/**
 * What a model computes around attention, on one device. Activations are [tokens, channels]. They
 * are packed, but for those of {@link #normalise}, whose rows may lie apart.
 */
interface Arithmetic extends AutoCloseable {
  /** The stream that holds the operands, and runs the work. */
  DeviceStream stream();

  /** The type of weights and activations. */
  DataType type();

  /** Sets each row of y to the table's row for a token. A token of -1 gives any row. */
  void embed(Tensor tokens, Tensor table, Tensor y);

  /** Sets y, which may also be fp32, to x times the transpose of weight, plus {@code keep} y. */
  void multiply(Tensor x, Tensor weight, float keep, Tensor y);

  /** Adds a vector to each row of y. */
  void add(Tensor bias, Tensor y);

  /** RMS normalisation of each run of channels that is as long as the gain. y may be x. */
  void normalise(Tensor x, Tensor gain, double epsilon, Tensor y);

  /** SwiGLU: SiLU of the first half of each row of x, times its second half. */
  void gate(Tensor x, Tensor y);

  /** Sets token to the first index of the greatest fp32 logit, or to -1 if one is not finite. */
  void likeliest(Tensor logits, Tensor token);

  /** Returns the fastest way to repeat some work on the same tensors, without running it yet. */
  Runnable record(Runnable work);

  @Override
  void close();
}
