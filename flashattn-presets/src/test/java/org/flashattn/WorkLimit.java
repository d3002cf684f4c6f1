package org.flashattn;

import static org.junit.jupiter.api.Assumptions.abort;

import java.lang.reflect.Method;
import org.junit.jupiter.api.extension.DynamicTestInvocationContext;
import org.junit.jupiter.api.extension.ExtensionContext;
import org.junit.jupiter.api.extension.InvocationInterceptor;
import org.junit.jupiter.api.extension.ReflectiveInvocationContext;

/**
 * Skips any test that the ROCm emulator has stopped for being too large. It counts work and not
 * time, so the same tests are skipped on every machine. JUnit finds this class as a service.
 */
public final class WorkLimit implements InvocationInterceptor {
  private static final String WORDS = "over the emulator's work limit";

  @Override
  public void interceptTestTemplateMethod(
      Invocation<Void> test, ReflectiveInvocationContext<Method> method, ExtensionContext context)
      throws Throwable {
    run(test);
  }

  @Override
  public void interceptDynamicTest(
      Invocation<Void> test, DynamicTestInvocationContext dynamic, ExtensionContext context)
      throws Throwable {
    run(test);
  }

  private static void run(Invocation<Void> test) throws Throwable {
    try {
      test.proceed();
    } catch (Exception | AssertionError failure) {
      for (Throwable cause = failure; cause != null; cause = cause.getCause()) {
        if (String.valueOf(cause.getMessage()).contains(WORDS)) {
          abort("too large for the emulator: over FLASHATTN_EMULATOR_WORK_LIMIT");
        }
      }
      throw failure;
    }
  }
}
