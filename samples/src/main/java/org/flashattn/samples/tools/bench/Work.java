package org.flashattn.samples.tools.bench;

import java.util.Map;
import org.flashattn.samples.cli.Text;

/**
 * What one call does, which gives a row its rate.
 *
 * @param amount how much; 0 if the row has no rate
 * @param inBytes whether that counts bytes read rather than floating-point operations
 */
record Work(double amount, boolean inBytes) {
  static final Work NONE = flops(0);

  static Work flops(double operations) {
    return new Work(operations, false);
  }

  static Work bytes(long bytes) {
    return new Work((double) bytes, true);
  }

  /** Adds the amount and the rate to a row's JSON. */
  void describe(double millis, Map<String, Object> fields) {
    if (amount > 0) {
      fields.put(inBytes ? "bytes" : "flops", Math.round(amount));
      fields.put(inBytes ? "gb_per_s" : "tflops", amount / millis / (inBytes ? 1e6 : 1e9));
    }
  }

  String rate(double millis) {
    if (amount == 0) {
      return "";
    }
    return inBytes ? Text.format("%.1f GB/s", amount / millis / 1e6) : Text.rate(amount, millis);
  }
}
