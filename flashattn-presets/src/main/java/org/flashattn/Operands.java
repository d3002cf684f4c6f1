package org.flashattn;

import static java.util.Objects.requireNonNull;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Function;
import org.bytedeco.javacpp.Pointer;
import org.flashattn.peer.flashattn_tensor;

/** The structs of one native call, and the memory that has to stay alive while it runs. */
final class Operands {
  private record Use(String name, Storage storage) {}

  private final List<Use> uses = new ArrayList<>();
  private Structs structs = Structs.take();

  /** The struct's memory lasts for as long as these operands are reachable, and not recycled. */
  <T extends Pointer> T struct(Class<T> type, Function<Pointer, T> cast) {
    return structs.create(type, cast);
  }

  /** Describes a tensor that the call reads; null for an absent one. */
  flashattn_tensor input(String name, Tensor tensor) {
    return tensor == null ? null : input(name, tensor, tensor.device());
  }

  /** Describes it as on some device that can reach it. */
  flashattn_tensor input(String name, Tensor tensor, Device device) {
    use(name, tensor.storage());
    return structs.describe(tensor.storage().region(), device, tensor.type(), tensor.layout());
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
    return structs.describe(region, region.device(), type, layout);
  }

  void use(String name, Storage storage) {
    uses.add(new Use(name, storage));
  }

  /** Pins all of the memory, or throws and pins none. Allocates nothing. */
  void pin() {
    requireNonNull(structs, "the call has been made already");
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

  /** Follows {@link #pin}, and tells the memory who is about to use it; see {@link Block#admit}. */
  void admit(DeviceStream user, CapturedGraph graph) {
    for (int i = 0; i < uses.size(); i++) {
      Block block = uses.get(i).storage().block();
      if (block != null) {
        block.admit(user, graph);
      }
    }
  }

  void unpin() {
    unpinFirst(uses.size());
    structs.keepAlive();
  }

  /** Ends the structs, after the last call that uses them. */
  void recycle() {
    structs.recycle();
    structs = null;
  }

  private void unpinFirst(int count) {
    for (int i = 0; i < count; i++) {
      uses.get(i).storage().unpin();
    }
  }
}
