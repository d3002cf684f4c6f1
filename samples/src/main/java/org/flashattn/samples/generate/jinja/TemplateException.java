package org.flashattn.samples.generate.jinja;

/** Says why a template cannot be rendered. */
public final class TemplateException extends RuntimeException {
  private static final long serialVersionUID = 1;

  private int line;

  TemplateException(String message) {
    super(message);
  }

  static TemplateException unsupported(String what) {
    return new TemplateException(what + " is not supported");
  }

  /** Records the line, unless a statement further in has done so. */
  TemplateException at(int line) {
    if (this.line == 0) {
      this.line = line;
    }
    return this;
  }

  @Override
  public String getMessage() {
    return (line == 0 ? "" : "line " + line + ": ") + super.getMessage();
  }
}
