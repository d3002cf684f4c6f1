/** The {@code replay} command, which runs saved tensors through the library. */
package org.flashattn.samples.tools.replay;
