package org.flashattn.samples.examples.generate;

import java.util.List;
import java.util.OptionalInt;
import java.util.stream.IntStream;

/** Reads from config.json which layers have a sliding window, and how wide it is. */
final class Windows {
  private static final String WIDTH = "sliding_window";
  private static final String TYPES = "layer_types";
  private static final String FULL = "full_attention";
  private static final String SLIDING = "sliding_attention";

  private Windows() {}

  static List<OptionalInt> read(Settings json, String family, int layers) {
    OptionalInt width = width(json, family);
    if (!json.has(TYPES)) {
      int first = family.startsWith("qwen") ? json.index("max_window_layers", 28) : 0;
      return IntStream.range(0, layers)
          .mapToObj(layer -> layer >= first ? width : OptionalInt.empty())
          .toList();
    }
    List<String> types = json.texts(TYPES);
    if (types.size() != layers || !List.of(FULL, SLIDING).containsAll(types)) {
      throw json.refuse(TYPES, "%s or %s for each of %s layers".formatted(FULL, SLIDING, layers));
    }
    if (width.isEmpty() && types.contains(SLIDING)) {
      throw json.refuse(TYPES, "only " + FULL + ", since the model has no " + WIDTH + " in use");
    }
    return types.stream().map(type -> type.equals(SLIDING) ? width : OptionalInt.empty()).toList();
  }

  private static OptionalInt width(Settings json, String family) {
    String toggle = "use_sliding_window";
    if (family.startsWith("qwen")) {
      if (!json.flag(toggle)) {
        return OptionalInt.empty();
      }
    } else if (family.equals("llama")) {
      // Llama has no window, yet transformers cuts its cache to one, and so has no single answer.
      if (json.flag(toggle)) {
        throw json.refuse(toggle, "false for model_type llama");
      } else if (json.has(WIDTH) && json.count(WIDTH) < json.count("max_position_embeddings")) {
        throw json.refuse(WIDTH, "null for model_type llama; a model with a window is a mistral");
      }
      return OptionalInt.empty();
    }
    // A null means no window, and a missing key means the first Mistral's.
    return json.keys().contains(WIDTH) && !json.has(WIDTH)
        ? OptionalInt.empty()
        : OptionalInt.of(json.count(WIDTH, 4096));
  }
}
