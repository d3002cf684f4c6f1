/**
 * Reads and writes safetensors files, in pieces, so that a tensor's size is not bound by the heap.
 */
package org.flashattn.samples.safetensors;
