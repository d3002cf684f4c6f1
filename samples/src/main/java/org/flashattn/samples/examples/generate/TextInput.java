package org.flashattn.samples.examples.generate;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.CharacterCodingException;
import java.util.Optional;

/** Reads messages from standard input, one a line. */
final class TextInput {
  private final BufferedReader lines =
      new BufferedReader(new InputStreamReader(System.in, UTF_8.newDecoder()));

  /** Waits for a line that is not blank, or for the end. */
  Optional<String> next() throws IOException {
    try {
      for (String line = lines.readLine(); line != null; line = lines.readLine()) {
        String text = TextFile.withoutByteOrderMark(line);
        if (!text.isBlank()) {
          return Optional.of(text);
        }
      }
      return Optional.empty();
    } catch (CharacterCodingException e) {
      throw new IOException("standard input is not UTF-8 text", e);
    }
  }
}
