package org.flashattn.presets;

/**
 * The service that each jar of native libraries provides. Nothing calls it: the JVM resolves the
 * providers of a service that a module uses, so those jars need no {@code --add-modules}.
 */
public interface NativeJar {}
