/**
 * A Llama-family model that generates text. The library does rotary embedding, the cache and
 * attention (see CachedAttention), OpenBLAS the matrix products, and DJL the tokenizing.
 */
package org.flashattn.samples.examples.generate;
