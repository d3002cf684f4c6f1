package org.flashattn;

import java.io.File;
import java.io.IOException;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Optional;
import java.util.TreeMap;
import java.util.concurrent.ConcurrentHashMap;
import org.bytedeco.javacpp.Loader;
import org.flashattn.peer.FlashAttn;
import org.flashattn.peer.flashattn_device_info;

/** What one back end finds on this host. It looks once, and opens its plug-in only if needed. */
final class Discovery {
  private static final Map<Backend, Discovery> FOUND = new ConcurrentHashMap<>();

  private final Backend backend;
  private final Map<Integer, Device> devices = new TreeMap<>();
  private final Map<Integer, String> refusals = new TreeMap<>();
  private String reasonForOtherIndices;

  static Discovery of(Backend backend) {
    Native.load();
    return FOUND.computeIfAbsent(backend, Discovery::new);
  }

  private Discovery(Backend backend) {
    this.backend = backend;
    int[] count = {0};
    try {
      Native.call(error -> FlashAttn.flashattn_device_count(backend.deviceType(), count, error));
      reasonForOtherIndices = "the number of such devices is " + count[0];
    } catch (IllegalStateException e) {
      reasonForOtherIndices = e.getMessage();
      return;
    }
    for (int index = 0; index < count[0]; index++) {
      try {
        devices.put(index, open(index));
      } catch (IllegalStateException | IllegalArgumentException e) {
        refusals.put(index, e.getMessage());
      }
    }
  }

  List<Device> devices() {
    return List.copyOf(devices.values());
  }

  Optional<Device> device(int index) {
    return Optional.ofNullable(devices.get(index));
  }

  Optional<String> unavailableReason() {
    return devices.isEmpty() ? Optional.of(refusal(0)) : Optional.empty();
  }

  /** Why there is no device with this index. */
  String refusal(int index) {
    return refusals.getOrDefault(index, reasonForOtherIndices);
  }

  private Device open(int index) {
    Native.call(error -> FlashAttn.flashattn_backend_probe(backend.code(), index, error));
    if (backend != Backend.CPU && devices.isEmpty()) {
      String path = extractPlugin().getAbsolutePath();
      Native.call(error -> FlashAttn.flashattn_backend_load(backend.code(), path, error));
    }
    Structs structs = Structs.take();
    flashattn_device_info info =
        structs.create(flashattn_device_info.class, flashattn_device_info::new);
    info.size(info.sizeof());
    Native.call(
        error -> FlashAttn.flashattn_device_describe(backend.deviceType(), index, info, error));
    Device device = new Device(backend, index, Native.string(info.name()), info.memory());
    structs.recycle();
    return device;
  }

  private File extractPlugin() {
    String name = backend.name().toLowerCase(Locale.ROOT);
    String classifier = Loader.getPlatform() + "-" + name;
    File plugin;
    try {
      plugin =
          Loader.cacheResource(
              FlashAttn.class, classifier + "/" + System.mapLibraryName("flashattn_" + name));
    } catch (IOException e) {
      throw new IllegalStateException(
          "cannot extract the plug-in; " + LoadFailure.CACHE_ADVICE + ": " + e, e);
    }
    if (plugin == null) {
      throw new IllegalStateException(
          "the plug-in is not on the class path or module path; "
              + LoadFailure.jarAdvice(classifier));
    }
    return plugin;
  }
}
