package org.flashattn.jlama;

import com.github.tjake.jlama.tensor.AbstractTensor;
import java.nio.FloatBuffer;
import java.util.ArrayList;
import java.util.List;
import org.bytedeco.javacpp.FloatPointer;
import org.flashattn.DataType;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/** The tensors of one piece of work on a stream, which are closed together. */
final class Scope implements AutoCloseable {
  private final DeviceStream stream;
  private final List<Tensor> tensors = new ArrayList<>();

  Scope(DeviceStream stream) {
    this.stream = stream;
  }

  DeviceStream stream() {
    return stream;
  }

  Tensor tensor(DataType type, long... shape) {
    return own(stream.tensor(type, shape));
  }

  /** Borrows Jlama's [tokens, heads · size] as [1, tokens, heads, size]. */
  Tensor heads(AbstractTensor<?, ?> rows, int size) {
    long[] shape = {1, rows.shape().first(), rows.shape().last() / size, size};
    return own(stream.wrap(Internals.buffer(rows), DataType.FP32, shape));
  }

  /** The memory of a packed fp32 tensor on the CPU, for use only while that is open. */
  static FloatBuffer memoryOf(Tensor tensor) {
    return new Address(tensor.address()).capacity(tensor.elements()).asBuffer();
  }

  private Tensor own(Tensor tensor) {
    tensors.add(tensor);
    return tensor;
  }

  @Override
  public void close() {
    tensors.forEach(Tensor::close);
  }

  private static final class Address extends FloatPointer {
    Address(long address) {
      this.address = address;
    }
  }
}
