package org.flashattn.training;

/** Trains one model twice, and ends with status 1 if the loss curves part. */
public final class Main {
  static final int STEPS = 200;

  private Main() {}

  /** Takes no arguments. */
  public static void main(String[] args) {
    if (args.length > 0) {
      System.err.println("Got '" + args[0] + "'; expected no arguments");
      System.exit(2);
    }
    Curves curves = new Curves(STEPS);
    curves.print(System.out);
    if (!curves.agree()) {
      System.err.println("The curves part by more than rounding explains");
      System.exit(1);
    }
  }
}
