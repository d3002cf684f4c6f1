package org.flashattn;

import java.util.Optional;

/** Sums of squares over some elements, by which their error is judged as a vector's. */
final class Squares {
  int count;
  private double errors;
  private double values;
  private double magnitudes;

  void add(double error, double value, double magnitude) {
    count++;
    errors += error * error;
    values += value * value;
    magnitudes += magnitude * magnitude;
  }

  void add(Squares other) {
    count += other.count;
    errors += other.errors;
    values += other.values;
    magnitudes += other.magnitudes;
  }

  /** Nothing if the relative error is within the limit. */
  Optional<String> report(String name, double limit, double negligible) {
    return exceeds(limit, negligible)
        ? Optional.of(
            "%s has a relative error of %.3g; expected at most %.3g"
                .formatted(name, relativeError(), limit))
        : Optional.empty();
  }

  boolean exceeds(double limit, double negligible) {
    return Double.isNaN(errors)
        || Math.sqrt(errors) > limit * length() + negligible * Math.sqrt(count);
  }

  double relativeError() {
    return Math.sqrt(errors) / length();
  }

  private double length() {
    return Math.max(Math.sqrt(values), 0.05 * Math.sqrt(magnitudes));
  }
}
