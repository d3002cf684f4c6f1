package org.flashattn;

import static org.flashattn.CacheSettings.requireWithin;

import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/**
 * Where each layer of a cache lies. Layers of one window share a pool and so a page table. Those of
 * one shape also share their tensors, so that one launch copies or zeroes a token in all of them.
 */
final class CacheLayers {
  /** The layers of one shape, in the order of their tensors' first axis. */
  record Stack(LayerShape shape, int pool, List<Integer> layers, CacheContents contents) {}

  /** The place of a layer's keys, which are those of the layer {@code owner}. */
  record Place(Stack stack, int index, int owner) {}

  private final int pageSize;
  private final PagePools pools;
  private final List<Stack> stacks = new ArrayList<>();
  private final Place[] places;

  CacheLayers(CacheSettings settings, Allocations memory) {
    pageSize = settings.pageSize;
    places = new Place[settings.layers];
    Map<LayerShape, List<Integer>> alike = new LinkedHashMap<>();
    for (int layer : settings.storingLayers()) {
      alike.computeIfAbsent(settings.shapeOf(layer), shape -> new ArrayList<>()).add(layer);
    }
    List<Integer> windows = alike.keySet().stream().map(LayerShape::windowLeft).distinct().toList();
    alike.forEach(
        (shape, layers) -> {
          CacheContents contents = CacheContents.allocate(memory, settings, shape, layers);
          Stack stack = new Stack(shape, windows.indexOf(shape.windowLeft()), layers, contents);
          stacks.add(stack);
          for (int index = 0; index < layers.size(); index++) {
            places[layers.get(index)] = new Place(stack, index, layers.get(index));
          }
        });
    for (int layer = 0; layer < places.length; layer++) {
      places[layer] = places[settings.sourceOf(layer)];
    }
    pools =
        new PagePools(
            windows.stream()
                .map(
                    window ->
                        new PagePool(
                            settings.pagesOf(window),
                            pageSize,
                            window,
                            settings.rollbackOf(window)))
                .toList());
  }

  int count() {
    return places.length;
  }

  int pageSize() {
    return pageSize;
  }

  PagePools pools() {
    return pools;
  }

  List<Stack> stacks() {
    return stacks;
  }

  Place place(int layer) {
    return places[requireWithin("layer", layer, 0, places.length - 1)];
  }

  int poolOf(int layer) {
    return place(layer).stack().pool();
  }

  /** Returns a layer that stands for all, or else says what to use {@code instead}. */
  int anyLayer(String instead) {
    if (pools.size() > 1) {
      throw new IllegalStateException(
          "the layers differ in their windows, and so in their pages; expected " + instead);
    }
    return 0;
  }

  /** As {@link LayerShape#describe}. */
  String describe(int layer) {
    Place place = place(layer);
    return place.owner() == layer ? place.stack().shape().describe() : "reads=" + place.owner();
  }
}
