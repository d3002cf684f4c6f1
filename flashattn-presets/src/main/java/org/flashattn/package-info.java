/**
 * Exact, memory-efficient attention on CPUs and GPUs.
 *
 * <p>Open a {@link org.flashattn.DeviceStream} on a {@link org.flashattn.Device}, put data in
 * {@link org.flashattn.Tensor}s, and pass them to {@link org.flashattn.Attention}.
 *
 * <p>No argument may be null. A bad argument throws {@link java.lang.IllegalArgumentException}, and
 * a closed object or an unavailable device throws {@link java.lang.IllegalStateException}. Every
 * class but a builder may be used from several threads.
 */
package org.flashattn;
