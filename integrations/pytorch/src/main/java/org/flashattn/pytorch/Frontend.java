package org.flashattn.pytorch;

import java.util.Arrays;
import java.util.List;

/** The Java libraries that bring a PyTorch. They are found by name, so neither is a dependency. */
enum Frontend {
  PRESETS("org.bytedeco.pytorch.global.torch") {
    @Override
    void start(ClassLoader loader) throws ReflectiveOperationException {
      Class.forName(marker(), true, loader);
    }
  },
  DJL("ai.djl.pytorch.engine.PtEngine") {
    @Override
    void start(ClassLoader loader) throws ReflectiveOperationException {
      Class.forName("ai.djl.engine.Engine", true, loader)
          .getMethod("getEngine", String.class)
          .invoke(null, "PyTorch");
    }
  };

  private final String marker;

  Frontend(String marker) {
    this.marker = marker;
  }

  /** Makes the one that the program has load its libtorch. */
  static void startTheOneIn(ClassLoader loader) {
    List<Frontend> present = Arrays.stream(values()).filter(it -> it.isIn(loader)).toList();
    if (present.isEmpty()) {
      throw new IllegalStateException(
          "PyTorch is not loaded; depend on org.bytedeco:pytorch-platform or on"
              + " ai.djl.pytorch:pytorch-engine");
    }
    if (present.size() > 1) {
      throw new IllegalStateException(
          "both JavaCPP's presets and DJL bring a PyTorch; use the one that you mean before install");
    }
    try {
      present.get(0).start(loader);
    } catch (ReflectiveOperationException | LinkageError e) {
      Throwable cause = e.getCause() == null ? e : e.getCause();
      throw new IllegalStateException("cannot load PyTorch: " + cause, e);
    }
  }

  abstract void start(ClassLoader loader) throws ReflectiveOperationException;

  String marker() {
    return marker;
  }

  private boolean isIn(ClassLoader loader) {
    return loader.getResource(marker.replace('.', '/') + ".class") != null;
  }
}
