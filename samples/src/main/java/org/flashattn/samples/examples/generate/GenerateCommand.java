package org.flashattn.samples.examples.generate;

import java.io.IOException;
import java.io.PrintWriter;
import java.nio.file.Path;
import java.time.LocalDateTime;
import java.time.ZoneId;
import java.util.List;
import java.util.SplittableRandom;
import java.util.concurrent.Callable;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.samples.cli.DeviceOptions;
import org.flashattn.samples.cli.Text;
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
      "Stream text from a Llama-family model, or measure its perplexity.",
      "The cache and attention are on the chosen device, and the rest of the model on the CPU."
    })
public final class GenerateCommand implements Callable<Integer> {
  static final String SETTINGS_FILE = "generation_config.json";

  private static final String DEFAULT_PROMPT = "Explain in a few sentences why the sky is blue.";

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
      names = "--max-tokens",
      paramLabel = "N",
      description = "The most tokens to generate. Default: 256.")
  private int maxTokens = 256;

  @Option(
      names = "--temperature",
      paramLabel = "T",
      description = "Above 0, sample. Default: 0, the likeliest token.")
  private double temperature;

  @Option(names = "--seed", paramLabel = "N", description = "The seed for sampling. Default: 0.")
  private long seed;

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
    String text = file != null ? TextFile.read(file) : prompt != null ? prompt : DEFAULT_PROMPT;
    Device device = deviceOptions.select();
    Path folder = Hub.locate(modelName, System.getenv(), err());
    Config config = Config.read(folder);
    try (Tokenizer tokenizer = new Tokenizer(folder);
        DeviceStream cpu = Device.cpu().newStream();
        DeviceStream stream = device.newStream()) {
      int[] tokens =
          raw || perplexityFile != null
              ? tokenizer.encode(text, true)
              : tokenizer.encode(
                  ChatTemplate.apply(folder, text, LocalDateTime.now(ZoneId.systemDefault())),
                  false);
      int capacity = capacity(tokens.length, config.maxPositions());
      err().println(modelName + ", " + cache + ", " + selection + ", on " + Text.describe(device));
      Llama model = new Llama(folder, config, cpu);
      CachedAttention attention =
          cache.open(stream, model, tokenizer, capacity, selection.selection());
      if (perplexityFile != null) {
        Perplexity result = Perplexity.of(tokens, capacity, model, attention);
        out()
            .println(
                Text.format(
                    "Perplexity %.4f over %s",
                    result.value(), Text.count(result.predicted(), "token")));
      } else {
        generate(tokens, capacity - tokens.length, model, attention, tokenizer, endTokens(folder));
      }
    }
    return ExitCode.OK;
  }

  private void generate(
      int[] promptTokens,
      int limit,
      Llama model,
      CachedAttention attention,
      Tokenizer tokenizer,
      List<Integer> ends) {
    SplittableRandom random = new SplittableRandom(seed);
    TextStream text = new TextStream(tokenizer, out(), promptTokens[promptTokens.length - 1]);
    long start = System.nanoTime();
    float[] state = model.forward(promptTokens, attention)[promptTokens.length - 1];
    long promptEnd = System.nanoTime();
    int count = 0;
    boolean ended;
    while (true) {
      int token = Logits.choose(model.logits(state)[0], temperature, random);
      count++;
      ended = ends.contains(token);
      if (ids) {
        out().println(token);
      } else if (!ended) {
        text.add(token);
      }
      if (ended || count == limit || out().checkError()) {
        break;
      }
      state = model.forward(new int[] {token}, attention)[0];
    }
    if (!ids) {
      text.finish();
    }
    err()
        .println(
            Text.format(
                "Read %s at %.0f tokens/s, and wrote %d at %.1f tokens/s%s",
                Text.count(promptTokens.length, "token"),
                promptTokens.length * 1e9 / (promptEnd - start),
                count,
                count * 1e9 / (System.nanoTime() - promptEnd),
                ended || count < limit
                    ? ""
                    : limit == maxTokens
                        ? ", up to --max-tokens"
                        : ", up to the model's last position"));
  }

  /** Returns how many tokens the cache must hold. */
  private int capacity(int tokens, int maxPositions) {
    if (perplexityFile == null) {
      if (tokens < 1 || tokens >= maxPositions) {
        throw new IllegalArgumentException(
            "the prompt has %s tokens; expected 1 to %s".formatted(tokens, maxPositions - 1));
      }
      return tokens + Math.min(maxTokens, maxPositions - tokens);
    }
    if (tokens < 2) {
      throw new IllegalArgumentException(
          perplexityFile + " has " + Text.count(tokens, "token") + "; expected at least 2");
    }
    int capacity = Math.min(window, tokens - 1);
    if (capacity > maxPositions) {
      throw new IllegalArgumentException(
          "--perplexity-window is %s; the model has %s positions".formatted(window, maxPositions));
    }
    return capacity;
  }

  private void validate() {
    cache.validate(spec.commandLine());
    selection.validate(spec.commandLine());
    require(maxTokens >= 1, "--max-tokens is " + maxTokens + "; expected at least 1");
    require(window >= 1, "--perplexity-window is " + window + "; expected at least 1");
    require(
        temperature >= 0 && Double.isFinite(temperature),
        "--temperature is " + temperature + "; expected 0 or more");
    require(prompt == null || promptFile == null, "give a prompt or --prompt-file, not both");
    if (perplexityFile == null) {
      require(!isGiven("--perplexity-window"), "--perplexity-window needs --perplexity");
      require(temperature > 0 || !isGiven("--seed"), "--seed needs a --temperature above 0");
      return;
    }
    require(prompt == null, "--perplexity takes no prompt");
    for (String option :
        List.of("--prompt-file", "--max-tokens", "--temperature", "--seed", "--ids")) {
      require(!isGiven(option), "--perplexity takes no " + option);
    }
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
