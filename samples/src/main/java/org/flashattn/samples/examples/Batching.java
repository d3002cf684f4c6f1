package org.flashattn.samples.examples;

import static org.flashattn.DataType.BF16;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.SplittableRandom;
import org.flashattn.Append;
import org.flashattn.Attention;
import org.flashattn.AttentionResult;
import org.flashattn.Backend;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.KvCache;
import org.flashattn.PreparedCall;
import org.flashattn.Rotary;
import org.flashattn.Tensor;

/** Continuous batching: requests join and leave a paged cache while one decoding step replays. */
public final class Batching implements AutoCloseable {
  private static final int PAGE_SIZE = 16;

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
  private final SplittableRandom tokenSource = new SplittableRandom(3);

  /** Pages that the active requests will hold when they end, so that none can run out midway. */
  private int promisedPages;

  /** A request's keys and values so far, and room for each token of its prompt and its answer. */
  @SuppressWarnings("ArrayRecordComponent") // The array is meant to be written to.
  private record Request(KvCache.Sequence sequence, int[] tokens) {}

  /** What a server would pass on to the rest of the model, and to its clients. */
  public interface Listener {
    /**
     * Is called after a request's prompt, and after its last token.
     *
     * @param tokens its tokens so far
     * @param outputs those of the newest tokens: [layers, new tokens, query heads, head size]
     */
    void attended(int[] tokens, Tensor outputs);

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
    // Paging lets the cache be sized for the average request and not for the longest.
    pages = pagesFor(model.maxLength()) * (maxSequences / 2 + 1);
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
    SplittableRandom random = new SplittableRandom(4);
    for (int i = 0; i < requests; i++) {
      int promptLength = 1 + random.nextInt(model.maxPrompt());
      int length = promptLength + 1 + random.nextInt(model.maxAnswer());
      while (active.size() == maxSequences || promisedPages + pagesFor(length) > pages) {
        decode(listener);
      }
      admit(promptLength, length, listener);
    }
    while (!active.isEmpty()) {
      decode(listener);
    }
  }

  /** Runs the prompt of a request that will end after {@code length} tokens in all. */
  private void admit(int promptLength, int length, Listener listener) {
    Request request = new Request(cache.add(), new int[length]);
    promisedPages += pagesFor(length);
    active.add(request);
    prompt.load(List.of(request), promptLength);
    prompt.run();
    stream.synchronize();
    listener.attended(
        Arrays.copyOf(request.tokens(), promptLength), prompt.outputs.slice(1, 0, promptLength));
  }

  /** Decodes one token for each active request, and lets go of those that have ended. */
  private void decode(Listener listener) {
    int requests = active.size();
    decoding.load(active, 1);
    (graph == null ? decoding : graph).run();
    stream.synchronize(); // A real server waits here too, for the tokens that it has sampled.
    for (int row = requests - 1; row >= 0; row--) {
      Request request = active.get(row);
      if (request.sequence().length() == request.tokens().length) {
        listener.attended(request.tokens(), decoding.outputs.slice(1, row, row + 1L));
        cache.free(request.sequence());
        promisedPages -= pagesFor(request.tokens().length);
        active.remove(row);
      }
    }
    listener.decoded(requests, requests - active.size());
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

    /** Gives each request so many new tokens, and puts their activations in place. */
    void load(List<Request> requests, int each) {
      int[] counts = new int[requests.size()];
      Arrays.fill(counts, each);
      batch.extend(requests.stream().map(Request::sequence).toList(), counts);
      int rows = requests.size() * each;
      int firstToken = tokenSource.nextInt(BatchingModel.VOCABULARY - rows + 1);
      for (int row = 0; row < rows; row++) {
        Request request = requests.get(row / each);
        request.tokens()[request.sequence().length() - each + row % each] = firstToken + row;
      }
      activations.slice(1, 0, rows).copyFrom(model.activations(firstToken, rows));
    }

    @Override
    public void run() {
      calls.forEach(PreparedCall::run);
    }
  }
}
