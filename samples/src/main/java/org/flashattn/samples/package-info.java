/** The command line of flashattn. It uses only the library's public API. */
package org.flashattn.samples;
