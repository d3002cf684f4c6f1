/**
 * The part of Jinja2 that chat templates use, set up as transformers sets it up, and with Python's
 * rules for values. What it does not implement is an error. A model is trained on exactly what
 * Jinja2 renders, and the JVM's engines follow Java in precedence, truth, printing and strings.
 */
package org.flashattn.samples.generate.jinja;
