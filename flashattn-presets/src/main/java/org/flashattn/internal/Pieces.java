package org.flashattn.internal;

import java.util.ArrayList;
import java.util.List;
import org.flashattn.Tensor;

/** Cuts a tensor of any size and strides into small views. */
public final class Pieces {
  private Pieces() {}

  /**
   * {@return views that hold the tensor's elements in row-major order} The first is the largest.
   *
   * @param tensor the tensor, which is its own one piece if it is small or empty
   * @param maxElements the most elements in a piece
   */
  public static List<Tensor> of(Tensor tensor, int maxElements) {
    if (tensor.elements() <= maxElements) {
      return List.of(tensor);
    }
    List<Tensor> pieces = new ArrayList<>();
    long rows = tensor.size(0);
    long rowsEach = maxElements / (tensor.elements() / rows);
    for (long row = 0; row < rows; row += Math.max(rowsEach, 1)) {
      if (rowsEach == 0) {
        pieces.addAll(of(tensor.select(0, row), maxElements));
      } else {
        pieces.add(tensor.slice(0, row, Math.min(row + rowsEach, rows)));
      }
    }
    return pieces;
  }
}
