/** The commands that are not examples: {@code info}, {@code replay} and {@code bench}. */
package org.flashattn.samples.tools;
