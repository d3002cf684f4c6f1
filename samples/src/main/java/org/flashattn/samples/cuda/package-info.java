/** What the samples share of the CUDA runtime. No sample reaches it on the CPU. */
package org.flashattn.samples.cuda;
