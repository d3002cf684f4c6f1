package org.flashattn.training;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.bytedeco.cuda.cudart.CUstream_st;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch_cuda;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.DeviceStream;

/**
 * Lends PyTorch's memory and streams to flashattn. Keep one for as long as a thread trains, since
 * its streams hold the kernels' workspaces.
 */
public final class TorchBridge implements AutoCloseable {
  private record Queue(String device, long handle) {
    DeviceStream open() {
      return Device.of(device).wrapStream(handle);
    }
  }

  private final Map<Queue, DeviceStream> streams = new HashMap<>();

  /** {@return a loan on a tensor's device, and on CUDA on PyTorch's current stream} */
  public Loan loanFor(Tensor tensor) {
    Queue queue = new Queue(deviceOf(tensor), tensor.is_cuda() ? currentCudaStream(tensor) : 0);
    return new Loan(queue.device(), streams.computeIfAbsent(queue, Queue::open));
  }

  /** Waits for flashattn's work and frees its workspaces. PyTorch's streams stay open. */
  @Override
  public void close() {
    streams.values().forEach(DeviceStream::close);
    streams.clear();
  }

  private static String deviceOf(Tensor tensor) {
    return tensor.device().str().getString();
  }

  private static long currentCudaStream(Tensor tensor) {
    CUstream_st stream = torch_cuda.getCurrentCUDAStream(tensor.device().index()).stream();
    return stream == null ? 0 : stream.address();
  }

  /**
   * The tensors borrowed for one call. Closing does not wait for a GPU, and need not: PyTorch
   * reuses freed memory in the order of its stream.
   */
  public static final class Loan implements AutoCloseable {
    // An address alone would not keep the garbage collector from freeing the lender.
    private record Borrowed(Tensor lender, org.flashattn.Tensor memory) {}

    private final String device;
    private final DeviceStream stream;
    private final List<Borrowed> borrowed = new ArrayList<>();

    private Loan(String device, DeviceStream stream) {
      this.device = device;
      this.stream = stream;
    }

    /** {@return the stream to make the call on} */
    public DeviceStream stream() {
      return stream;
    }

    /**
     * {@return a view of a tensor's own memory, with its shape and strides}
     *
     * @param name what an error's message calls the tensor
     */
    public org.flashattn.Tensor borrow(String name, Tensor tensor) {
      if (!deviceOf(tensor).equals(device)) {
        throw new IllegalArgumentException(
            "%s is on %s; expected %s".formatted(name, deviceOf(tensor), device));
      }
      DataType type = typeOf(name, tensor);
      long[] shape = tensor.shape();
      long[] strides = new long[shape.length];
      long span = 1;
      for (int axis = 0; axis < shape.length; axis++) {
        strides[axis] = tensor.stride(axis);
        span += (shape[axis] - 1) * strides[axis];
      }
      org.flashattn.Tensor memory =
          tensor.numel() == 0
              ? stream.tensor(type, 0)
              : stream.wrap(tensor.data_ptr().address(), span * tensor.element_size(), type, span);
      borrowed.add(new Borrowed(tensor, memory));
      return memory.strided(shape, strides);
    }

    /** Ends the views. PyTorch's tensors are untouched. */
    @Override
    public void close() {
      borrowed.forEach(each -> each.memory().close());
      borrowed.clear();
    }

    private static DataType typeOf(String name, Tensor tensor) {
      // JavaCPP returns an enum constant of its own making, which a switch needs interned.
      return switch (tensor.scalar_type().intern()) {
        case Float -> DataType.FP32;
        case Half -> DataType.FP16;
        case BFloat16 -> DataType.BF16;
        case Int -> DataType.INT32;
        case Bool -> DataType.BOOL;
        default ->
            throw new IllegalArgumentException(
                "%s is %s; expected Float, Half, BFloat16, Int or Bool"
                    .formatted(name, tensor.scalar_type()));
      };
    }
  }
}
