package org.flashattn.samples.examples.generate;

import java.util.List;
import java.util.Optional;
import org.flashattn.BlockSelection;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.examples.generate.CachedAttention.Selection;
import picocli.CommandLine;
import picocli.CommandLine.Option;
import picocli.CommandLine.ParameterException;

/** The options that make attention read only some blocks of keys. */
final class SelectionOptions {
  enum Kind {
    MOBA,
    SHARED,
    GROUPED
  }

  @Option(
      names = "--select",
      paramLabel = "KIND",
      description =
          "Attend to chosen blocks of keys: moba, shared, or grouped, which treats a prompt's tokens"
              + " as shared treats decoded ones. Default: dense attention.")
  private Kind kind;

  @Option(
      names = "--block",
      paramLabel = "N",
      description = "With --select, the keys in a block. Default: 128.")
  private int blockSize = 128;

  @Option(
      names = "--top",
      paramLabel = "N",
      description = "With --select, the blocks that a query picks. Default: 8.")
  private int topK = 8;

  void validate(CommandLine command) {
    for (String option : List.of("--block", "--top")) {
      if (kind == null && command.getParseResult().hasMatchedOption(option)) {
        throw new ParameterException(command, option + " needs --select");
      }
    }
    try {
      selection();
    } catch (IllegalArgumentException e) {
      throw new ParameterException(
          command, "--block %s --top %s: %s".formatted(blockSize, topK, e.getMessage()), e);
    }
  }

  Optional<Selection> selection() {
    if (kind == null) {
      return Optional.empty();
    }
    BlockSelection prompt =
        switch (kind) {
          case MOBA -> BlockSelection.moba(blockSize, topK);
          case SHARED -> BlockSelection.shared(blockSize, topK);
          case GROUPED -> BlockSelection.shared(blockSize, topK).forDecoding();
        };
    return Optional.of(new Selection(blockSize, prompt));
  }

  @Override
  public String toString() {
    return kind == null ? "dense" : Text.name(kind) + " top " + topK + " of blocks of " + blockSize;
  }
}
