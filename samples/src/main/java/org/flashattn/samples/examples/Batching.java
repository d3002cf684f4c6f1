package org.flashattn.samples.examples;

import static org.flashattn.DataType.BF16;

import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Deque;
import java.util.List;
import java.util.SplittableRandom;
import java.util.stream.IntStream;
import org.flashattn.Append;
import org.flashattn.Attention;
import org.flashattn.AttentionResult;
import org.flashattn.Backend;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.KvCacheFullException;
import org.flashattn.PreparedCall;
import org.flashattn.Rotary;
import org.flashattn.SavedSequence;
import org.flashattn.Tensor;

/**
 * Continuous batching: requests join and leave a paged cache while one decoding step replays. They
 * start from their tenant's cached system prompt, and wait in host memory when the cache is full.
 */
public final class Batching implements AutoCloseable {
  private static final int PAGE_SIZE = 16;
  private static final int TENANTS = 2;

  private final DeviceStream stream;
  private final BatchingModel model;
  private final int maxSequences;
  private final int pages;
  private final KvCache cache;
  private final Step prompt;
  private final Step decoding;

  /** The decoding step as one launch. Null without an NVIDIA GPU. */
  private final Graph graph;

  private final List<Request> active = new ArrayList<>();
  private final Deque<Swapped> swapped = new ArrayDeque<>();
  private final SplittableRandom random = new SplittableRandom(4);

  /** A request's keys and values so far, and room for each token of its prompt and its answer. */
  @SuppressWarnings("ArrayRecordComponent") // The array is meant to be written to.
  private record Request(KvCache.Sequence sequence, int[] tokens) {}

  /** A request whose keys and values are in host memory. */
  @SuppressWarnings("ArrayRecordComponent")
  private record Swapped(SavedSequence saved, int[] tokens) {}

  /** What a server would pass on to the rest of the model, and to its clients. */
  public interface Listener {
    /**
     * Is called after a request's prompt, and after its last token.
     *
     * @param tokens its tokens so far
     * @param outputs those of the newest tokens: [layers, new tokens, query heads, head size]
     */
    void attended(int[] tokens, Tensor outputs);

    /** Is called for each prompt, with its tokens and how many of them were in the cache. */
    default void admitted(int tokens, int cached) {}

    /** Is called when a request moves to host memory. */
    default void swappedOut() {}

    /** Is called after each decoding step, with the requests that took part and that ended. */
    default void decoded(int requests, int ended) {}
  }

  /** Serves 32 requests on the best device, eight at a time. */
  public static void main(String[] args) {
    try (DeviceStream stream = Device.best().newStream();
        Batching server = new Batching(stream, BatchingModel.suiting(stream), 8)) {
      server.serve(
          32, (tokens, outputs) -> System.out.println(tokens.length + " tokens: " + outputs));
    }
  }

  /** Allocates the cache and prepares all calls. */
  public Batching(DeviceStream stream, BatchingModel model, int maxSequences) {
    this.stream = stream;
    this.model = model;
    this.maxSequences = maxSequences;
    // With swapping, the cache need not have room for all requests to reach their ends at once.
    pages = pagesFor(model.maxLength()) * (maxSequences / 4 + 1);
    cache =
        KvCache.builder(stream)
            .layers(model.layers())
            .heads(model.keyHeads())
            .headSize(model.headSize())
            .type(BF16)
            .pageSize(PAGE_SIZE)
            .pages(pages)
            .build();
    RotaryTables tables = RotaryTables.of(stream, model.maxLength(), model.headSize() / 2);
    Append append = Append.rotary(Rotary.halves(tables.cos(), tables.sin()));
    prompt = new Step(append, 1, model.maxPrompt());
    decoding = new Step(append, maxSequences, maxSequences);
    boolean hasCuda = !stream.device().isCpu() && stream.device().backend() != Backend.ROCM;
    graph = hasCuda ? new Graph(stream, decoding) : null;
  }

  /** Serves requests of random lengths, admitting each as soon as there is room. */
  public void serve(int requests, Listener listener) {
    for (int i = 0; i < requests; i++) {
      int promptLength = 1 + random.nextInt(model.maxPrompt());
      while (active.size() == maxSequences
          || !swapped.isEmpty()
          || cache.availablePages() < pagesFor(promptLength)) {
        decode(listener);
      }
      admit(random.nextInt(TENANTS), promptLength, listener);
    }
    while (!active.isEmpty() || !swapped.isEmpty()) {
      decode(listener);
    }
  }

  /** Runs the part of a prompt that the cache lacks. */
  private void admit(int tenant, int promptLength, Listener listener) {
    int[] ids = newPrompt(tenant, promptLength);
    KvCache.Sequence sequence = cache.addPrompt("tenant " + tenant, ids);
    int fresh = promptLength - sequence.length();
    listener.admitted(promptLength, sequence.length());
    prompt.batch.extend(List.of(sequence), fresh);
    prompt.load(Arrays.copyOfRange(ids, promptLength - fresh, promptLength));
    prompt.run();
    stream.synchronize();
    cache.remember(sequence, ids);
    listener.attended(ids, prompt.outputs.slice(1, 0, fresh));
    int length = promptLength + 1 + random.nextInt(model.maxAnswer());
    active.add(new Request(sequence, Arrays.copyOf(ids, length)));
  }

  /** As much of the tenant's system prompt as fits, and then tokens of the request's own. */
  private int[] newPrompt(int tenant, int length) {
    int[] ids = randomTokens(length);
    for (int i = 0; i < Math.min(length, model.maxPrompt() / 2); i++) {
      ids[i] = tenant + i;
    }
    return ids;
  }

  private int[] randomTokens(int count) {
    int first = random.nextInt(BatchingModel.VOCABULARY - count + 1);
    return IntStream.range(first, first + count).toArray();
  }

  /** Decodes one token for each active request, and lets go of those that have ended. */
  private void decode(Listener listener) {
    swapIn();
    while (!extendActive()) {
      swapOut(listener);
    }
    int requests = active.size();
    int[] ids = randomTokens(requests);
    decoding.load(ids);
    (graph == null ? decoding : graph).run();
    decoding.batch.markAppended(); // The cache cannot see a graph's appends.
    stream.synchronize(); // A real server waits here too, for the tokens that it has sampled.
    for (int row = requests - 1; row >= 0; row--) {
      Request request = active.get(row);
      request.tokens()[request.sequence().length() - 1] = ids[row];
      if (request.sequence().length() == request.tokens().length) {
        listener.attended(request.tokens(), decoding.outputs.slice(1, row, row + 1));
        cache.remember(request.sequence(), request.tokens()); // For the conversation's next turn.
        cache.free(request.sequence());
        active.remove(row);
      }
    }
    listener.decoded(requests, requests - active.size());
  }

  private boolean extendActive() {
    int[] counts = new int[active.size()];
    Arrays.fill(counts, 1);
    try {
      decoding.batch.extend(active.stream().map(Request::sequence).toList(), counts);
      return true;
    } catch (KvCacheFullException full) {
      return false;
    }
  }

  /** The newest request makes room for the others. */
  private void swapOut(Listener listener) {
    Request request = active.remove(active.size() - 1);
    swapped.push(new Swapped(cache.save(request.sequence()), request.tokens()));
    cache.free(request.sequence());
    listener.swappedOut();
  }

  /** A spare page for each active request keeps one from going straight out again. */
  private void swapIn() {
    while (!swapped.isEmpty()
        && cache.availablePages() >= pagesFor(swapped.peek().saved().length()) + active.size()) {
      Swapped next = swapped.pop();
      try (SavedSequence saved = next.saved()) {
        active.add(new Request(cache.restore(saved), next.tokens()));
      }
    }
  }

  /** Says how a decoding step is launched, and which kernel its attention takes. */
  public String describeDecoding() {
    String kernel = decoding.calls.get(1).plan().kernel();
    return (graph == null ? "prepared calls, " : "one CUDA graph, ") + kernel;
  }

  /** Says how full the cache is. */
  public String describeCache() {
    return cache.availablePages() + " of " + pages + " pages free";
  }

  private static int pagesFor(int tokens) {
    return (tokens + PAGE_SIZE - 1) / PAGE_SIZE;
  }

  @Override
  public void close() {
    if (graph != null) {
      graph.close();
    }
    swapped.forEach(request -> request.saved().close());
    cache.close();
  }

  /**
   * Append and attention for every layer, prepared once. The calls read lengths and pages from the
   * batch's tensors when they run, so they, and a graph of them, serve whichever requests are
   * loaded.
   */
  private final class Step implements Runnable {
    private final KvCache.Batch batch;
    private final Tensor activations;
    private final Tensor outputs;
    private final List<PreparedCall> calls = new ArrayList<>();

    Step(Append append, int maxRequests, int maxTokens) {
      int firstKey = model.queryHeads();
      int firstValue = firstKey + model.keyHeads();
      int heads = firstValue + model.keyHeads();
      batch = cache.newBatch(maxRequests, maxTokens, model.maxLength());
      activations = stream.tensor(BF16, model.layers(), maxTokens, heads, model.headSize());
      outputs =
          stream.tensor(BF16, model.layers(), maxTokens, model.queryHeads(), model.headSize());
      for (int layer = 0; layer < model.layers(); layer++) {
        Tensor packed = activations.select(0, layer);
        Tensor q = packed.slice(1, 0, firstKey);
        Tensor k = packed.slice(1, firstKey, firstValue);
        Tensor v = packed.slice(1, firstValue, heads);
        AttentionResult into = AttentionResult.of(outputs.select(0, layer));
        calls.add(append.prepare(stream, batch.appendInputs(layer, k, v).queries(q)));
        calls.add(Attention.causal().prepare(stream, batch.attentionInputs(layer, q), into));
      }
    }

    /** Puts the activations of a step's tokens in place, consecutive ids together. */
    void load(int[] ids) {
      int first = 0;
      for (int end = 1; end <= ids.length; end++) {
        if (end == ids.length || ids[end] != ids[end - 1] + 1) {
          activations.slice(1, first, end).copyFrom(model.activations(ids[first], end - first));
          first = end;
        }
      }
    }

    @Override
    public void run() {
      calls.forEach(PreparedCall::run);
    }
  }
}
