/**
 * Shares streams and memory with the JavaCPP presets for CUDA. Only this package needs the optional
 * dependency {@code org.bytedeco:cuda}.
 */
package org.flashattn.cuda;
