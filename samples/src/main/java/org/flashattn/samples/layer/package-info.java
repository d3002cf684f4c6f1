/** Self-attention layers to run and check, for {@code demo} and {@code bench}. */
package org.flashattn.samples.layer;
