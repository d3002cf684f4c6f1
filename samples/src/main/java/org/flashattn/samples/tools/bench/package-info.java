/**
 * The {@code bench} command.
 *
 * <p>A family of rows is one class, listed in {@code BenchCommand}. Only {@code BurstTimer}, {@code
 * EmptyKernel} and {@code CudaRuntime} use the CUDA presets, and no CPU row reaches them.
 */
package org.flashattn.samples.tools.bench;
