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
    double length = Math.max(Math.sqrt(values), 0.05 * Math.sqrt(magnitudes));
    double error = Math.sqrt(errors);
    return error > limit * length + negligible * Math.sqrt(count)
        ? Optional.of(
            "%s has a relative error of %.3g; expected at most %.3g"
                .formatted(name, error / length, limit))
        : Optional.empty();
  }
}
