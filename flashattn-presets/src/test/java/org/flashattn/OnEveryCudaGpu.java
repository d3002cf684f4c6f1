package org.flashattn;

import java.lang.annotation.ElementType;
import java.lang.annotation.Retention;
import java.lang.annotation.RetentionPolicy;
import org.junit.jupiter.api.condition.EnabledIf;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

/** A test that takes each of {@link Target#cudaGpus}. */
@java.lang.annotation.Target(ElementType.METHOD)
@Retention(RetentionPolicy.RUNTIME)
@ParameterizedTest(name = "{displayName} on {0}")
@MethodSource("org.flashattn.Target#cudaGpus")
@EnabledIf(
    value = "org.flashattn.Target#hasCudaGpu",
    disabledReason = "no NVIDIA back end is available")
@interface OnEveryCudaGpu {}
