package org.flashattn.samples;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.flashattn.Device;

/** Starts a JVM on this machine for each rank of {@link RingCommand}. */
final class RankProcesses {
  private RankProcesses() {}

  /**
   * Gives the ranks the GPUs in turn, from one on, and waits for them all.
   *
   * @throws IllegalStateException if any fails
   */
  static void run(Device first, int ranks, List<String> options) throws IOException {
    List<Device> gpus = first.backend().devices();
    Path folder = Files.createTempDirectory("flashattn-ring");
    Path idFile = folder.resolve("id");
    List<Process> processes = new ArrayList<>();
    try {
      for (int rank = 0; rank < ranks; rank++) {
        Device gpu = gpus.get((gpus.indexOf(first) + rank) % gpus.size());
        ProcessBuilder builder = new ProcessBuilder(command(gpu, rank, ranks, idFile, options));
        Map<String, String> environment = builder.environment();
        environment.putIfAbsent("NCCL_SOCKET_IFNAME", "lo");
        if (ranks > gpus.size()) {
          // NCCL lets ranks share a GPU only if it takes them for different machines.
          environment.put("NCCL_HOSTID", "flashattn-rank-" + rank);
          environment.putIfAbsent("NCCL_IB_DISABLE", "1");
          environment.putIfAbsent("NCCL_RAS_ENABLE", "0");
        }
        processes.add(builder.inheritIO().start());
      }
      List<Integer> failed =
          IntStream.range(0, ranks)
              .filter(rank -> processes.get(rank).onExit().join().exitValue() != 0)
              .boxed()
              .toList();
      if (!failed.isEmpty()) {
        throw new IllegalStateException("these ranks failed: " + failed);
      }
    } finally {
      processes.forEach(Process::destroyForcibly);
      Files.deleteIfExists(idFile);
      Files.delete(folder);
    }
  }

  private static List<String> command(
      Device gpu, int rank, int ranks, Path idFile, List<String> options) {
    List<String> command =
        new ArrayList<>(
            List.of(
                Path.of(System.getProperty("java.home"), "bin", "java").toString(),
                "--enable-native-access=ALL-UNNAMED",
                "-Djava.library.path=" + System.getProperty("java.library.path"),
                "-cp",
                System.getProperty("java.class.path"),
                Main.class.getName(),
                "ring",
                "--device=" + gpu,
                "--backend=" + gpu.backend(),
                "--rank=" + rank,
                "--ranks=" + ranks,
                "--id-file=" + idFile));
    command.addAll(options);
    return command;
  }
}
