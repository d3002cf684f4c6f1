package org.flashattn.samples.examples;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;

import java.io.ByteArrayOutputStream;
import java.io.PrintStream;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

/**
 * The commands' tests check the examples' results. These run them as a user who copies one would.
 */
class ExamplesTest {
  @ParameterizedTest
  @ValueSource(classes = {Demo.class, Shards.class, Latent.class, Batching.class})
  void runsByItself(Class<?> example) throws ReflectiveOperationException {
    PrintStream original = System.out;
    ByteArrayOutputStream printed = new ByteArrayOutputStream();
    System.setOut(new PrintStream(printed, true, UTF_8));
    try {
      example.getMethod("main", String[].class).invoke(null, (Object) new String[0]);
    } finally {
      System.setOut(original);
    }
    assertThat(printed.toString(UTF_8)).isNotBlank().doesNotContain("NaN");
  }
}
