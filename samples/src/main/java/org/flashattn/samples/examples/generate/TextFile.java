package org.flashattn.samples.examples.generate;

import java.io.IOException;
import java.nio.charset.CharacterCodingException;
import java.nio.file.Files;
import java.nio.file.Path;

/** Reads UTF-8 files. A byte order mark is no part of the text. */
final class TextFile {
  private TextFile() {}

  static String read(Path file) throws IOException {
    if (Files.isDirectory(file)) {
      throw new IOException(file + " is a directory; expected a text file");
    }
    try {
      return withoutByteOrderMark(Files.readString(file));
    } catch (CharacterCodingException e) {
      throw new IOException(file + " is not UTF-8 text", e);
    }
  }

  static String withoutByteOrderMark(String text) {
    return text.replaceFirst("\\A\uFEFF", "");
  }
}
