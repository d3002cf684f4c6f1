package org.flashattn;

import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;

/** What a {@link KvCacheBuilder} has been told, and the rules among those settings. */
final class CacheSettings {

  // A count is 0 until it is set.
  int layers;
  final CacheLayerBuilder common = new CacheLayerBuilder();
  final Map<Integer, CacheLayerBuilder> differences = new HashMap<>();
  boolean latent;
  int pageSize = 16;
  int pages;
  int windowPages;
  boolean dynamicScales;
  final Map<Integer, Quantization> keyQuantizations = new HashMap<>();
  final Map<Integer, Quantization> valueQuantizations = new HashMap<>();
  int summaryBlock;
  final Map<Integer, Tensor> summaryWeights = new HashMap<>();

  void validate(Device device) {
    requireSet("layers", layers > 0);
    differences.forEach(this::requireConsistent);
    List<LayerShape> shapes = storingLayers().stream().map(this::shapeOf).distinct().toList();
    requireSet("pages", pages > 0);
    shapes.forEach(LayerShape::validate);
    requireUseOfEachSetting(shapes);
    keyQuantizations.keySet().forEach(this::requireScalesForWhatIsStored);
    requireOneKindOfScale();
    keyQuantizations.forEach((layer, keys) -> requireFit(layer, keys, "key", device));
    valueQuantizations.forEach((layer, values) -> requireFit(layer, values, "value", device));
    summaryWeights.forEach((layer, weights) -> requireWeightsFit(layer, weights, device));
  }

  /** The layers that have keys of their own. */
  List<Integer> storingLayers() {
    return IntStream.range(0, layers).filter(layer -> sourceOf(layer) == layer).boxed().toList();
  }

  /** The layer that one reads, which may be itself. */
  int sourceOf(int layer) {
    int source = differences.getOrDefault(layer, common).source;
    return source == CacheLayerBuilder.NO_SOURCE ? layer : source;
  }

  LayerShape shapeOf(int layer) {
    CacheLayerBuilder own = differences.getOrDefault(layer, common);
    int heads = either(own.heads, common.heads);
    int headSize = either(own.headSize, common.headSize);
    DataType type = own.type != null ? own.type : common.type;
    requireSet("heads", heads > 0);
    requireSet("headSize", headSize > 0);
    requireSet("type", type != null);
    // Under a scale of 1, fp8 would lose numbers that are far from 1.
    boolean isFp8 = type == DataType.E4M3 || type == DataType.E5M2;
    boolean dynamic = dynamicScales || (isFp8 && keyQuantizations.isEmpty());
    return new LayerShape(
        type,
        heads,
        headSize,
        either(own.valueSize, either(common.valueSize, headSize)),
        latent,
        dynamic && LayerShape.takesScales(type),
        own.windowLeft);
  }

  /** Layers of one window give back their pages together, so the greatest counts. */
  int rollbackOf(int windowLeft) {
    return differences.values().stream()
        .filter(own -> own.windowLeft == windowLeft)
        .mapToInt(own -> own.rollback)
        .max()
        .orElse(0);
  }

  int pagesOf(int windowLeft) {
    return windowLeft == PagePool.NO_WINDOW ? pages : either(windowPages, pages);
  }

  static int requireWithin(String name, int value, int least, int most) {
    if (value < least || value > most) {
      throw new IllegalArgumentException(
          "%s is %s; expected %s to %s".formatted(name, value, least, most));
    }
    return value;
  }

  private static int either(int count, int fallback) {
    return count > 0 ? count : fallback;
  }

  private static void requireSet(String name, boolean isSet) {
    if (!isSet) {
      throw new IllegalStateException(name + " is not set; a cache has no default for it");
    }
  }

  private void requireConsistent(int layer, CacheLayerBuilder own) {
    requireWithin("layer", layer, 0, layers - 1);
    if (own.rollback > 0 && own.windowLeft == PagePool.NO_WINDOW) {
      throw new IllegalArgumentException(
          "layer %s has a rollback; expected a windowLeft too".formatted(layer));
    }
    if (own.source >= layer) {
      throw new IllegalArgumentException(
          "layer %s reads layer %s; expected an earlier one".formatted(layer, own.source));
    }
    if (own.source != CacheLayerBuilder.NO_SOURCE && own.hasShape()) {
      throw new IllegalArgumentException(
          "layer %s reads layer %s, but has settings of its own; expected none"
              .formatted(layer, own.source));
    }
  }

  private LayerShape storedShape(String name, int layer) {
    if (sourceOf(requireWithin(name, layer, 0, layers - 1)) != layer) {
      throw new IllegalArgumentException(
          "%s is %s, which reads another; expected one that stores keys".formatted(name, layer));
    }
    return shapeOf(layer);
  }

  private void requireUseOfEachSetting(List<LayerShape> shapes) {
    if (dynamicScales && shapes.stream().noneMatch(LayerShape::dynamicScales)) {
      requireTakesScales(shapes.get(0).type(), "dynamicScales");
    }
    if (windowPages > 0 && shapes.stream().noneMatch(LayerShape::hasWindow)) {
      throw new IllegalArgumentException("windowPages is set; expected a layer with a window too");
    }
    if (summaryBlock > 0 && shapes.stream().allMatch(LayerShape::hasWindow)) {
      throw new IllegalArgumentException("summaries is set; expected a layer without a window");
    }
    for (LayerShape shape : shapes) {
      refuseWithMla656(shape.type(), "summaries", summaryBlock > 0 && !shape.hasWindow());
    }
  }

  private static void requireTakesScales(DataType type, String setting) {
    refuseWithMla656(type, setting, /* isSet= */ true);
    if (!type.isQuantized()) {
      throw new IllegalArgumentException(
          "type is %s; expected an 8-bit one, with %s".formatted(type, setting));
    }
  }

  private static void refuseWithMla656(DataType type, String name, boolean isSet) {
    if (isSet && type == DataType.MLA656) {
      throw new IllegalArgumentException(name + " is set; expected none, for MLA656");
    }
  }

  private void requireScalesForWhatIsStored(int layer) {
    requireTakesScales(storedShape("a quantization's layer", layer).type(), "quantization");
    if (valueQuantizations.containsKey(layer) == latent) {
      throw new IllegalArgumentException(
          (latent
                  ? "layer %s has a quantization for values; expected only one for keys, in a latent cache"
                  : "layer %s has a quantization only for keys; expected one for values too, or a latent cache")
              .formatted(layer));
    }
  }

  private void requireOneKindOfScale() {
    if (!keyQuantizations.isEmpty() && dynamicScales) {
      throw new IllegalArgumentException(
          "both quantization and dynamicScales are set; expected one of them");
    }
    for (int layer : storingLayers()) {
      LayerShape shape = shapeOf(layer);
      if (LayerShape.takesScales(shape.type())
          && !shape.dynamicScales()
          && !keyQuantizations.containsKey(layer)) {
        throw new IllegalArgumentException(
            "layer %s has no quantization; expected one, or dynamicScales, for %s"
                .formatted(layer, shape.type()));
      }
    }
  }

  private void requireWeightsFit(int layer, Tensor weights, Device device) {
    if (summaryBlock == 0) {
      throw new IllegalArgumentException("summaryWeights is set; expected summaries too");
    }
    LayerShape stored = storedShape("summaryWeights' layer", layer);
    if (stored.hasWindow()) {
      throw new IllegalArgumentException(
          "summaryWeights' layer is %s, which has a window; expected one without".formatted(layer));
    }
    String name = "layer %s's summary weights".formatted(layer);
    weights.storage().requireOpen(name);
    long[] shape = {stored.heads(), summaryBlock, stored.headSize()};
    if (weights.type() != DataType.FP32
        || !weights.device().isSameHardware(device)
        || !Arrays.equals(weights.shape(), shape)) {
      throw new IllegalArgumentException(
          "%s are %s; expected FP32%s on %s"
              .formatted(name, weights, Arrays.toString(shape), device));
    }
  }

  private void requireFit(int layer, Quantization quantization, String side, Device device) {
    LayerShape shape = shapeOf(layer);
    int heads = shape.heads();
    int channels = side.equals("key") ? shape.headSize() : shape.valueSize();
    String name = "layer %s's %s ".formatted(layer, side);
    quantization.requireSuits(name + "scale", shape.type());
    requireFit(name + "scale", quantization.scale(), heads, channels, device);
    quantization.zero().ifPresent(zero -> requireFit(name + "zero", zero, heads, channels, device));
  }

  private static void requireFit(
      String name, Tensor factor, int heads, int channels, Device device) {
    factor.storage().requireOpen(name);
    boolean fits =
        factor.type() == DataType.FP32
            && factor.device().isSameHardware(device)
            && factor.rank() == 4
            && factor.size(0) == 1
            && factor.size(1) == 1
            && (factor.size(2) == 1 || factor.size(2) == heads)
            && (factor.size(3) == 1 || factor.size(3) == channels);
    if (!fits) {
      throw new IllegalArgumentException(
          "%s is %s; expected FP32[1, 1, %s or 1, %s or 1] on %s"
              .formatted(name, factor, heads, channels, device));
    }
  }
}
