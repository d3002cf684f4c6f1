package org.flashattn.cache;

import static org.assertj.core.api.Assertions.assertThat;
import static org.bytedeco.cuda.global.cudart.cudaGraphExecDestroy;
import static org.bytedeco.cuda.global.cudart.cudaGraphLaunch;
import static org.flashattn.DataType.BF16;
import static org.flashattn.DataType.FP16;
import static org.flashattn.cache.MixedModel.ALL;
import static org.flashattn.cache.MixedModel.LAYERS;
import static org.flashattn.cache.MixedModel.MAX_SEQUENCES;
import static org.flashattn.cache.MixedModel.MAX_TOKENS;
import static org.flashattn.fixtures.Expect.badArgument;
import static org.flashattn.fixtures.Graphs.capture;
import static org.flashattn.fixtures.Graphs.ok;
import static org.junit.jupiter.api.Assumptions.assumeFalse;

import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import java.util.TreeMap;
import java.util.stream.IntStream;
import org.bytedeco.cuda.cudart.CUgraphExec_st;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCache.Sequence;
import org.flashattn.KvCacheFullException;
import org.flashattn.SavedSequence;
import org.flashattn.cache.MixedModel.Layer;
import org.flashattn.cache.MixedModel.Text;
import org.flashattn.cache.MixedModel.Token;
import org.flashattn.cuda.Cuda;
import org.flashattn.fixtures.OnEveryCudaGpu;
import org.flashattn.fixtures.OnEveryDevice;
import org.flashattn.fixtures.Target;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.io.TempDir;

/** Everything that a server does to a cache, in random order, against a plain model. */
@Tag("kernels")
class KvCacheServerTest {
  private static final int PAGE_SIZE = 4;
  private static final int PAGES = 36;
  private static final int WINDOW_PAGES = 24;
  private static final int MAX_LIVE = 7;
  // A layer of each pool.
  private static final int[] POOLS = {0, 1, 5};

  /** The pools of {@link MixedModel#LAYERS}, with heads that a GPU's tuned kernels take. */
  private static final List<Layer> WIDE_LAYERS =
      List.of(
          new Layer(BF16, 1, 128, ALL, 0),
          new Layer(BF16, 2, 64, 5, 1),
          new Layer(FP16, 1, 64, ALL, 2),
          new Layer(BF16, 2, 64, 5, 3),
          new Layer(BF16, 2, 64, 5, 1),
          new Layer(FP16, 1, 128, 12, 5));

  @TempDir Path folder;

  @OnEveryDevice
  void twentyThousandOperationsAgreeWithTheModel(Target target) throws IOException {
    try (DeviceStream stream = target.open()) {
      MixedModel model = new MixedModel(stream, LAYERS, PAGE_SIZE, PAGES, WINDOW_PAGES);
      Server server = new Server(model, folder, model::run, model::runTrees);
      if (Target.isEmulated(target.device())) {
        server.serve(100);
      } else {
        server.serve(20_000);
        assertThat(server.seen).hasSize(9).allSatisfy((what, n) -> assertThat(n).isGreaterThan(50));
      }
    }
  }

  @OnEveryDevice
  void headsOfARealModelsSizeAgreeToo(Target target) throws IOException {
    assumeFalse(Target.isEmulated(target.device()), "the emulator has no time for it");
    try (DeviceStream stream = target.open()) {
      MixedModel model = new MixedModel(stream, WIDE_LAYERS, PAGE_SIZE, PAGES, WINDOW_PAGES);
      new Server(model, folder, model::run, model::runTrees).serve(1000);
    }
  }

  @OnEveryCudaGpu
  void oneGraphServesThemAll(Target target) throws IOException {
    try (DeviceStream stream = target.open()) {
      MixedModel model = new MixedModel(stream, LAYERS, PAGE_SIZE, PAGES, WINDOW_PAGES);
      CUgraphExec_st graph = capture(stream, model::runTrees);
      Runnable launch =
          () -> {
            ok(cudaGraphLaunch(graph, Cuda.stream(stream)));
            model.batch.markAppended();
          };
      new Server(model, folder, launch, launch).serve(1000);
      stream.synchronize();
      ok(cudaGraphExecDestroy(graph));
    }
  }

  private record Swapped(Text text, SavedSequence saved) {}

  private static final class Server {
    final Map<String, Integer> seen = new TreeMap<>();
    private final MixedModel model;
    private final KvCache cache;
    private final Path file;
    private final Runnable launch;
    private final Runnable launchTrees;
    private final Random random = new Random(7);
    private final List<Text> live = new ArrayList<>();
    private final List<Swapped> swapped = new ArrayList<>();
    // The latest remembered texts, and the last token of every prefix that ever was.
    private final List<Text> history = new ArrayList<>();
    private final Set<Token> remembered = new HashSet<>();
    // For each of the pools, a sequence's first token that is still there.
    private final Map<Sequence, int[]> starts = new HashMap<>();

    Server(MixedModel model, Path folder, Runnable launch, Runnable launchTrees) {
      this.model = model;
      this.launch = launch;
      this.launchTrees = launchTrees;
      file = folder.resolve("sequence.safetensors");
      cache = model.cache;
    }

    void serve(int operations) throws IOException {
      for (int done = 0; done < operations; done++) {
        Collections.shuffle(live, random);
        try {
          operate(random.nextInt(24));
        } catch (KvCacheFullException e) {
          note("full");
        }
        compareBooks();
      }
      live.forEach(text -> cache.free(text.sequence()));
      swapped.forEach(out -> out.saved.close());
      for (int layer : POOLS) {
        assertThat(cache.availableLayerPages(layer)).isEqualTo(layer == 0 ? PAGES : WINDOW_PAGES);
      }
    }

    private void operate(int choice) throws IOException {
      boolean hasRoom = live.size() < MAX_LIVE;
      if (live.isEmpty() || (choice < 4 && hasRoom)) {
        add();
      } else if (choice < 5 && hasRoom) {
        Text parent = live.get(0);
        admit(parent.on(cache.fork(parent.sequence())), starts.get(parent.sequence()).clone());
      } else if (choice < 6 && hasRoom && !swapped.isEmpty()) {
        restore();
      } else if (choice < 7 && swapped.size() < 3) {
        swapOut(live.get(0));
      } else if (choice < 10) {
        free();
      } else if (choice < 13) {
        remember(live.get(0));
      } else if (choice < 15) {
        truncate(live.get(0));
      } else if (choice < 18) {
        speculate(live.subList(0, Math.min(live.size(), 1 + random.nextInt(2))));
      } else {
        List<Text> chosen =
            live.subList(0, Math.min(live.size(), 1 + random.nextInt(MAX_SEQUENCES)));
        int most = Math.min(MAX_TOKENS / chosen.size(), 14);
        List<List<Token>> fresh = chosen.stream().map(it -> it.continuation(ids(most))).toList();
        step(chosen, fresh, MixedModel.chains(fresh), launch);
      }
    }

    private int[] ids(int most) {
      return random.ints(random.nextInt(most + 1), 0, 2).toArray();
    }

    private void add() {
      int[] prompt = history.isEmpty() ? ids(9) : history.get(random.nextInt(history.size())).ids();
      Text text = model.add(random.nextInt(4) == 0 ? "b" : "a", prompt);
      int length = text.tokens().size();
      assertThat(length % PAGE_SIZE).isZero();
      if (length > 0) {
        note("hit");
        assertThat(length).isLessThan(prompt.length);
        assertThat(remembered.contains(text.last())).isTrue();
      } else if (prompt.length > PAGE_SIZE
          && remembered.contains(text.continuation(prompt).get(PAGE_SIZE - 1))) {
        note("evicted");
      }
      admit(text, firstNeeded(length, PAGE_SIZE));
    }

    private void swapOut(Text text) throws IOException {
      SavedSequence saved = cache.save(text.sequence());
      free();
      if (random.nextInt(4) == 0) {
        saved.write(file);
        saved.close();
        saved = SavedSequence.read(file);
        note("filed");
      }
      swapped.add(new Swapped(text, saved));
    }

    private void restore() {
      Swapped out = swapped.get(0);
      admit(out.text.on(cache.restore(out.saved)), firstNeeded(out.saved.length(), 1));
      swapped.remove(0).saved.close();
      note("restored");
    }

    private void admit(Text text, int[] start) {
      live.add(text);
      starts.put(text.sequence(), start);
    }

    private void free() {
      Sequence sequence = live.remove(0).sequence();
      cache.free(sequence);
      starts.remove(sequence);
    }

    private void remember(Text text) {
      cache.remember(text.sequence(), text.ids());
      remembered.addAll(text.tokens());
      history.add(text.on(text.sequence()));
      history.subList(0, Math.max(history.size() - 6, 0)).clear();
      if (random.nextInt(50) == 0) {
        cache.forget("b");
      }
    }

    private void truncate(Text text) {
      int length = Math.max(text.tokens().size() - random.nextInt(12), 0);
      int[] start = starts.get(text.sequence());
      int[] needed = firstNeeded(length, 1);
      if (length > 0 && IntStream.range(0, start.length).anyMatch(i -> needed[i] < start[i])) {
        badArgument(() -> cache.truncate(text.sequence(), length), "has given back");
        note("too far back");
        return;
      }
      cache.truncate(text.sequence(), length);
      text.tokens().subList(length, text.tokens().size()).clear();
      Arrays.setAll(start, i -> Math.min(start[i], length));
      note("truncated");
    }

    /** Attends over a random tree for each text, and accepts the path to one of its drafts. */
    private void speculate(List<Text> texts) {
      List<int[]> trees = new ArrayList<>();
      List<List<Token>> fresh = new ArrayList<>();
      for (Text text : texts) {
        int[] parents = new int[1 + random.nextInt(9)];
        List<Token> drafts = new ArrayList<>();
        for (int i = 0; i < parents.length; i++) {
          parents[i] = random.nextInt(i + 1) - 1;
          Token parent = parents[i] < 0 ? text.last() : drafts.get(parents[i]);
          drafts.add(text.after(parent, random.nextInt(2)));
        }
        trees.add(parents);
        fresh.add(drafts);
      }
      step(texts, fresh, trees, launchTrees);
      for (int i = 0; i < texts.size(); i++) {
        accept(texts.get(i), fresh.get(i), trees.get(i));
      }
    }

    private void accept(Text text, List<Token> drafts, int[] parents) {
      int before = text.tokens().size() - drafts.size();
      List<Integer> path = new ArrayList<>();
      for (int i = random.nextInt(parents.length + 1) - 1; i >= 0; i = parents[i]) {
        path.add(0, i);
      }
      model.batch.accept(text.sequence(), path.stream().mapToInt(i -> i).toArray());
      text.tokens().subList(before, text.tokens().size()).clear();
      path.forEach(i -> text.tokens().add(drafts.get(i)));
      note("accepted");
    }

    private void step(
        List<Text> texts, List<List<Token>> fresh, List<int[]> trees, Runnable calls) {
      boolean fitsAlone = fresh.get(0).size() <= cache.availableTokens(texts.get(0).sequence());
      try {
        model.extend(texts, fresh, trees);
      } catch (KvCacheFullException e) {
        assertThat(texts.size() == 1 && fitsAlone).as("refused despite room").isFalse();
        throw e;
      }
      assertThat(texts.size() > 1 || fitsAlone).as("taken without room").isTrue();
      calls.run();
      model.verify(texts, fresh);
      for (int i = 0; i < texts.size(); i++) {
        int[] start = starts.get(texts.get(i).sequence());
        int[] needed = firstNeeded(texts.get(i).tokens().size() - fresh.get(i).size(), PAGE_SIZE);
        Arrays.setAll(start, pool -> Math.max(start[pool], needed[pool]));
      }
      note("step");
    }

    private static int[] firstNeeded(int length, int multiple) {
      return Arrays.stream(POOLS)
          .map(layer -> Math.max(length - LAYERS.get(layer).window(), 0) / multiple * multiple)
          .toArray();
    }

    /** A page is available unless a live sequence's window still covers some of it. */
    private void compareBooks() {
      for (int pool = 0; pool < POOLS.length; pool++) {
        Set<Integer> held = new HashSet<>();
        for (Text text : live) {
          assertThat(text.sequence().length()).isEqualTo(text.tokens().size());
          int[] tokens =
              IntStream.range(starts.get(text.sequence())[pool], text.tokens().size()).toArray();
          for (int slot : cache.slots(POOLS[pool], text.sequence(), tokens)) {
            held.add(slot / PAGE_SIZE);
          }
        }
        assertThat(cache.availableLayerPages(POOLS[pool]))
            .isEqualTo((pool == 0 ? PAGES : WINDOW_PAGES) - held.size());
      }
    }

    private void note(String event) {
      seen.merge(event, 1, Integer::sum);
    }
  }
}
