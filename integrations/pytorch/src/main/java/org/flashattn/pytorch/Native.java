package org.flashattn.pytorch;

import java.io.File;
import java.io.IOException;
import org.bytedeco.javacpp.Loader;
import org.flashattn.Device;

/** The functions of flashattn_torch.h. */
final class Native {
  private static boolean loaded;

  private Native() {}

  /** Must come before any other method. */
  static synchronized void load() {
    if (loaded) {
      return;
    }
    String platform = Loader.getPlatform();
    try {
      File library = Loader.cacheResource(Native.class, platform + "/libflashattn_torch.so");
      if (library == null) {
        throw new IllegalStateException(
            "flashattn-pytorch has no library for "
                + platform
                + "; it serves Linux, on the architecture that the jar was built for");
      }
      Device.cpu(); // Loads the C library, which this one links.
      System.load(library.getAbsolutePath());
    } catch (IOException | UnsatisfiedLinkError e) {
      throw new IllegalStateException("cannot load the library of flashattn-pytorch: " + e, e);
    }
    loaded = true;
  }

  static native int libraries();

  /** Returns null, or the cause of a failure. */
  static native String install(boolean cuda);

  static native void uninstall();

  static native long calls();

  /** Returns null after the last. */
  static native String reason(int index);

  static native long passedOn(int index);
}
