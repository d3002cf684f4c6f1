/**
 * Short programs to copy. Each has a {@code main}, and needs only the library and its neighbours in
 * this package. Start with {@code Demo}.
 */
package org.flashattn.samples.examples;
