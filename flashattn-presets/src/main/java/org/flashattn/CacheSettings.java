package org.flashattn;

import static org.flashattn.peer.FlashAttn.FLASHATTN_MLA656_HEAD_SIZE;
import static org.flashattn.peer.FlashAttn.FLASHATTN_MLA656_VALUE_SIZE;

import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;

/** What a {@link KvCacheBuilder} has been told, and the rules among those settings. */
final class CacheSettings {

  // A size is 0 until it is set.
  int layers;
  int heads;
  int headSize;
  int valueSize;
  boolean latent;
  int pageSize = 16;
  int pages;
  DataType type;
  boolean dynamicScales;
  final Map<Integer, Quantization> keyQuantizations = new HashMap<>();
  final Map<Integer, Quantization> valueQuantizations = new HashMap<>();
  int summaryBlock;
  final Map<Integer, Tensor> summaryWeights = new HashMap<>();

  void validate(Device device) {
    requireSet("layers", layers > 0);
    requireSet("heads", heads > 0);
    requireSet("headSize", headSize > 0);
    requireSet("type", type != null);
    requireSet("pages", pages > 0);
    requireWholeElements("headSize", headSize);
    if (latent) {
      requireWithin("a latent cache's valueSize", valueSize, 1, headSize);
    } else {
      requireWholeElements("valueSize", valueChannels());
    }
    if (type == DataType.MLA656) {
      requireMla656();
    }
    requireOneKindOfScale();
    keyQuantizations.keySet().forEach(this::requireScalesForWhatIsStored);
    keyQuantizations.forEach((layer, keys) -> requireFit(layer, keys, "key", headSize, device));
    valueQuantizations.forEach(
        (layer, values) -> requireFit(layer, values, "value", valueChannels(), device));
    summaryWeights.forEach((layer, weights) -> requireWeightsFit(layer, weights, device));
  }

  CacheContents allocate(Allocations allocations) {
    return new CacheContents(
        allocatePages(allocations, headSize, keyQuantizations),
        latent ? null : allocatePages(allocations, valueChannels(), valueQuantizations),
        valueChannels(),
        allocateSummaries(allocations));
  }

  private PageStore allocatePages(
      Allocations allocations, int channels, Map<Integer, Quantization> fixed) {
    return new PageStore(allocations, type, shape(channels), fixed, hasDynamicScales());
  }

  /** Under a scale of 1, fp8 would lose numbers that are far from 1. */
  private boolean hasDynamicScales() {
    boolean isFp8 = type == DataType.E4M3 || type == DataType.E5M2;
    return dynamicScales || (isFp8 && keyQuantizations.isEmpty());
  }

  private SummaryStore allocateSummaries(Allocations allocations) {
    return summaryBlock == 0
        ? SummaryStore.NONE
        : new SummaryStore(
            allocations.tensor(DataType.FP32, Summaries.shape(shape(headSize), summaryBlock)),
            pageSize,
            summaryBlock,
            Map.copyOf(summaryWeights));
  }

  static int requireWithin(String name, int value, int least, int most) {
    if (value < least || value > most) {
      throw new IllegalArgumentException(
          "%s is %s; expected %s to %s".formatted(name, value, least, most));
    }
    return value;
  }

  private long[] shape(int channels) {
    return new long[] {layers, pages, pageSize, heads, channels};
  }

  private int valueChannels() {
    return valueSize > 0 ? valueSize : headSize;
  }

  private static void requireSet(String name, boolean isSet) {
    if (!isSet) {
      throw new IllegalStateException(name + " is not set; a cache has no default for it");
    }
  }

  private void requireWholeElements(String name, int channels) {
    if (channels % type.channels() != 0) {
      throw new IllegalArgumentException(
          "%s is %s; expected an even number, for %s".formatted(name, channels, type));
    }
  }

  private void requireMla656() {
    if (!latent
        || valueSize != FLASHATTN_MLA656_VALUE_SIZE
        || headSize != FLASHATTN_MLA656_HEAD_SIZE) {
      throw new IllegalArgumentException(
          "headSize is %s and latent is %s; expected %s and %s, for MLA656"
              .formatted(
                  headSize,
                  latent ? valueSize : "not set",
                  FLASHATTN_MLA656_HEAD_SIZE,
                  FLASHATTN_MLA656_VALUE_SIZE));
    }
    refuseWithMla656("quantization", !keyQuantizations.isEmpty());
    refuseWithMla656("dynamicScales", dynamicScales);
    refuseWithMla656("summaries", summaryBlock != 0);
  }

  private static void refuseWithMla656(String name, boolean isSet) {
    if (isSet) {
      throw new IllegalArgumentException(name + " is set; expected none, for MLA656");
    }
  }

  private void requireScalesForWhatIsStored(int layer) {
    if (valueQuantizations.containsKey(layer) == latent) {
      throw new IllegalArgumentException(
          (latent
                  ? "layer %s has a quantization for values; expected only one for keys, in a latent cache"
                  : "layer %s has a quantization only for keys; expected one for values too, or a latent cache")
              .formatted(layer));
    }
  }

  private void requireOneKindOfScale() {
    boolean fixed = !keyQuantizations.isEmpty();
    if (!type.isQuantized() && (fixed || dynamicScales)) {
      throw new IllegalArgumentException(
          "type is %s; expected an 8-bit one, with %s"
              .formatted(type, fixed ? "quantization" : "dynamicScales"));
    }
    if (fixed && dynamicScales) {
      throw new IllegalArgumentException(
          "both quantization and dynamicScales are set; expected one of them");
    }
    if (type.isQuantized() && type != DataType.MLA656 && !hasDynamicScales()) {
      for (int layer = 0; layer < layers; layer++) {
        if (!keyQuantizations.containsKey(layer)) {
          throw new IllegalArgumentException(
              "layer %s has no quantization; expected one, or dynamicScales, for %s"
                  .formatted(layer, type));
        }
      }
    }
  }

  private void requireWeightsFit(int layer, Tensor weights, Device device) {
    if (summaryBlock == 0) {
      throw new IllegalArgumentException("summaryWeights is set; expected summaries too");
    }
    requireWithin("summaryWeights' layer", layer, 0, layers - 1);
    String name = "layer %s's summary weights".formatted(layer);
    weights.storage().requireOpen(name);
    long[] shape = {heads, summaryBlock, headSize};
    if (weights.type() != DataType.FP32
        || !weights.device().isSameHardware(device)
        || !Arrays.equals(weights.shape(), shape)) {
      throw new IllegalArgumentException(
          "%s are %s; expected FP32%s on %s"
              .formatted(name, weights, Arrays.toString(shape), device));
    }
  }

  private void requireFit(
      int layer, Quantization quantization, String side, int channels, Device device) {
    requireWithin("a quantization's layer", layer, 0, layers - 1);
    String name = "layer %s's %s ".formatted(layer, side);
    quantization.requireSuits(name + "scale", type);
    requireFit(name + "scale", quantization.scale(), channels, device);
    quantization.zero().ifPresent(zero -> requireFit(name + "zero", zero, channels, device));
  }

  private void requireFit(String name, Tensor factor, int channels, Device device) {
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
