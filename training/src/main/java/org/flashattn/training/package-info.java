/**
 * Trains a transformer with JavaCPP's PyTorch presets, without flashattn and with it. Only {@code
 * Curves} knows of flashattn.
 */
package org.flashattn.training;
