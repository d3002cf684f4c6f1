/**
 * Trains a transformer through flashattn from JavaCPP's PyTorch presets. {@link
 * org.flashattn.training.TorchBridge} and {@link org.flashattn.training.AttentionTape} are the two
 * classes to copy.
 */
package org.flashattn.training;
