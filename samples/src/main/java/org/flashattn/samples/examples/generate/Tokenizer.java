package org.flashattn.samples.examples.generate;

import static ai.djl.huggingface.tokenizers.jni.TokenizersLibrary.LIB;

import ai.djl.huggingface.tokenizers.jni.LibUtils;
import java.io.IOException;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import org.flashattn.samples.cli.Text;

/**
 * A checkpoint's tokenizer.json. It calls DJL's bindings directly, since every way to make a
 * HuggingFaceTokenizer goes through DJL's telemetry, which the environment can switch back on.
 */
final class Tokenizer implements AutoCloseable {
  static final String FILE = "tokenizer.json";

  static {
    // Otherwise DJL downloads another native library when it sees a GPU.
    System.setProperty("RUST_FLAVOR", "cpu");
  }

  private final long handle;

  Tokenizer(Path folder) throws IOException {
    Path file = folder.resolve(FILE);
    String json = TextFile.read(file);
    try {
      LibUtils.checkStatus();
    } catch (RuntimeException e) {
      Throwable cause = e.getCause() == null ? e : e.getCause();
      throw new IllegalStateException("cannot load DJL's tokenizers: " + Text.reason(cause), e);
    }
    try {
      handle = LIB.createTokenizerFromString(json);
    } catch (RuntimeException e) {
      throw new IOException(file + ": " + Text.reason(e), e);
    }
    LIB.disableTruncation(handle);
    LIB.disablePadding(handle);
  }

  /** With {@code markStart}, adds the special tokens that the model expects around plain text. */
  int[] encode(String text, boolean markStart) {
    long encoding = LIB.encode(handle, text, markStart);
    try {
      return Arrays.stream(LIB.getTokenIds(encoding)).mapToInt(Math::toIntExact).toArray();
    } finally {
      LIB.deleteEncoding(encoding);
    }
  }

  /** Leaves out special tokens. */
  String decode(List<Integer> tokens) {
    return LIB.decode(handle, tokens.stream().mapToLong(Integer::longValue).toArray(), true);
  }

  @Override
  public void close() {
    LIB.deleteTokenizer(handle);
  }
}
