/**
 * A Llama-family model that generates text. The library does rotary embedding, the cache and
 * attention (see CachedAttention), OpenBLAS or cuBLAS the matrix products (see Arithmetic), and DJL
 * the tokenizing.
 */
package org.flashattn.samples.examples.generate;
