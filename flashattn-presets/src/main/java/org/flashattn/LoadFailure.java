package org.flashattn;

import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import org.bytedeco.javacpp.Loader;
import org.flashattn.peer.FlashAttn;

/** Tells a user what to change when the native library does not load. */
final class LoadFailure {
  static final String CACHE_ADVICE =
      "set -Dorg.bytedeco.javacpp.cachedir to a folder that is writable and allows execution";

  private LoadFailure() {}

  static String explain(Throwable failure) {
    String causes = causes(failure);
    return "cannot load flashattn's native library: " + advice(causes) + ". The cause: " + causes;
  }

  /** Which jar to add. One from a local build is empty unless that build made its libraries. */
  static String jarAdvice(String classifier) {
    return "add the jar of org.flashattn:flashattn with the classifier "
        + classifier
        + ", from a build that made its libraries";
  }

  // By text, since a class that failed to initialise earlier keeps no more of the cause.
  private static String advice(String causes) {
    String platform = Loader.getPlatform();
    if (!hasLibrary(platform)) {
      return "it is not on the class path or module path; depend on"
          + " org.flashattn:flashattn-platform, or "
          + jarAdvice(platform);
    }
    if (causes.contains("IllegalCallerException")) {
      return "pass --enable-native-access="
          + (FlashAttn.class.getModule().isNamed()
              ? "org.flashattn,org.bytedeco.javacpp"
              : "ALL-UNNAMED");
    }
    if (causes.contains("InaccessibleObjectException")) {
      return "load JavaCPP and flashattn with the same class loader, or pass"
          + " --add-opens=java.base/java.lang=ALL-UNNAMED";
    }
    return "if it cannot be extracted or mapped, " + CACHE_ADVICE;
  }

  private static boolean hasLibrary(String platform) {
    try {
      String library = platform + "/" + System.mapLibraryName("jniFlashAttn");
      return Loader.findResource(FlashAttn.class, library) != null;
    } catch (IOException e) {
      return false;
    }
  }

  /** JavaCPP throws the failure of its last resort, and the telling one is among the causes. */
  private static String causes(Throwable failure) {
    List<String> causes = new ArrayList<>();
    for (Throwable cause = failure; cause != null; cause = cause.getCause()) {
      causes.add(cause.toString());
    }
    return String.join(", caused by ", causes);
  }
}
