package org.flashattn.samples.batching;

import java.util.ArrayList;
import java.util.List;
import java.util.SplittableRandom;
import org.flashattn.Backend;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.samples.examples.Graph;

/** Admits requests as room comes free, and advances all admitted ones by a token at a time. */
final class Server implements AutoCloseable {
  private static final int PAGE_SIZE = 16;

  private final DeviceStream stream;
  private final SyntheticModel model;
  private final Checker checker;
  private final int maxSequences;
  private final int pages;
  private final KvCache cache;
  private final Step prompt;
  private final Step decoding;

  /** Null on the CPU. */
  private final Graph graph;

  private final List<Request> active = new ArrayList<>();
  private final SplittableRandom random = new SplittableRandom(3);

  /** Pages that the active requests will hold when they end, so that none can run out midway. */
  private int promisedPages;

  Server(DeviceStream stream, SyntheticModel model, Checker checker, int maxSequences) {
    this.stream = stream;
    this.model = model;
    this.checker = checker;
    this.maxSequences = maxSequences;
    Workload sizes = model.sizes();
    // Paging lets the cache be sized for the average request and not for the longest.
    pages = pagesFor(sizes.maxLength()) * (maxSequences / 2 + 1);
    cache =
        KvCache.builder(stream)
            .layers(sizes.layers())
            .heads(sizes.keyHeads())
            .headSize(sizes.headSize())
            .type(SyntheticModel.TYPE)
            .pageSize(PAGE_SIZE)
            .pages(pages)
            .build();
    prompt = new Step(stream, model, cache, 1, sizes.maxPrompt());
    decoding = new Step(stream, model, cache, maxSequences, maxSequences);
    boolean hasCuda = !stream.device().isCpu() && stream.device().backend() != Backend.ROCM;
    graph = hasCuda ? new Graph(stream, decoding) : null;
  }

  boolean hasRoomFor(int length) {
    return active.size() < maxSequences && promisedPages + pagesFor(length) <= pages;
  }

  /** Runs the prompt of a request that will end after {@code length} tokens in all. */
  void admit(int promptLength, int length) {
    Request request = new Request(cache.add(), new int[length]);
    promisedPages += pagesFor(length);
    active.add(request);
    prompt.load(List.of(request), promptLength, drawTokens(promptLength));
    prompt.run();
    stream.synchronize();
    int position = random.nextInt(promptLength);
    checker.check(prompt, position, request, position);
  }

  /** Decodes one token for each active request, and lets go of those that have ended. */
  void decode() {
    decoding.load(active, 1, drawTokens(active.size()));
    (graph == null ? decoding : graph).run();
    stream.synchronize(); // A real server waits here too, for the tokens that it has sampled.
    for (int row = active.size() - 1; row >= 0; row--) {
      Request request = active.get(row);
      if (request.isFinished()) {
        checker.check(decoding, row, request, request.tokens().length - 1);
        cache.free(request.sequence());
        promisedPages -= pagesFor(request.tokens().length);
        active.remove(row);
      }
    }
  }

  int active() {
    return active.size();
  }

  int pages() {
    return pages;
  }

  int availablePages() {
    return cache.availablePages();
  }

  String describeDecoding() {
    return (graph == null ? "prepared calls, " : "one CUDA graph, ") + decoding.attentionKernel();
  }

  private int drawTokens(int count) {
    return random.nextInt(model.vocabulary() - count + 1);
  }

  private static int pagesFor(int tokens) {
    return (tokens + PAGE_SIZE - 1) / PAGE_SIZE;
  }

  @Override
  public void close() {
    if (graph != null) {
      graph.close();
    }
    cache.close();
  }
}
