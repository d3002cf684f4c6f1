import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import picocli.CommandLine;
import picocli.CommandLine.Model.ArgSpec;
import picocli.CommandLine.Model.CommandSpec;
import picocli.CommandLine.Model.OptionSpec;

/** Prints a line for each command, flag and choice under a picocli class, for check.py. */
final class ListCommands {
  private ListCommands() {}

  public static void main(String[] args) throws ClassNotFoundException {
    list(new CommandLine(Class.forName(args[0])).getCommandSpec());
  }

  private static void list(CommandSpec command) {
    // What is required belongs in the command's own line, since requiring more is a break.
    List<String> required = new ArrayList<>();
    for (ArgSpec argument : command.args()) {
      for (String name : names(argument)) {
        String start = command.qualifiedName() + ": " + name;
        System.out.println(start + " takes " + value(argument));
        if (argument.completionCandidates() != null) {
          argument
              .completionCandidates()
              .forEach(it -> System.out.println(start + " may be " + it.toLowerCase(Locale.ROOT)));
        }
        if (argument.required()) {
          required.add(name);
        }
      }
    }
    required.sort(null);
    System.out.println(command.qualifiedName() + ": requires " + required);
    command.subcommands().values().forEach(it -> list(it.getCommandSpec()));
  }

  private static List<String> names(ArgSpec argument) {
    return argument instanceof OptionSpec option
        ? List.of(option.names())
        : List.of(argument.paramLabel());
  }

  private static String value(ArgSpec argument) {
    if (argument.arity().max() == 0) {
      return "no value";
    }
    Class<?> type = argument.auxiliaryTypes()[0];
    String name = type.isEnum() ? "choice" : type.getSimpleName().toLowerCase(Locale.ROOT);
    String repeats = argument.isMultiValue() ? ", repeatedly" : "";
    return argument.arity() + " " + (name.equals("integer") ? "int" : name) + repeats;
  }
}
