/**
 * Runs the attention of Jlama's models on flashattn: see {@link org.flashattn.jlama.FlashJlama}.
 */
package org.flashattn.jlama;
