/**
 * The command line of flashattn, which uses only the library's public API.
 *
 * <p>The programs to copy are in {@code examples}. Their commands, here, add options and a check of
 * the result. The other commands are in {@code tools}.
 */
package org.flashattn.samples;
