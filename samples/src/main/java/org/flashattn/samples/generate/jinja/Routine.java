package org.flashattn.samples.generate.jinja;

/** What a template can call: a function, a macro, or a method with its object. */
interface Routine {
  Object call(Arguments arguments);
}
