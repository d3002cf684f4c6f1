package org.flashattn.samples.examples.generate;

import java.io.IOException;
import java.io.PrintWriter;
import java.nio.file.Path;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.Callable;
import org.flashattn.Backend;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.samples.cli.DeviceOptions;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.examples.generate.Replies.Limit;
import picocli.CommandLine.Command;
import picocli.CommandLine.ExitCode;
import picocli.CommandLine.Mixin;
import picocli.CommandLine.Model.CommandSpec;
import picocli.CommandLine.Option;
import picocli.CommandLine.ParameterException;
import picocli.CommandLine.Parameters;
import picocli.CommandLine.Spec;

/** Streams a model's text to standard output. Everything else goes to standard error. */
@Command(
    name = "generate",
    sortOptions = false,
    description = {
      "Stream text from a Llama-family model, chat with it, or measure its perplexity.",
      "On an NVIDIA GPU the whole model runs there. Otherwise only the cache and attention are"
          + " on the chosen device."
    })
public final class GenerateCommand implements Callable<Integer> {
  static final String SETTINGS_FILE = "generation_config.json";

  private static final String DEFAULT_PROMPT = "Explain in a few sentences why the sky is blue.";

  private static final List<String> ONLY_FOR_GENERATING =
      List.of(
          "--prompt-file", "--chat", "--max-tokens", "--temperature", "--top-p", "--seed", "--ids");

  /** A class from each library that is kept out of flashattn-samples.jar. */
  private static final List<String> LIBRARIES =
      List.of(
          "ai/djl/huggingface/tokenizers/jni/LibUtils.class",
          "org/bytedeco/openblas/global/openblas_nolapack.class");

  @Spec private CommandSpec spec;

  @Parameters(
      arity = "0..1",
      paramLabel = "PROMPT",
      description = "Default: a question about the sky.")
  private String prompt;

  @Option(
      names = "--prompt-file",
      paramLabel = "FILE",
      description = "Read the prompt from a UTF-8 file.")
  private Path promptFile;

  @Option(
      names = "--model",
      paramLabel = "MODEL",
      description = "A folder, or a Hugging Face name to download. Default: ${DEFAULT-VALUE}.")
  private String modelName = "HuggingFaceTB/SmolLM2-135M-Instruct";

  @Option(names = "--raw", description = "Continue the prompt as it is, without the chat template.")
  private boolean raw;

  @Option(
      names = "--chat",
      description = "Answer the prompt, if there is one, and then each line of standard input.")
  private boolean chat;

  @Option(
      names = "--context",
      paramLabel = "N",
      description = "With --chat, the most tokens in the conversation. Default: 8192.")
  private int context = 8192;

  @Option(
      names = "--max-tokens",
      paramLabel = "N",
      description = "The most tokens in an answer. Default: 256.")
  private int maxTokens = 256;

  @Mixin private SamplingOptions sampling;

  @Option(
      names = "--ids",
      description = "Print the tokens' numbers, one a line, and not their text.")
  private boolean ids;

  @Option(
      names = "--perplexity",
      paramLabel = "FILE",
      description = "Generate nothing, and print the model's perplexity on a UTF-8 file.")
  private Path perplexityFile;

  @Option(
      names = "--perplexity-window",
      paramLabel = "N",
      description = "With --perplexity, start from an empty cache every N tokens. Default: 1024.")
  private int window = 1024;

  @Mixin private CacheOptions cache;

  @Mixin private SelectionOptions selection;

  @Mixin private DeviceOptions deviceOptions;

  @Override
  public Integer call() throws IOException {
    validate();
    requireLibraries();
    Path file = perplexityFile != null ? perplexityFile : promptFile;
    Optional<String> text = Optional.ofNullable(file != null ? TextFile.read(file) : prompt);
    Device device = deviceOptions.select();
    Path folder = Hub.locate(modelName, System.getenv(), err());
    Config config = Config.read(folder);
    try (Tokenizer tokenizer = new Tokenizer(folder);
        DeviceStream stream = device.newStream();
        Arithmetic math = arithmeticFor(stream)) {
      Run run = new Run(folder, config, tokenizer, math, stream);
      if (perplexityFile != null) {
        run.perplexity(text.orElseThrow());
      } else if (chat) {
        run.chat(text);
      } else {
        run.answer(text.orElse(DEFAULT_PROMPT));
      }
    }
    return ExitCode.OK;
  }

  /** The library needs only a GPU's driver, so it can serve where CUDA 13's libraries do not. */
  private Arithmetic arithmeticFor(DeviceStream stream) {
    if (!stream.device().isCpu() && stream.device().backend() != Backend.ROCM) {
      try {
        return new CudaArithmetic(stream, cache.activations());
      } catch (LinkageError | IllegalStateException e) {
        err()
            .println(
                "Only attention will run on the GPU. The rest needs CUDA 13's driver, and its"
                    + " runtime, cuBLAS and NVRTC on the library path: "
                    + Text.reason(e));
      }
    }
    return new CpuArithmetic();
  }

  /** The command's three uses. Each checks its input before it loads the weights. */
  private final class Run {
    private final Path folder;
    private final Config config;
    private final Tokenizer tokenizer;
    private final Arithmetic math;
    private final DeviceStream stream;

    Run(Path folder, Config config, Tokenizer tokenizer, Arithmetic math, DeviceStream stream) {
      this.folder = folder;
      this.config = config;
      this.tokenizer = tokenizer;
      this.math = math;
      this.stream = stream;
    }

    void answer(String text) throws IOException {
      int[] tokens =
          raw ? tokenizer.encode(text, true) : new Conversation(folder, tokenizer).ask(text);
      Limit limit = limit(tokens);
      replies(tokens.length + limit.tokens()).print(tokens, limit);
    }

    void chat(Optional<String> first) throws IOException {
      new Conversation(folder, tokenizer).ask(DEFAULT_PROMPT); // Fails if there is no template.
      Replies replies = replies(positions());
      err().println("Write a message on each line, and end with Ctrl-D");
      Conversation conversation = new Conversation(folder, tokenizer);
      TextInput input = new TextInput();
      Optional<String> message = first.isPresent() ? first : input.next();
      while (message.isPresent()) {
        int[] tokens = conversation.ask(message.get());
        conversation.answer(replies.print(tokens, limit(tokens)));
        out().println();
        message = out().checkError() ? Optional.empty() : input.next();
      }
    }

    void perplexity(String text) throws IOException {
      int[] tokens = tokenizer.encode(text, true);
      if (tokens.length < 2) {
        throw new IllegalArgumentException(
            perplexityFile
                + " has "
                + Text.count(tokens.length, "token")
                + "; expected at least 2");
      }
      int capacity = Math.min(window, tokens.length - 1);
      if (capacity > positions()) {
        throw new IllegalArgumentException(
            "--perplexity-window is %s; the model has %s positions".formatted(window, positions()));
      }
      Llama model = load();
      Perplexity result = Perplexity.of(tokens, capacity, model, open(model, capacity));
      String count = Text.count(result.predicted(), "token");
      out().println(Text.format("Perplexity %.4f over %s", result.value(), count));
    }

    private int positions() {
      return chat ? Math.min(context, config.maxPositions()) : config.maxPositions();
    }

    private Limit limit(int[] tokens) {
      String end = positions() < config.maxPositions() ? "--context" : "the model's last position";
      int room = positions() - tokens.length;
      if (tokens.length < 1 || room < 1) {
        throw new IllegalArgumentException(
            "the %s has %s tokens; expected 1 to %s, for an answer to fit up to %s"
                .formatted(chat ? "conversation" : "prompt", tokens.length, positions() - 1, end));
      }
      return room < maxTokens ? new Limit(room, end) : new Limit(maxTokens, "--max-tokens");
    }

    private Replies replies(int capacity) throws IOException {
      Llama model = load();
      Generator generator = new Generator(model, open(model, capacity), sampling.newSampler());
      return new Replies(generator, tokenizer, endTokens(folder), ids, out(), err());
    }

    private Llama load() throws IOException {
      String device = Text.describe(stream.device());
      err().println(modelName + ", " + cache + ", " + selection + ", on " + device);
      err().println("The weights are " + math);
      return Llama.load(folder, config, math);
    }

    private CachedAttention open(Llama model, int capacity) {
      return cache.open(stream, model, tokenizer, capacity, selection.selection());
    }
  }

  private void validate() {
    if (perplexityFile != null) {
      require(prompt == null, "--perplexity takes no prompt");
      for (String option : ONLY_FOR_GENERATING) {
        require(!isGiven(option), "--perplexity takes no " + option);
      }
    }
    sampling.validate(spec.commandLine());
    cache.validate(spec.commandLine());
    selection.validate(spec.commandLine());
    require(maxTokens >= 1, "--max-tokens is " + maxTokens + "; expected at least 1");
    require(context >= 2, "--context is " + context + "; expected at least 2");
    require(window >= 1, "--perplexity-window is " + window + "; expected at least 1");
    require(prompt == null || promptFile == null, "give a prompt or --prompt-file, not both");
    require(!chat || !raw, "give --chat or --raw, not both");
    require(chat || !isGiven("--context"), "--context needs --chat");
    require(
        perplexityFile != null || !isGiven("--perplexity-window"),
        "--perplexity-window needs --perplexity");
  }

  private boolean isGiven(String option) {
    return spec.commandLine().getParseResult().hasMatchedOption(option);
  }

  private void require(boolean condition, String mistake) {
    if (!condition) {
      throw new ParameterException(spec.commandLine(), mistake);
    }
  }

  private static void requireLibraries() {
    ClassLoader loader = GenerateCommand.class.getClassLoader();
    if (LIBRARIES.stream().anyMatch(name -> loader.getResource(name) == null)) {
      throw new IllegalStateException(
          "its libraries are missing; keep the folder generate-lib, which 'mvn package' makes,"
              + " beside flashattn-samples.jar");
    }
  }

  private static List<Integer> endTokens(Path folder) throws IOException {
    String key = "eos_token_id";
    Settings settings = Settings.readIfPresent(folder.resolve(SETTINGS_FILE));
    return (settings.has(key) ? settings : Settings.read(folder.resolve(Config.FILE))).tokens(key);
  }

  private PrintWriter out() {
    return spec.commandLine().getOut();
  }

  private PrintWriter err() {
    return spec.commandLine().getErr();
  }
}
