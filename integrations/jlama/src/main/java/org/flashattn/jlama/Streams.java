package org.flashattn.jlama;

import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.function.Consumer;
import org.flashattn.Device;
import org.flashattn.DeviceStream;

/** Lends each caller a stream of its own. They are kept, and their workspaces with them. */
final class Streams implements AutoCloseable {
  private final Queue<DeviceStream> idle = new ConcurrentLinkedQueue<>();
  private volatile boolean closed;

  void use(Consumer<Scope> work) {
    DeviceStream kept = idle.poll();
    DeviceStream stream = kept != null ? kept : Device.cpu().newStream();
    try (Scope scope = new Scope(stream)) {
      work.accept(scope);
    } finally {
      idle.add(stream);
      if (closed) {
        close();
      }
    }
  }

  @Override
  public void close() {
    closed = true;
    for (DeviceStream stream = idle.poll(); stream != null; stream = idle.poll()) {
      stream.close();
    }
  }
}
