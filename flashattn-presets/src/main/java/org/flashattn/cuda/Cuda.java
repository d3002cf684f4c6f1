package org.flashattn.cuda;

import static java.util.Objects.requireNonNull;

import org.bytedeco.cuda.cudart.CUstream_st;
import org.bytedeco.javacpp.Pointer;
import org.flashattn.Backend;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;

/**
 * Converts streams and tensors to and from the types of {@code org.bytedeco:cuda}, without a copy.
 * To make a tensor of a pointer, use {@link DeviceStream#wrap(Pointer, org.flashattn.DataType,
 * long...)}.
 */
public final class Cuda {
  private Cuda() {}

  /**
   * {@return a stream that queues its work on one of the caller's} Closing it leaves the caller's
   * stream open.
   *
   * @param device the GPU that the stream belongs to
   * @param stream a stream that outlives the result
   */
  public static DeviceStream wrapStream(Device device, CUstream_st stream) {
    if (requireNonNull(device, "device is null").backend() == Backend.ROCM) {
      throw new IllegalArgumentException("device is " + device + "; expected a CUDA device");
    }
    return device.wrapStream(requireNonNull(stream, "stream is null").address());
  }

  /**
   * {@return the CUDA stream behind a stream, valid until that is closed}
   *
   * @param stream an NVIDIA GPU's stream
   */
  public static CUstream_st stream(DeviceStream stream) {
    requireCuda("stream", requireNonNull(stream, "stream is null").device());
    return new CUstream_st(new Span(stream.handle(), 0));
  }

  /**
   * {@return a pointer to a tensor's first element, valid until the tensor is closed} Its limit, in
   * bytes, lies just past the last element.
   *
   * @param tensor a tensor on an NVIDIA GPU
   */
  public static Pointer pointer(Tensor tensor) {
    requireCuda("tensor", requireNonNull(tensor, "tensor is null").device());
    long[] strides = tensor.strides();
    long last = 0;
    for (int axis = 0; axis < strides.length; axis++) {
      last += (tensor.size(axis) - 1) * strides[axis];
    }
    long bytes = tensor.elements() == 0 ? 0 : (last + 1) * tensor.type().bits() / Byte.SIZE;
    return new Pointer(new Span(tensor.address(), bytes));
  }

  private static void requireCuda(String name, Device device) {
    if (device.isCpu() || device.backend() == Backend.ROCM) {
      String place = device.isCpu() ? "the CPU" : device.toString();
      throw new IllegalArgumentException(
          name + " is on " + place + "; expected one on a CUDA device");
    }
  }

  private static final class Span extends Pointer {
    Span(long address, long bytes) {
      this.address = address;
      limit = bytes;
      capacity = bytes;
    }
  }
}
