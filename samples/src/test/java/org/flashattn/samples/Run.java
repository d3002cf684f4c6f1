package org.flashattn.samples;

import static org.assertj.core.api.Assertions.assertThat;

import java.io.PrintWriter;
import java.io.StringWriter;
import java.util.Arrays;

/** The outcome of a command line. */
public record Run(int status, String out, String err) {
  public static Run of(Object... arguments) {
    StringWriter out = new StringWriter();
    StringWriter err = new StringWriter();
    String[] words = Arrays.stream(arguments).map(String::valueOf).toArray(String[]::new);
    int status = Main.run(new PrintWriter(out, true), new PrintWriter(err, true), words);
    return new Run(status, out.toString(), err.toString());
  }

  public void assertSucceeded() {
    assertThat(status).as(err).isZero();
  }

  public void assertFailed(int expectedStatus, String... parts) {
    assertThat(err).hasLineCount(1).contains(parts);
    assertThat(status).isEqualTo(expectedStatus);
  }
}
