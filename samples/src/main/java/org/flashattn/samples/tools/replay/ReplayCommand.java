package org.flashattn.samples.tools.replay;

import java.io.IOException;
import java.nio.file.Path;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import org.flashattn.Device;
import org.flashattn.DeviceStream;
import org.flashattn.Tensor;
import org.flashattn.internal.safetensors.SafetensorsReader;
import org.flashattn.internal.safetensors.SafetensorsWriter;
import org.flashattn.samples.cli.DeviceOptions;
import org.flashattn.samples.cli.Text;
import picocli.CommandLine.Command;
import picocli.CommandLine.ExitCode;
import picocli.CommandLine.Mixin;
import picocli.CommandLine.Model.CommandSpec;
import picocli.CommandLine.Option;
import picocli.CommandLine.Parameters;
import picocli.CommandLine.Spec;

/** Runs safetensors files through the library and saves the results. */
@Command(
    name = "replay",
    description = {
      "Run tensors saved from PyTorch through the library.",
      "A file that is refused gets no result and one line on standard error. The others still run,"
          + " and the exit status is 1."
    },
    footer = {
      "",
      "Tensors:  q, k, v    [batch, tokens, heads, head size] in F16, BF16 or F32",
      "          cu_q, cu_k offsets for ragged [tokens, heads, head size] tensors",
      "          k_len      the number of keys in each sequence of a padded batch",
      "          page_table each sequence's pages in [pages, page size, ...] k and v",
      "          k_scale, k_zero, v_scale, v_zero for k and v in I8, U8 or F8",
      "          alibi, sinks with a number for each query head",
      "          bias, mask [batch, heads, queries, keys]; an axis of 1 is broadcast",
      "          ranges     [batch, heads, queries, 1 to 4, 2]: the keys that are seen",
      "          parents    each query's parent in a tree of drafts, or -1",
      "          d_out, and optionally d_lse, to run backward too",
      "Metadata: causal, scale, diagonal, window_left, window_right, chunk, softcap,",
      "          dropout, seed, offset, stats, probs, deterministic, shared_prefix,",
      "          batch_invariant, bias_gradient, cache=uint4 for two channels in a U8,",
      "          and layout=bhsd for PyTorch's [batch, heads, tokens, head size]",
      "Results:  out, lse; row_max, row_sum with stats; probs with probs;",
      "          dq, dk, dv and d_sinks with d_out; d_bias with bias_gradient",
      "",
      "With op=append, k_new and v_new are written to k and v from k_len on:",
      "Tensors:  also q, cu_q, page_table, cos, sin, positions, parents, scales, zeros",
      "Metadata: rotary=interleaved|halves, rotary_start, dynamic_scales, cache",
      "Results:  q, k, v, k_len, and the scales if they are dynamic",
      "",
      "Online softmax; all but merge take causal, scale and diagonal:",
      "op=softmax         scores -> probs, lse",
      "op=softmax_extend  old_probs, old_lse, scores -> probs, lse",
      "op=softmax_matmul  scores, v -> out, lse",
      "op=merge           outs, lses -> out, lse",
      "",
      "To save a file:",
      "  safetensors.torch.save_file({'q': q, 'k': k, 'v': v}, 'layer.safetensors',",
      "                              metadata={'causal': 'True', 'layout': 'bhsd'})"
    })
public final class ReplayCommand implements Callable<Integer> {
  @Spec private CommandSpec spec;

  @Option(
      names = "--out",
      required = true,
      paramLabel = "DIR",
      description = "Where each result goes, under its input's name. Created if need be.")
  private Path out;

  @Mixin private DeviceOptions deviceOptions;

  @Parameters(arity = "1..*", paramLabel = "FILE", description = "Safetensors files.")
  private List<Path> files;

  @Override
  public Integer call() throws IOException {
    Device device = deviceOptions.select();
    ResultFolder results = new ResultFolder(out, files);
    int status = ExitCode.OK;
    for (Path file : new LinkedHashSet<>(files)) {
      try {
        Path result = results.claim(file);
        replay(device, file, result);
        spec.commandLine().getOut().println(file + " -> " + result);
      } catch (IOException | RuntimeException e) {
        spec.commandLine().getErr().println(file + ": " + Text.reason(e));
        status = ExitCode.SOFTWARE;
      }
    }
    return status;
  }

  static void replay(Device device, Path input, Path result) throws IOException {
    try (SafetensorsReader file = SafetensorsReader.open(input);
        DeviceStream stream = device.newStream()) {
      Map<String, Tensor> tensors = Operation.of(new Request(file)).run(stream);
      stream.synchronize(); // Throws if a kernel found bad offsets, lengths, pages or positions.
      SafetensorsWriter.write(result, tensors, Map.of());
    }
  }
}
