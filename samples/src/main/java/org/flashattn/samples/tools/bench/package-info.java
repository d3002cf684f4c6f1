/**
 * The {@code bench} command.
 *
 * <p>The rows are listed in benchmarks/rows.txt. {@code RowList} hands each row's words to the
 * class for its kind, which returns what sets it up. Only {@code BurstTimer}, {@code EmptyKernel}
 * and {@code CudaRuntime} use the CUDA presets, and no CPU row reaches them.
 */
package org.flashattn.samples.tools.bench;
