package org.flashattn.samples.examples.generate;

import java.io.IOException;
import org.flashattn.Tensor;

/** Where a model gets its tensors, by their names in transformers. */
interface Weights {
  boolean has(String name);

  /** Fills a tensor, whose shape is the one that the model expects, and returns it. */
  Tensor take(String name, Tensor into) throws IOException;
}
