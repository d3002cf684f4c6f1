package org.flashattn.samples.examples.generate;

import java.util.List;
import java.util.Optional;
import java.util.SplittableRandom;
import java.util.function.ToIntFunction;
import picocli.CommandLine;
import picocli.CommandLine.Option;
import picocli.CommandLine.ParameterException;

/** The options that say how the next token is chosen. */
final class SamplingOptions {
  @Option(
      names = "--temperature",
      paramLabel = "T",
      description = "Above 0, sample. Default: 0, the likeliest token.")
  private double temperature;

  @Option(
      names = "--top-p",
      paramLabel = "P",
      description =
          "Sample among the likeliest tokens whose probabilities add up to P. Default: 1, all.")
  private double topP = 1;

  @Option(names = "--seed", paramLabel = "N", description = "The seed for sampling. Default: 0.")
  private long seed;

  void validate(CommandLine command) {
    if (temperature < 0 || !Double.isFinite(temperature)) {
      throw new ParameterException(
          command, "--temperature is " + temperature + "; expected 0 or more");
    }
    if (!(topP > 0 && topP <= 1)) {
      throw new ParameterException(
          command, "--top-p is " + topP + "; expected more than 0 and at most 1");
    }
    for (String option : List.of("--top-p", "--seed")) {
      if (temperature == 0 && command.getParseResult().hasMatchedOption(option)) {
        throw new ParameterException(command, option + " needs a --temperature above 0");
      }
    }
  }

  /** Returns a function from logits to a token, or none for the likeliest. */
  Optional<ToIntFunction<float[]>> newSampler() {
    SplittableRandom random = new SplittableRandom(seed);
    return temperature == 0
        ? Optional.empty()
        : Optional.of(logits -> Logits.choose(logits, temperature, topP, random));
  }
}
