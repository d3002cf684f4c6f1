import com.github.tjake.jlama.model.AbstractModel;
import com.github.tjake.jlama.model.ModelSupport;
import com.github.tjake.jlama.model.functions.Generator.Response;
import com.github.tjake.jlama.safetensors.DType;
import com.github.tjake.jlama.safetensors.prompt.PromptContext;
import java.io.File;
import java.util.ArrayList;
import java.util.List;
import java.util.UUID;
import org.flashattn.jlama.FlashJlama;

/** Prompt MODEL_FOLDER TOKENS: answers a long prompt greedily, with flashattn and without. */
public class Prompt {
  private static final int ANSWER = 48;

  /** {@code cpuMillis} is the process's processor time at the start, and then at each token. */
  private record Timed(Response response, List<Long> cpuMillis) {}

  public static void main(String[] args) {
    AbstractModel model = ModelSupport.loadModel(new File(args[0]), DType.F32, DType.I8);
    int tokens = Integer.parseInt(args[1]);
    FlashJlama flash = FlashJlama.install(model);
    answer(model, 200); // for the compiler
    String with = report("flashattn", answer(model, tokens));
    flash.close();
    answer(model, 200);
    String without = report("Jlama", answer(model, tokens));
    System.out.println(with.equals(without) ? "The answers are the same" : "The answers differ");
    System.exit(with.equals(without) ? 0 : 1);
  }

  private static Timed answer(AbstractModel model, int tokens) {
    StringBuilder text = new StringBuilder();
    for (int day = 1; model.getTokenizer().encode(text.toString()).length < tokens; day++) {
      text.append("On day %d the ship sailed %d miles. ".formatted(day, day * 37 % 101));
    }
    PromptContext prompt =
        model.promptSupport().orElseThrow().builder()
            .addUserMessage(text + "\nExplain to a child how a sailing ship moves.")
            .build();
    int limit = model.encodePrompt(prompt).length + ANSWER;
    List<Long> cpu = new ArrayList<>(List.of(cpuMillis()));
    return new Timed(
        model.generate(UUID.randomUUID(), prompt, 0, limit, (token, time) -> cpu.add(cpuMillis())),
        cpu);
  }

  private static long cpuMillis() {
    return ProcessHandle.current().info().totalCpuDuration().orElseThrow().toMillis();
  }

  private static String report(String name, Timed timed) {
    Response response = timed.response();
    List<Long> cpu = timed.cpuMillis();
    System.out.printf(
        "%-9s read %d tokens in %.1f s (CPU %.1f), and wrote %d at %.0f ms (CPU %.0f): %s%n",
        name,
        response.promptTokens,
        response.promptTimeMs / 1e3,
        (cpu.get(1) - cpu.get(0)) / 1e3,
        response.generatedTokens,
        (double) response.generateTimeMs / response.generatedTokens,
        (double) (cpu.get(cpu.size() - 1) - cpu.get(1)) / (cpu.size() - 2),
        response.responseText);
    return response.responseText;
  }
}
