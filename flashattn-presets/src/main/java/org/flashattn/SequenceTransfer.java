package org.flashattn;

import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeSet;
import java.util.function.Consumer;
import java.util.stream.IntStream;
import java.util.stream.LongStream;
import org.flashattn.CacheLayers.Stack;
import org.flashattn.SavedSequence.Facts;

/**
 * Queues the copies of a sequence between a cache's pages and host memory. That is pinned for a
 * GPU, whose kernels then move scattered tokens of all layers across the bus directly. Summaries
 * are not saved but computed again, which frees a saved sequence from the size of pages and blocks.
 */
final class SequenceTransfer {
  // Stands for the cache in what it saves, which must not keep it from the garbage collector.
  private final Object identity = new Object();
  private final DeviceStream stream;
  private final CacheLayers layers;

  SequenceTransfer(DeviceStream stream, CacheLayers layers) {
    this.stream = stream;
    this.layers = layers;
  }

  SavedSequence save(SequenceState sequence) {
    stream.refuseDuringCapture("save a sequence");
    Facts facts = new Facts(sequence.length(), sequence.appended, sequence.scope, describeLayers());
    return SavedSequence.create(
        facts,
        identity,
        saved -> {
          for (Stack stack : layers.stacks()) {
            save(stack, sequence.chains.get(stack.pool()), saved);
          }
        });
  }

  private void save(Stack stack, Chain chain, SavedSequence.Contents saved) {
    MemoryPool pool = MemoryPool.onHostFor(stream.device());
    long[] slots = neededSlots(stack, chain);
    stack
        .contents()
        .tokenStores()
        .forEach(
            (part, store) -> {
              Tensor host =
                  saved.host().tensorIn(pool, savedType(store), stacked(store, slots.length));
              saved.putStack(names(stack, part), host);
              Copies.copyRows(
                  stream,
                  PageStore.byToken(host),
                  counting(slots),
                  PageStore.byToken(store),
                  slots);
            });
    forEachTensor(
        stack,
        chain.length(),
        (name, type, shape, fixed) -> {
          if (fixed != null) {
            saved.tensors().put(name, saved.host().tensorIn(pool, type, shape).copyFrom(fixed));
          }
        });
  }

  SequenceState restore(SavedSequence saved) {
    Facts facts = saved.facts();
    SavedSequence.Contents contents = saved.contents();
    stream.refuseDuringCapture("restore a sequence");
    requireSameLayers(facts.layers());
    // Comparing fixed scales waits for the device.
    if (!saved.isFrom(identity)) {
      requireTensors(contents.tensors(), facts.length());
    }
    SequenceState sequence = layers.pools().open(facts.length(), facts.scope(), facts.appended());
    try {
      for (Stack stack : layers.stacks()) {
        Chain chain = sequence.chains.get(stack.pool());
        restore(stack, chain, contents);
        withTemporaries(temporaries -> complete(stack.contents(), chain, temporaries));
      }
      return sequence;
    } catch (RuntimeException | Error e) {
      layers.pools().truncate(sequence, 0);
      throw e;
    }
  }

  private List<String> describeLayers() {
    return IntStream.range(0, layers.count()).mapToObj(layers::describe).toList();
  }

  private void requireSameLayers(List<String> saved) {
    if (saved.size() != layers.count()) {
      throw new IllegalArgumentException(
          "the saved sequence has %s layers; expected the cache's %s"
              .formatted(saved.size(), layers.count()));
    }
    for (int layer = 0; layer < saved.size(); layer++) {
      if (!saved.get(layer).equals(layers.describe(layer))) {
        throw new IllegalArgumentException(
            "the saved sequence's layer %s has '%s'; expected the cache's '%s'"
                .formatted(layer, saved.get(layer), layers.describe(layer)));
      }
    }
  }

  private void requireTensors(Map<String, Tensor> tensors, int length) {
    Set<String> others = new TreeSet<>(tensors.keySet());
    for (Stack stack : layers.stacks()) {
      forEachTensor(
          stack,
          length,
          (name, type, shape, fixed) -> {
            Tensor saved = tensors.get(name);
            if (saved == null || saved.type() != type || !Arrays.equals(saved.shape(), shape)) {
              throw new IllegalArgumentException(
                  "the saved sequence's %s is %s; expected %s%s"
                      .formatted(
                          name, saved == null ? "missing" : saved, type, Arrays.toString(shape)));
            }
            if (fixed != null && !Arrays.equals(saved.toFloatArray(), fixed.toFloatArray())) {
              throw new IllegalArgumentException(
                  "the saved sequence's %s has other numbers than the cache's; expected the same quantization"
                      .formatted(name));
            }
            others.remove(name);
          });
    }
    if (!others.isEmpty()) {
      throw new IllegalArgumentException(
          "the saved sequence has %s; expected only what the cache has"
              .formatted(others.iterator().next()));
    }
  }

  private interface TensorVisitor {
    /** {@code fixed} is the cache's own tensor for a fixed scale or zero point, or else null. */
    void visit(String name, DataType type, long[] shape, Tensor fixed);
  }

  /** Visits what a saved sequence of some length holds for a stack's layers. */
  private void forEachTensor(Stack stack, int length, TensorVisitor visitor) {
    int tokens = length - firstToken(stack, length);
    for (int index = 0; index < stack.layers().size(); index++) {
      int layer = stack.layers().get(index);
      stack
          .contents()
          .tokenStores()
          .forEach(
              (part, store) -> {
                long[] shape = {tokens, store.size(3), store.size(4)};
                visitor.visit(name(layer, part), savedType(store), shape, null);
              });
      stack
          .contents()
          .fixedFactors(index)
          .forEach(
              (part, fixed) ->
                  visitor.visit(name(layer, part), fixed.type(), fixed.shape(), fixed));
    }
  }

  private void restore(Stack stack, Chain chain, SavedSequence.Contents saved) {
    long[] slots = neededSlots(stack, chain);
    stack
        .contents()
        .tokenStores()
        .forEach(
            (part, store) ->
                withTemporaries(
                    temporaries -> {
                      Tensor host = reachable(saved, names(stack, part), temporaries);
                      Copies.copyRows(
                          stream,
                          PageStore.byToken(store),
                          slots,
                          PageStore.byToken(host),
                          counting(slots));
                    }));
  }

  /** Some layers' tensors as one that the stream reaches: as they were saved, or else a copy. */
  private Tensor reachable(
      SavedSequence.Contents saved, List<String> names, Allocations temporaries) {
    Tensor stack = saved.stacks().get(names);
    if (stack != null && Copies.reaches(stream, stack)) {
      return stack;
    }
    Tensor first = saved.tensors().get(names.get(0));
    Tensor copy =
        temporaries.pinned(first.type(), names.size(), first.size(0), first.size(1), first.size(2));
    for (int index = 0; index < names.size(); index++) {
      copy.select(0, index).copyFrom(saved.tensors().get(names.get(index)));
    }
    return copy;
  }

  private long[] neededSlots(Stack stack, Chain chain) {
    return chain.slots(firstToken(stack, chain.length()), chain.length());
  }

  private static long[] counting(long[] slots) {
    return LongStream.range(0, slots.length).toArray();
  }

  /** [layers, tokens, heads, elements] */
  private static long[] stacked(Tensor store, int tokens) {
    return new long[] {store.size(0), tokens, store.size(3), store.size(4)};
  }

  /** Gives a restored chain what was not saved. */
  private void complete(CacheContents contents, Chain chain, Allocations temporaries) {
    // A kernel may load the keys just behind a window, and a weight of 0 does not hide a NaN.
    int behind = chain.start() % layers.pageSize();
    if (behind > 0) {
      for (Tensor store : contents.tokenStores().values()) {
        temporaries.cleared(store.select(1, chain.pages()[chain.firstEntry()]).slice(1, 0, behind));
      }
    }
    if (contents.summaries().isKept() && chain.length() >= contents.summaries().blockSize()) {
      int[] pages = Arrays.copyOf(chain.pages(), chain.count());
      contents.summarize(
          stream,
          temporaries.uploaded(pages).reshape(1, pages.length),
          temporaries.uploaded(0, chain.length()));
    }
  }

  private void withTemporaries(Consumer<Allocations> action) {
    Allocations.allOrNone(
            stream,
            temporaries -> {
              action.accept(temporaries);
              return temporaries;
            })
        .close();
  }

  private int firstToken(Stack stack, int length) {
    return layers.pools().get(stack.pool()).firstNeeded(length);
  }

  private static List<String> names(Stack stack, String part) {
    return stack.layers().stream().map(layer -> name(layer, part)).toList();
  }

  private static String name(int layer, String part) {
    return "layers." + layer + "." + part;
  }

  /** Safetensors has neither of the packed types. */
  private static DataType savedType(Tensor store) {
    DataType type = store.type();
    return type == DataType.UINT4X2 || type == DataType.MLA656 ? DataType.UINT8 : type;
  }
}
