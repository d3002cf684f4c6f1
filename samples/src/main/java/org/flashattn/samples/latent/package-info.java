/** One layer of multi-head latent attention, in its ordinary form and in its absorbed one. */
package org.flashattn.samples.latent;
