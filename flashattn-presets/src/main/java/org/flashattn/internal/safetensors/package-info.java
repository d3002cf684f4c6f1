/**
 * Reads and writes safetensors files, in pieces, so that a tensor's size is not bound by the heap.
 * It is not part of the API: its classes are public for the library and the samples alone.
 */
package org.flashattn.internal.safetensors;
