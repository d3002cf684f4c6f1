package org.flashattn.samples.check;

import java.util.BitSet;
import java.util.List;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.samples.examples.RandomTensors;
import org.flashattn.testkit.Rows;

/**
 * The contiguous inputs of a self-attention layer.
 *
 * @param stream the stream that owns the tensors
 * @param shape their sizes
 * @param q the queries
 * @param k the keys
 * @param v the values
 */
public record Activations(DeviceStream stream, Shape shape, Tensor q, Tensor k, Tensor v)
    implements KeyStore {
  /** Allocates the tensors, and leaves them to be filled. */
  public static Activations allocate(DeviceStream stream, Shape shape, DataType type) {
    Tensor q = stream.tensor(type, shape.tensorShape(shape.queryHeads()));
    Tensor k = stream.tensor(type, shape.tensorShape(shape.keyHeads()));
    return new Activations(stream, shape, q, k, stream.tensor(type, k.shape()));
  }

  /** Fills the tensors with random numbers, and returns this. */
  public Activations fill(RandomTensors random) {
    List.of(q, k, v).forEach(random::fill);
    return this;
  }

  @Override
  public Rows keys(int sequence, int keyHead, BitSet wanted) {
    return gather(shape.headOf(k, sequence, keyHead), wanted);
  }

  @Override
  public Rows values(int sequence, int keyHead, BitSet wanted) {
    return gather(shape.headOf(v, sequence, keyHead), wanted);
  }

  @Override
  public int pageSize() {
    return shape.length();
  }

  @Override
  public int slotOf(int sequence, int key) {
    return shape.start(sequence) + key;
  }

  /** Packs the rows on the device, since each strided copy to the host would wait for it. */
  private Rows gather(Tensor rows, BitSet wanted) {
    int size = shape.headSize();
    int[] packedRow = new int[wanted.length()];
    try (Tensor packed = stream.tensor(rows.type(), wanted.cardinality(), size)) {
      int filled = 0;
      for (int from = wanted.nextSetBit(0); from >= 0; from = wanted.nextSetBit(from)) {
        int to = wanted.nextClearBit(from);
        packed.slice(0, filled, (long) filled + to - from).copyFrom(rows.slice(0, from, to));
        while (from < to) {
          packedRow[from++] = filled++;
        }
      }
      return Rows.of(packed.toFloatArray(), size, key -> packedRow[key] * size);
    }
  }
}
