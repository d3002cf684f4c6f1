package org.flashattn;

import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeSet;
import java.util.function.Consumer;
import java.util.stream.IntStream;
import org.flashattn.CacheLayers.Stack;
import org.flashattn.SavedSequence.Facts;

/**
 * Copies a sequence between a cache's pages and host memory. Scattered pages pass through a staging
 * tensor on the device, so that the bus carries few and large pieces. Summaries are not saved but
 * computed again, which frees a saved sequence from the size of pages and blocks.
 */
final class SequenceTransfer {
  private static final long STAGED_BYTES = 32 << 20;

  private final DeviceStream stream;
  private final CacheLayers layers;

  SequenceTransfer(DeviceStream stream, CacheLayers layers) {
    this.stream = stream;
    this.layers = layers;
  }

  SavedSequence save(SequenceState sequence) {
    // This is what refuses during capture, and reports bad data, before anything else is done.
    stream.synchronize();
    Facts facts = new Facts(sequence.length(), sequence.appended, sequence.scope, describeLayers());
    return SavedSequence.create(
        facts,
        (host, tensors) -> {
          for (Stack stack : layers.stacks()) {
            forEachTensor(
                stack,
                facts.length(),
                (name, type, shape, fixed) -> {
                  Tensor saved = host.tensor(type, shape);
                  tensors.put(name, fixed == null ? saved : saved.copyFrom(fixed));
                });
            copyTokens(stack, sequence.chains.get(stack.pool()), tensors, /* saving= */ true);
          }
        });
  }

  SequenceState restore(SavedSequence saved) {
    Facts facts = saved.facts();
    Map<String, Tensor> tensors = saved.tensors();
    stream.synchronize();
    requireSameLayers(facts.layers());
    requireTensors(tensors, facts.length());
    SequenceState sequence = layers.pools().open(facts.length(), facts.scope(), facts.appended());
    try {
      for (Stack stack : layers.stacks()) {
        Chain chain = sequence.chains.get(stack.pool());
        copyTokens(stack, chain, tensors, /* saving= */ false);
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

  private void copyTokens(Stack stack, Chain chain, Map<String, Tensor> tensors, boolean saving) {
    int first = firstToken(stack, chain.length());
    stack
        .contents()
        .tokenStores()
        .forEach(
            (part, store) -> {
              Tensor slots = PageStore.bySlot(store.reinterpret(savedType(store), store.shape()));
              List<Tensor> host =
                  stack.layers().stream().map(layer -> tensors.get(name(layer, part))).toList();
              withTemporaries(
                  temporaries -> copyTokens(slots, chain, first, host, saving, temporaries));
            });
  }

  /** {@code slots} is [layers, slots, heads, elements], and {@code host} has each layer's part. */
  private static void copyTokens(
      Tensor slots,
      Chain chain,
      int first,
      List<Tensor> host,
      boolean saving,
      Allocations temporaries) {
    int tokens = chain.length() - first;
    long[] shape = slots.shape();
    long tokenBytes = slots.type().bytes(slots.elements() / shape[1]);
    int room = (int) Math.min(tokens, Math.max(STAGED_BYTES / tokenBytes, 1));
    shape[1] = room;
    Tensor staging = temporaries.tensor(slots.type(), shape);
    for (int done = 0; done < tokens; done += room) {
      int count = Math.min(room, tokens - done);
      Tensor staged = staging.slice(1, 0, count);
      if (!saving) {
        crossBus(staged, host, done, saving);
      }
      for (int at = 0, run; at < count; at += run) {
        run = chain.run(first + done + at, count - at);
        long slot = chain.slot(first + done + at);
        copy(slots.slice(1, slot, slot + run), staged.slice(1, at, at + run), saving);
      }
      if (saving) {
        crossBus(staged, host, done, saving);
      }
    }
  }

  private static void crossBus(Tensor staged, List<Tensor> host, long from, boolean saving) {
    for (int index = 0; index < host.size(); index++) {
      copy(staged.select(0, index), host.get(index).slice(0, from, from + staged.size(1)), saving);
    }
  }

  private static void copy(Tensor nearCache, Tensor nearHost, boolean saving) {
    Copies.copy(saving ? nearHost : nearCache, saving ? nearCache : nearHost);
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
          temporaries.tensor(DataType.INT32, 1, pages.length).copyFrom(pages),
          temporaries.tensor(DataType.INT32, 2).copyFrom(new int[] {0, chain.length()}));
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

  private static String name(int layer, String part) {
    return "layers." + layer + "." + part;
  }

  /** Safetensors has neither of the packed types. */
  private static DataType savedType(Tensor store) {
    DataType type = store.type();
    return type == DataType.UINT4X2 || type == DataType.MLA656 ? DataType.UINT8 : type;
  }
}
