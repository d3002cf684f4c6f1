package org.flashattn.runtime;

import static org.assertj.core.api.Assertions.assertThat;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import org.flashattn.DataType;
import org.flashattn.Device;
import org.flashattn.KvCache;
import org.flashattn.SavedSequence;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** A JVM that ends while a sequence is being written. */
class ExitTest {
  private static final int TOKENS = 16_000;

  @TempDir Path folder;

  @Test
  void aWriteThatAHookWaitsForIsCompleted() throws IOException, InterruptedException {
    Path files = exitWhileWriting(/* waits= */ true);
    assertThat(files.toFile().list()).containsExactly("sequence");
    try (SavedSequence read = SavedSequence.read(files.resolve("sequence"))) {
      assertThat(read.length()).isEqualTo(TOKENS);
    }
  }

  @Test
  void anyOtherLeavesNoPart() throws IOException, InterruptedException {
    assertThat(exitWhileWriting(/* waits= */ false).toFile().list()).isSubsetOf("sequence");
  }

  private Path exitWhileWriting(boolean waits) throws IOException, InterruptedException {
    Path files = Files.createDirectory(folder.resolve("files"));
    List<String> command =
        List.of(
            "-Dorg.bytedeco.javacpp.cachedir=" + folder.resolve("cache"),
            Server.class.getName(),
            files.toString(),
            String.valueOf(waits));
    assertThat(ChildJvm.start(folder, Map.of(), command).output()).doesNotContain("Exception");
    return files;
  }

  static final class Server {
    private Server() {}

    public static void main(String[] args) {
      Path files = Path.of(args[0]);
      KvCache cache =
          KvCache.builder(Device.cpu().newStream())
              .layers(1)
              .heads(1)
              .headSize(512)
              .type(DataType.FP32)
              .pages(TOKENS / 16)
              .build();
      KvCache.Sequence sequence = cache.add();
      cache.newBatch(1, TOKENS, TOKENS).extend(List.of(sequence), TOKENS);
      SavedSequence saved = cache.save(sequence);
      CompletableFuture<Void> write =
          CompletableFuture.runAsync(
              () -> {
                try {
                  saved.write(files.resolve("sequence"));
                } catch (IOException e) {
                  throw new UncheckedIOException(e);
                }
              });
      if (Boolean.parseBoolean(args[1])) {
        Runtime.getRuntime().addShutdownHook(new Thread(write::join));
      }
      while (!write.isDone() && files.toFile().list().length == 0) {
        Thread.onSpinWait();
      }
      System.exit(0);
    }
  }
}
