/**
 * Runs the attention of an unchanged PyTorch model on flashattn. See {@link
 * org.flashattn.pytorch.FlashTorch}.
 */
package org.flashattn.pytorch;
