package org.flashattn.samples;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.io.PrintWriter;
import java.io.UncheckedIOException;
import org.flashattn.DeviceOutOfMemoryException;
import org.flashattn.samples.cli.Text;
import org.flashattn.samples.examples.generate.GenerateCommand;
import org.flashattn.samples.tools.InfoCommand;
import org.flashattn.samples.tools.bench.BenchCommand;
import org.flashattn.samples.tools.replay.ReplayCommand;
import picocli.CommandLine;
import picocli.CommandLine.Command;
import picocli.CommandLine.ExitCode;
import picocli.CommandLine.Option;
import picocli.CommandLine.ParameterException;
import picocli.CommandLine.ParseResult;
import picocli.CommandLine.ScopeType;
import picocli.CommandLine.UnmatchedArgumentException;

/** The entry point of flashattn-samples.jar. */
@Command(
    name = "flashattn",
    description = "Exact, memory-efficient attention for the JVM, on GPUs and CPUs.",
    synopsisSubcommandLabel = "COMMAND",
    subcommands = {
      DemoCommand.class,
      InfoCommand.class,
      ReplayCommand.class,
      BenchCommand.class,
      BatchingCommand.class,
      GenerateCommand.class,
      ShardsCommand.class,
      RingCommand.class,
      LatentCommand.class
    },
    footer = {"", "Run as 'java -jar flashattn-samples.jar COMMAND'. Each command has a --help."})
public final class Main {
  @Option(
      names = {"-h", "--help"},
      usageHelp = true,
      scope = ScopeType.INHERIT,
      description = "Show this help.")
  boolean help;

  @Option(
      names = {"-V", "--version"},
      versionHelp = true,
      description = "Show the version.")
  boolean version;

  private Main() {}

  /** Runs a command, and exits with 0, with 1 if it failed, or with 2 if it was mistyped. */
  public static void main(String[] args) {
    System.exit(
        run(
            new PrintWriter(System.out, true, UTF_8),
            new PrintWriter(System.err, true, UTF_8),
            args));
  }

  static int run(PrintWriter out, PrintWriter err, String... args) {
    CommandLine commandLine =
        new CommandLine(new Main())
            .setOut(out)
            .setErr(err)
            .setCaseInsensitiveEnumValuesAllowed(true)
            .setExpandAtFiles(false)
            .setParameterExceptionHandler((mistake, unused) -> reportMistake(mistake))
            .setExecutionExceptionHandler(Main::reportFailure);
    commandLine.getCommandSpec().version(Text.version());
    if (args.length == 0) {
      commandLine.usage(err);
      return ExitCode.USAGE;
    }
    for (int i = 0; i < args.length; i++) {
      // Java has decoded the arguments by the locale, and this is all that is left of other bytes.
      if (args[i].contains("\uFFFD")) {
        complain(
            commandLine,
            Text.format(
                "argument %d has bytes that are not text in the locale's encoding, %s; pass UTF-8"
                    + " with LC_ALL=C.UTF-8 set, or give a prompt with --prompt-file",
                i + 1, System.getProperty("native.encoding")));
        return ExitCode.USAGE;
      }
    }
    try {
      return commandLine.execute(args);
    } catch (LinkageError e) {
      err.println("flashattn: cannot load a library: " + Text.reason(e));
      return ExitCode.SOFTWARE;
    }
  }

  private static int reportMistake(ParameterException mistake) {
    String advice = "see --help";
    if (mistake instanceof UnmatchedArgumentException unknown
        && !unknown.getSuggestions().isEmpty()) {
      advice = "did you mean " + unknown.getSuggestions().get(0) + "?";
    }
    complain(mistake.getCommandLine(), Text.reason(mistake) + " (" + advice + ")");
    return ExitCode.USAGE;
  }

  /** Reports what a user can put right in one line. Anything else is a bug, and keeps its trace. */
  private static int reportFailure(Exception failure, CommandLine command, ParseResult unused)
      throws Exception {
    if (failure instanceof IllegalArgumentException
        || failure instanceof IllegalStateException
        || failure instanceof DeviceOutOfMemoryException
        || failure instanceof IOException
        || failure instanceof UncheckedIOException) {
      complain(command, Text.reason(failure));
      return ExitCode.SOFTWARE;
    }
    throw failure;
  }

  private static void complain(CommandLine command, String message) {
    command.getErr().println(command.getCommandSpec().qualifiedName() + ": " + message);
  }
}
