package org.flashattn;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Function;
import org.bytedeco.javacpp.Pointer;
import org.flashattn.peer.flashattn_tensor;

/** The structs of one native call, and the memory that has to stay alive while it runs. */
final class Operands {
  private record Use(String name, Storage storage) {}

  private final Structs structs = new Structs();
  private final List<Use> uses = new ArrayList<>();
  // Structs point to each other by address, which the garbage collector does not see.
  private final List<Pointer> reachable = new ArrayList<>();

  <T extends Pointer> T struct(Class<T> type, Function<Pointer, T> cast) {
    T struct = structs.create(type, cast);
    reachable.add(struct);
    return struct;
  }

  /** Describes a tensor that the call reads; null for an absent one. */
  flashattn_tensor input(String name, Tensor tensor) {
    if (tensor == null) {
      return null;
    }
    use(name, tensor.storage());
    return describe(tensor.storage().region(), tensor.type(), tensor.layout());
  }

  /** Describes a tensor that the call writes; null for an absent one. */
  flashattn_tensor output(String name, Tensor tensor) {
    if (tensor != null) {
      tensor.requireWritable(name);
    }
    return input(name, tensor);
  }

  /** Describes memory that the caller keeps alive. */
  flashattn_tensor describe(Region region, DataType type, Layout layout) {
    long start = type.bytes(layout.offset());
    flashattn_tensor tensor =
        struct(flashattn_tensor.class, flashattn_tensor::new)
            .data(Native.pointer(region.address() + start))
            .device_type(region.device().backend().deviceType())
            .device_id(region.device().index())
            .type_code((short) type.code())
            .type_bits((short) type.channelBits())
            .rank(layout.rank());
    tensor._capacity(region.bytes() - start);
    long[] shape = layout.shape();
    long[] strides = layout.strides();
    for (int axis = 0; axis < shape.length; axis++) {
      tensor.shape(axis, shape[axis]).strides(axis, strides[axis]);
    }
    return tensor;
  }

  void use(String name, Storage storage) {
    uses.add(new Use(name, storage));
  }

  /** Pins all of the memory, or throws and pins none. Allocates nothing. */
  void pin() {
    int pinned = 0;
    try {
      for (; pinned < uses.size(); pinned++) {
        Use use = uses.get(pinned);
        use.storage().pin(use.name());
      }
    } finally {
      if (pinned < uses.size()) {
        unpinFirst(pinned);
      }
    }
  }

  void unpin() {
    unpinFirst(uses.size());
  }

  private void unpinFirst(int count) {
    for (int i = 0; i < count; i++) {
      uses.get(i).storage().unpin();
    }
  }
}
